// Lets a process fork while it has pinned pages: the parent keeps them, and the child gets their contents.
//
// Linux 5.12 and later copy pinned pages for the child. On older kernels the parent's next write would move
// it off a page that it shares with a child, so rdma-core hides such pages from children (MADV_DONTFORK). The
// child would then lack part of its heap, so fork handlers here give it a copy.
#pragma once

#include "base/containers/list.h"
#include "memory/range.h"

namespace pinion {

// Call it before opening a device: rdma-core refuses once anything is registered.
void init_fork_safety() noexcept;
bool kernel_copies_pinned_pages() noexcept;
// Whether rdma-core hides the pages that it registers, as a variable or any library may have told it to.
// Asking makes the answer final, as the first registration does.
bool rdma_core_hides_pages() noexcept;
void show_to_children(Range range) noexcept;

// While it lives, a forked child gets a copy of the range's pages, and the parent shares none with it.
class CopiedToChildren {
 public:
  // `hidden` says that rdma-core hides the pages.
  CopiedToChildren(Range range, bool hidden) noexcept;
  ~CopiedToChildren();
  CopiedToChildren(const CopiedToChildren&) = delete;
  CopiedToChildren& operator=(const CopiedToChildren&) = delete;

 private:
  friend void init_fork_safety() noexcept;
  static void before_fork() noexcept;
  static void after_fork_in_parent() noexcept;
  static void after_fork_in_child() noexcept;

  Range pages_;
  bool hidden_;
  ListHook hook_;
  using All = List<CopiedToChildren, &CopiedToChildren::hook_>;
  static All& all() noexcept;
};

}  // namespace pinion
