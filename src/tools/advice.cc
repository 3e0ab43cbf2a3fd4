#include "tools/advice.h"

namespace pinion {

const char* const memlock_cure =
    "Run `ulimit -l unlimited` before the job. If that is refused, put `* - memlock unlimited` in "
    "/etc/security/limits.conf. Daemons ignore that file: set LimitMEMLOCK=infinity in the systemd unit of "
    "slurmd or sshd, and PropagateResourceLimitsExcept=MEMLOCK in slurm.conf. Give a container "
    "`--ulimit memlock=-1`.";

Advice advice_for(MissReason reason) noexcept {
  switch (reason) {
    case MissReason::first_use:
      return {"it is new to the cache",
              "Send from a few long-lived buffers rather than a new one each time."};
    case MissReason::unmapped:
      return {
          "it is unmapped after each use",
          "Keep the buffer between transfers. If it comes from malloc, stop free from returning it to the "
          "kernel: MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=-1."};
    case MissReason::evicted:
      return {"it is evicted before its next use, as the buffers in use do not all fit in the cache",
              "Raise the memlock limit, FI_PINION_CACHE_MAX_SIZE or FI_PINION_CACHE_MAX_COUNT, whichever is "
              "reached, or cycle through fewer buffers."};
    case MissReason::more_rights:
      return {"it is cached with fewer rights than are then needed",
              "Register the buffer once with fi_mr_reg, for both sending and receiving."};
    case MissReason::larger_range:
      return {"it reaches past the part that is cached",
              "Register the whole buffer once with fi_mr_reg, or use all of it first."};
    case MissReason::unwatchable:
      return {"it lies in memory that the monitor cannot watch, such as a file mapping or shared memory",
              "Use memory from malloc or an anonymous mmap, or register the buffer once with fi_mr_reg."};
    case MissReason::no_monitor:
      return {"it cannot be cached, as caching is off or no memory monitor is running",
              "Unset FI_PINION_MONITOR, FI_MR_CACHE_MONITOR and the cache limits, and see which monitors "
              "`pinion doctor` finds."};
  }
  return {"the reason is unknown to this version", ""};
}

Advice advice_for(PinFailure failure) noexcept {
  switch (failure) {
    case PinFailure::memlock:
      return {"the locked-memory limit (memlock) was reached", memlock_cure};
    case PinFailure::adapter_keys:
      return {"the adapter ran out of keys or translation-table entries, which all ranks on a node share",
              "Lower FI_PINION_CACHE_MAX_COUNT or FI_PINION_CACHE_MAX_SIZE, or run fewer ranks on a node. On "
              "mlx4, `pinion doctor` checks log_num_mtt."};
    case PinFailure::mappings:
      return {"the process has as many mappings as vm.max_map_count allows",
              "Run `sysctl -w vm.max_map_count=1048576` as root."};
    case PinFailure::budget:
      return {"the pin budget was full",
              "Raise FI_PINION_CACHE_MAX_SIZE and the memlock limit, or close memory regions sooner."};
    case PinFailure::bad_range:
      return {"the buffer was not mapped, or lacked the rights that the operation needs",
              "Check the address and length that the application passes."};
    case PinFailure::ram:
      return {"the untouched pages of a region would have taken more than half of the available RAM",
              "Register less, or write to the memory before registering it."};
    case PinFailure::device:
      return {"the adapter had failed or been removed", "Look in the kernel's log for the adapter's name."};
    case PinFailure::none:
      break;
  }
  return {"the reason is unknown to this version", ""};
}

}  // namespace pinion
