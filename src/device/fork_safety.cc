// Carries pinned pages across a fork in a memfd, on kernels that do not copy them.
#include "device/fork_safety.h"

#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <mutex>
#include <new>

#include "base/os/file_descriptor.h"
#include "base/os/fork.h"
#include "memory/mappings.h"
#include "observe/log.h"

// libibverbs exports these, but declares them only to its drivers.
extern "C" int ibv_dontfork_range(void* base, size_t size);
extern "C" int ibv_dofork_range(void* base, size_t size);

namespace pinion {
namespace {

// The memfd holds each of these, followed by the bytes of its range.
struct SavedPages {
  Range range;
  int protection;
};

constinit std::mutex copies_mutex;  // held across a fork
constinit int saved_fd = -1;
constinit off_t saved_bytes = 0;

// The kernel does the copying, so memory that another thread unmaps meanwhile gives an error and no signal.
bool transfer(auto call, Range memory, off_t& offset) noexcept {
  while (memory.size() != 0) {
    const ssize_t bytes = call(saved_fd, memory.address(), memory.size(), offset);
    if (bytes <= 0) return false;
    memory.start += static_cast<size_t>(bytes);
    offset += bytes;
  }
  return true;
}

void save(SavedPages pages) noexcept {
  if (saved_fd < 0) saved_fd = memfd_create("pinion-fork", MFD_CLOEXEC);
  off_t end = saved_bytes;
  if (transfer(pwrite, Range::of(&pages, sizeof pages), end) && transfer(pwrite, pages.range, end)) {
    saved_bytes = end;
  } else {
    PINION_WARN("a forked child lacks {} bytes of registered memory at {}, which could not be copied",
                pages.range.size(), pages.range.address());
  }
}

void restore_saved() noexcept {
  SavedPages pages{};
  for (off_t at = 0; at < saved_bytes && transfer(pread, Range::of(&pages, sizeof pages), at);) {
    const Range range = pages.range;
    if (mmap(range.address(), range.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
             -1, 0) == MAP_FAILED ||
        !transfer(pread, range, at))
      return;
    mprotect(range.address(), range.size(), pages.protection);
  }
}

void finish_fork() noexcept {
  FileDescriptor(std::exchange(saved_fd, -1)).reset();
  saved_bytes = 0;
  copies_mutex.unlock();
}

}  // namespace

bool kernel_copies_pinned_pages() noexcept { return ibv_is_fork_initialized() == IBV_FORK_UNNEEDED; }

// The handlers are registered early, so that a child has its pages before later handlers look at its heap.
void init_fork_safety() noexcept {
  if (kernel_copies_pinned_pages()) return;
  [[maybe_unused]] static const int registered =
      at_fork([] { CopiedToChildren::before_fork(); }, [] { CopiedToChildren::after_fork_in_parent(); },
              [] { CopiedToChildren::after_fork_in_child(); });
  ibv_fork_init();  // only rdma-core can hide its drivers' queues
}

// Where the kernel copies, ibv_is_fork_initialized does not tell. But hiding a page splits its mapping.
bool rdma_core_hides_pages() noexcept {
  if (!kernel_copies_pinned_pages()) return ibv_is_fork_initialized() == IBV_FORK_ENABLED;
  const size_t page = page_bytes();
  void* pages = mmap(nullptr, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return true;
  const Range middle = Range::of(static_cast<std::byte*>(pages) + page, page);
  bool hides = true;
  if (ibv_dontfork_range(middle.address(), page) == 0) {
    const std::optional<Mapping> mapping = MappingReader().at_or_after(middle.start);
    hides = !mapping || mapping->range == middle;
    ibv_dofork_range(middle.address(), page);
  }
  munmap(pages, 3 * page);
  return hides;
}

void show_to_children(Range range) noexcept {
  const Range pages = range.whole_pages();
  madvise(pages.address(), pages.size(), MADV_DOFORK);
}

CopiedToChildren::CopiedToChildren(Range range, bool hidden) noexcept
    : pages_(range.whole_pages()), hidden_(hidden) {
  const std::lock_guard lock(copies_mutex);
  all().push_back(*this);
}

CopiedToChildren::~CopiedToChildren() {
  const std::lock_guard lock(copies_mutex);
  hook_.unlink();
}

CopiedToChildren::All& CopiedToChildren::all() noexcept {
  // Never destroyed: libfabric calls into the provider after static destructors have run.
  alignas(All) static std::byte storage[sizeof(All)];
  static All* const list = new (storage) All;
  return *list;
}

void CopiedToChildren::before_fork() noexcept {
  const Uncancellable uncancellable;
  copies_mutex.lock();
  if (all().empty()) return;
  if (!all().front().hidden_)
    PINION_WARN(
        "the process forks, but another library registered memory before Pinion could call ibv_fork_init, so "
        "on "
        "this kernel the adapter's queues may stop working. Set RDMAV_FORK_SAFE=1");
  all().sort([](const auto& a, const auto& b) { return a.pages_.start < b.pages_.start; });
  MappingReader reader;
  std::optional<Mapping> mapping = reader.at_or_after(all().front().pages_.start);
  uintptr_t next = 0;  // ranges may overlap, and each page is saved once
  for (const CopiedToChildren& copied : all()) {
    for (next = std::max(next, copied.pages_.start); mapping && next < copied.pages_.end;) {
      if (mapping->range.end <= next) {
        mapping = reader.at_or_after(next);
        continue;
      }
      const Range part{std::max(next, mapping->range.start), std::min(copied.pages_.end, mapping->range.end)};
      next = part.end;
      if (part.start >= part.end) break;
      // A write never moves the parent off a shared mapping's page, and the child must go on sharing it.
      if (mapping->shared) {
        if (copied.hidden_) show_to_children(part);
      } else if ((mapping->protection & PROT_READ) != 0) {
        save({part, mapping->protection});
        if (!copied.hidden_) madvise(part.address(), part.size(), MADV_DONTFORK);
      }
    }
  }
}

void CopiedToChildren::after_fork_in_parent() noexcept {
  for (const CopiedToChildren& copied : all())
    if (!copied.hidden_) show_to_children(copied.pages_);
  finish_fork();
}

void CopiedToChildren::after_fork_in_child() noexcept {
  const Uncancellable uncancellable;
  restore_saved();
  all().clear();  // nothing is pinned here
  finish_fork();
}

}  // namespace pinion
