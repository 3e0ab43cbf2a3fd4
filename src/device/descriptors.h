// Helpers for the file descriptors of libibverbs and librdmacm: forking with them, and waiting on them.
#pragma once

#include "base/containers/list.h"
#include "base/os/file_descriptor.h"
#include "core/wakeup.h"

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

// Readable when one of some other descriptors is, or while its bell rings.
class WaitSet {
 public:
  // Throws Error.
  explicit WaitSet(int other_fd);

  // Throws Error.
  void add(int other_fd) const;
  void remove(int other_fd) const noexcept;

  [[nodiscard]] int fd() const noexcept { return epoll_.get(); }
  [[nodiscard]] const Bell& bell() const noexcept { return bell_; }

 private:
  Bell bell_;
  FileDescriptor epoll_;
};

}  // namespace pinion
