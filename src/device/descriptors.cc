#include "device/descriptors.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>

#include "base/error.h"
#include "base/system.h"

namespace pinion {
namespace {

bool add_to(int epoll_fd, int fd) noexcept {
  epoll_event event{.events = EPOLLIN};
  return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

}  // namespace

void set_nonblocking(int fd) noexcept {
  const int flags = fcntl(fd, F_GETFL);
  if (flags >= 0) fcntl(fd, F_SETFL, flags | O_NONBLOCK);
}

void stop_being_readable(int fd) noexcept {
  const FileDescriptor silent(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (silent) dup3(silent.get(), fd, O_CLOEXEC);
}

WaitSet::WaitSet(int other_fd) : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_ || !add_to(fd(), bell_.fd()) || !add_to(fd(), other_fd)) {
    const int error = errno;
    throw Error(error, std::string("cannot make a descriptor to wait on: ") + error_text(error));
  }
}

}  // namespace pinion
