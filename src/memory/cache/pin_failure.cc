// The diagnosis of a failed registration, and the warning for each cause.
#include "memory/cache/pin_failure.h"

#include <sys/resource.h>

#include <cerrno>
#include <string>

#include "base/os/system.h"
#include "memory/budget/free_ram.h"
#include "memory/budget/pin_budget.h"
#include "memory/mappings.h"
#include "observe/log.h"
#include "observe/trace.h"

namespace pinion {
namespace {

// The kernel's count includes what drivers and other libraries have pinned.
size_t pinned_bytes() noexcept {
  const uint64_t by_kernel = read_proc_number("/proc/self/status", "VmPin:").value_or(0) * 1024;
  return std::max(by_kernel, pin_stats().pinned_bytes.get());
}

// Only formatted when a line is really written, which a repeated warning is not.
struct Lazy {
  std::string (*text)();
};

std::string limit_text(rlim_t limit) {
  return limit == RLIM_INFINITY ? "unlimited" : std::to_string(limit) + " bytes";
}

std::string memlock_text() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return "soft " + limit_text(limit.rlim_cur) + ", hard " + limit_text(limit.rlim_max);
}

constexpr Lazy host{host_name};
constexpr Lazy memlock{memlock_text};
constexpr Lazy pinned{[] { return std::to_string(pinned_bytes()); }};
constexpr Lazy available_ram{[] { return std::to_string(available_ram_bytes()); }};
constexpr Lazy mapping_limit{[] { return std::to_string(max_mappings()); }};

}  // namespace
}  // namespace pinion

template <>
struct fmt::formatter<pinion::Lazy> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const pinion::Lazy& lazy, format_context& context) {
    const std::string text = lazy.text();
    return std::copy(text.begin(), text.end(), context.out());
  }
};

namespace pinion {

bool is_exhaustion(int error) noexcept {
  return error == ENOMEM || error == EAGAIN || error == ENOSPC || error == EPERM;
}

PinFailure diagnose_exhaustion(int error, size_t wanted_bytes) noexcept {
  const size_t limit = memlock_limit();
  const size_t unaligned_extra = 2 * page_bytes();
  if (limit != no_limit && (error == EPERM || pinned_bytes() + wanted_bytes + unaligned_extra > limit))
    return PinFailure::memlock;
  constexpr size_t mappings_for_a_split = 4;
  return count_mappings() + mappings_for_a_split >= max_mappings() ? PinFailure::mappings
                                                                   : PinFailure::adapter_keys;
}

void record(const FailedPin& failure) noexcept {
  pin_stats().last_failure.set(static_cast<uint64_t>(failure.cause));
  pin_stats().last_wanted_bytes.set(failure.length);
  trace(TraceEvent::pin_failure, reinterpret_cast<uintptr_t>(failure.address), failure.length,
        static_cast<uint16_t>(failure.cause));
}

// One site for each cause, so that each is shown once and counted apart.
void warn_about(const FailedPin& failure, const RegistrarLimits& limits) noexcept {
  const char* error = error_text(failure.error);
  switch (failure.cause) {
    case PinFailure::memlock:
      PINION_WARN(
          "the memlock limit on {} ({}) is too low: {} bytes are pinned and {} more are wanted ({}). Raise "
          "it where the job starts: `ulimit -l unlimited` in a shell; LimitMEMLOCK=infinity in the systemd "
          "unit, slurmd's included; PropagateResourceLimitsExcept=MEMLOCK in Slurm's slurm.conf",
          host, memlock, pinned, failure.length, error);
      break;
    case PinFailure::adapter_keys:
      PINION_WARN(
          "the adapter keys or translation table on {} ran out: {} bytes are pinned and {} more are wanted "
          "({}). The adapter's limit is {} regions, for all processes together, of {} bytes each. Lower "
          "FI_PINION_CACHE_MAX_SIZE and FI_PINION_CACHE_MAX_COUNT, run fewer ranks on the node, or on mlx4 "
          "raise log_num_mtt",
          host, pinned, failure.length, error, limits.max_regions, limits.max_region_bytes);
      break;
    case PinFailure::mappings:
      PINION_WARN(
          "the process on {} has used up its limit of {} mappings: {} bytes are pinned and {} more are "
          "wanted ({}). Raise vm.max_map_count with sysctl, and unset RDMAV_FORK_SAFE, which splits mappings",
          host, mapping_limit, pinned, failure.length, error);
      break;
    case PinFailure::budget:
      PINION_WARN(
          "the pin budget of {} bytes on {} is all in use: {} bytes are pinned and {} more are wanted, so "
          "transfers are copied. Raise FI_PINION_CACHE_MAX_SIZE",
          pin_stats().budget_bytes.get(), host, pinned, failure.length);
      break;
    case PinFailure::ram:
      PINION_WARN(
          "the RAM on {}, or the job's share of it, is too small to pin a region's untouched pages: {} bytes "
          "are available, {} are pinned and {} more are wanted. Register less, raise the job's memory limit, "
          "or write to the memory before registering it",
          host, available_ram, pinned, failure.length);
      break;
    case PinFailure::device:
      PINION_WARN("an adapter on {} registers nothing any more ({}): it has failed or been removed", host,
                  error);
      break;
    default:
      PINION_WARN(
          "cannot register {} bytes at {} on {} ({}): the range must be mapped memory, and writable if it is "
          "to be written",
          failure.length, failure.address, host, error);
  }
}

}  // namespace pinion
