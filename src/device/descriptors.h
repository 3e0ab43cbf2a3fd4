// Helpers for the file descriptors of libibverbs and librdmacm, mainly for forking with them.
#pragma once

#include "base/containers/open_objects.h"

namespace pinion {

void set_nonblocking(int fd) noexcept;
// Puts a descriptor that is never readable in the place of `fd`, which its owner can still close.
void silence(int fd) noexcept;

// While it lives, a forked child gets a silent descriptor in the place of `fd`. A child that kept the real
// one would keep its parent's connections open after the parent's death, and could destroy them before it.
class KeptFromChildren {
 public:
  explicit KeptFromChildren(int fd) noexcept : fd_(fd) {}

  void leave_parent() const noexcept { silence(fd_); }

 private:
  int fd_;
  OpenObjects<KeptFromChildren>::Entry entry_{*this};
};

}  // namespace pinion
