// The descriptors that a sleeping endpoint waits on.
#pragma once

#include "base/file_descriptor.h"
#include "core/wakeup.h"

namespace pinion {

void set_nonblocking(int fd) noexcept;
// Puts a silent descriptor in the place of a dead one, which its owner can still close.
void stop_being_readable(int fd) noexcept;

// Readable when another descriptor is, or while its bell rings.
class WaitSet {
 public:
  // Throws Error.
  explicit WaitSet(int other_fd);

  [[nodiscard]] int fd() const noexcept { return epoll_.get(); }
  [[nodiscard]] const Bell& bell() const noexcept { return bell_; }

 private:
  Bell bell_;
  FileDescriptor epoll_;
};

}  // namespace pinion
