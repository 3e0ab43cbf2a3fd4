// Installs the hooks for guard pages, and installs them again when another library has rewritten the code.
#include "memory/monitor/guard_page_hooks.h"

#include "memory/monitor/self_test.h"
#include "memory/monitor/syscall_hook.h"

namespace pinion {

GuardPageHooks::GuardPageHooks()
    : code_({libc_function("madvise"), libc_function("process_madvise"), libc_function("syscall")},
            syscall_wrapper_bytes) {
  install();
}

bool GuardPageHooks::check() {
  if (code_.compute() == expected_.load()) return true;
  const std::unique_lock lock(monitor_setup_mutex, std::try_to_lock);
  if (lock) install();
  return lock.owns_lock();
}

void GuardPageHooks::install() {
  divert_memory_calls(Diverted::without_events, publish_and_call);
  const uint64_t checksum = code_.compute();
  test_guard_page_hooks();
  publish_unmap({all_addresses, true});  // for what was missed until now
  expected_.store(checksum);
}

}  // namespace pinion
