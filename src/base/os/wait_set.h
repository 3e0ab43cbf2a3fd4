// One descriptor that is readable while any of some others is.
#pragma once

#include <sys/epoll.h>

#include "base/os/cannot.h"
#include "base/os/file_descriptor.h"

namespace pinion {

class WaitSet {
 public:
  // This and add throw an Error that says "cannot `action`", which is a literal.
  explicit WaitSet(const char* action) : action_(action), epoll_(epoll_create1(EPOLL_CLOEXEC)) {
    if (!epoll_) cannot(action_);
  }

  // Does nothing for -1.
  void add(int other_fd) const {
    epoll_event event{.events = EPOLLIN};
    if (other_fd >= 0 && epoll_ctl(fd(), EPOLL_CTL_ADD, other_fd, &event) != 0) cannot(action_);
  }
  void remove(int other_fd) const noexcept { epoll_ctl(fd(), EPOLL_CTL_DEL, other_fd, nullptr); }
  [[nodiscard]] int fd() const noexcept { return epoll_.get(); }

 private:
  const char* action_;
  FileDescriptor epoll_;
};

}  // namespace pinion
