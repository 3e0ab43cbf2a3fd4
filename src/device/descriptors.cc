#include "device/descriptors.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include "base/os/file_descriptor.h"

namespace pinion {

void set_nonblocking(int fd) noexcept {
  const int flags = fcntl(fd, F_GETFL);
  if (flags >= 0) fcntl(fd, F_SETFL, flags | O_NONBLOCK);
}

void silence(int fd) noexcept {
  const FileDescriptor silent(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (silent) dup3(silent.get(), fd, O_CLOEXEC);
}

}  // namespace pinion
