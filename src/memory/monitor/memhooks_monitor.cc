// The memhooks monitor: sees the C library's memory system calls by patching them.
#include <string>

#include "base/error.h"
#include "memory/monitor/patched_code.h"
#include "memory/monitor/self_test.h"
#include "memory/monitor/syscall_hook.h"

namespace pinion {

std::unique_ptr<Monitor> start_memhooks_monitor() {
  const Diversion diversion = divert_memory_calls(Diverted::all, publish_and_call);
  // A replacement may go straight to the kernel, and the self-test cannot try brk while other threads run.
  if (diversion.taken_over != nullptr && !listen_to_host_libraries())
    throw Error(FI_EOPNOTSUPP, std::string("another library has already patched ") + diversion.taken_over);
  auto monitor = std::make_unique<HookMonitor>(MonitorChoice::memhooks, diversion.sites);
  self_test(*monitor);
  return monitor;
}

}  // namespace pinion
