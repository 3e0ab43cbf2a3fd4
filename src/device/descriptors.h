// The descriptors that a sleeping endpoint waits on.
#pragma once

#include "base/file_descriptor.h"

namespace pinion {

void set_nonblocking(int fd) noexcept;
// Puts a silent descriptor in the place of a dead one, which its owner can still close.
void stop_being_readable(int fd) noexcept;

// Readable when another descriptor is, or after ring().
class Wakeup {
 public:
  // Throws Error.
  explicit Wakeup(int other_fd);

  [[nodiscard]] int fd() const noexcept { return epoll_.get(); }
  // Safe on any thread.
  void ring() const noexcept;
  void silence() const noexcept;

 private:
  FileDescriptor bell_;
  FileDescriptor epoll_;
};

}  // namespace pinion
