// Helpers for the file descriptors of libibverbs and librdmacm, mainly for forking with them.
#pragma once

#include "base/containers/list.h"

namespace pinion {

void set_nonblocking(int fd) noexcept;
// Puts a descriptor that is never readable in the place of `fd`, which its owner can still close.
void silence(int fd) noexcept;

// While it lives, a forked child gets a silent descriptor in the place of `fd`. A child that kept the real
// one would keep its parent's connections open after the parent's death, and could destroy them before it.
class KeptFromChildren {
 public:
  explicit KeptFromChildren(int fd) noexcept;
  ~KeptFromChildren();
  KeptFromChildren(const KeptFromChildren&) = delete;
  KeptFromChildren& operator=(const KeptFromChildren&) = delete;

 private:
  static void leave_parent() noexcept;

  int fd_;
  ListHook hook_;
  using All = List<KeptFromChildren, &KeptFromChildren::hook_>;
  static All& all() noexcept;
};

}  // namespace pinion
