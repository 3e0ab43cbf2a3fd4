// Which monitor runs.
#include <string>

#include "base/error.h"
#include "memory/monitor/monitor.h"
#include "observe/log.h"

namespace pinion {
namespace {

std::unique_ptr<Monitor> start_named(MonitorChoice choice) try {
  switch (choice) {
    case MonitorChoice::userfaultfd:
      return start_userfaultfd_monitor(true);
    case MonitorChoice::memhooks:
      return start_memhooks_monitor();
    case MonitorChoice::external:
      return start_external_monitor();
    default:
      return nullptr;
  }
} catch (const Error& error) {
  throw Error(
      error.code(),
      std::string("the ") + name_of(choice) +
          " monitor, named by FI_PINION_MONITOR or FI_MR_CACHE_MONITOR, cannot start: " + error.what());
}

// Hooks are no fallback: a system call that bypasses them would leave stale pages in the cache.
std::unique_ptr<Monitor> start_automatic() try {
  return start_userfaultfd_monitor(false);
} catch (const Error& error) {
  PINION_WARN(
      "registrations are not cached, so large transfers are slower: {}. Or set FI_PINION_MONITOR=memhooks if "
      "the program unmaps memory only through glibc, or FI_PINION_MONITOR=none to accept this silently",
      error.what());
  return nullptr;
}

}  // namespace

std::unique_ptr<Monitor> start_monitor(MonitorChoice choice) {
  std::unique_ptr<Monitor> monitor =
      choice == MonitorChoice::automatic ? start_automatic() : start_named(choice);
  PINION_INFO("memory monitor: {}", name_of(monitor ? monitor->kind() : MonitorChoice::none));
  return monitor;
}

}  // namespace pinion
