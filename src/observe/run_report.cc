#include "observe/run_report.h"

#include <sys/socket.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "base/os/file_descriptor.h"

namespace pinion {

sockaddr_un run_socket_address(const char* name) noexcept {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "pinion-run-%s", name);
  return address;
}

void report_to_run(RunEvent event) noexcept {
  static std::atomic<bool> settled{false};
  if (settled.load()) return;
  const char* name = secure_getenv(run_variable);
  if (name == nullptr || event == RunEvent::used) settled.store(true);
  if (name == nullptr) return;
  const Uncancellable uncancellable;
  const FileDescriptor sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  const sockaddr_un address = run_socket_address(name);
  sendto(sender.get(), &event, sizeof event, MSG_DONTWAIT | MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

}  // namespace pinion
