// Works out which pages a memory system call replaces.
#include "memory/monitor/syscall_hook.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <span>

#include "base/os/compat.h"
#include "memory/monitor/tripwire.h"
#include "memory/monitor/unmap_log.h"

namespace pinion {
namespace {

// Advice that is unknown here counts as discarding pages.
bool keeps_pinned_pages(uintptr_t advice) noexcept {
  constexpr uintptr_t cold = 20;
  constexpr uintptr_t populate_write = 23;
  constexpr uintptr_t collapse = 25;
  return advice <= MADV_WILLNEED || (advice >= MADV_DONTFORK && advice <= MADV_KEEPONFORK) ||
         (advice >= cold && advice <= populate_write) || advice == collapse;
}

Range replaced_by_shmat(uintptr_t id, uintptr_t address) noexcept {
  shmid_ds segment{};
  const bool known = call_kernel({SYS_shmctl, {id, IPC_STAT, reinterpret_cast<uintptr_t>(&segment)}}) == 0;
  return known ? Range::of(address, segment.shm_segsz) : all_addresses;
}

// Huge pages round a length up, to as much as a gigabyte.
Range replaced_by_mmap(uintptr_t address, size_t length, uintptr_t flags) noexcept {
  return Range::of(address, (flags & MAP_HUGETLB) != 0 ? length | ((size_t{1} << 30) - 1) : length);
}

std::array<UnmapEvent, 2> effects_of(const SystemCall& call) noexcept {
  const auto& [address, length, third, flags, fifth, sixth] = call.arguments;
  switch (call.number) {
    case SYS_munmap:
      return {{{Range::of(address, length)}}};
    case SYS_mmap:
      return {{{(flags & MAP_FIXED) != 0 ? replaced_by_mmap(address, length, flags) : Range{}}}};
    case SYS_mremap:
      return {
          {{Range::of(address, length)}, {(flags & MREMAP_FIXED) != 0 ? Range::of(fifth, third) : Range{}}}};
    case SYS_madvise:
      return {
          {{keeps_pinned_pages(static_cast<uint32_t>(third)) ? Range{} : Range::of(address, length), true}}};
    case SYS_shmat:
      return {
          {{(third & SHM_REMAP) != 0 ? replaced_by_shmat(call.arguments[0], call.arguments[1]) : Range{}}}};
    case SYS_brk: {
      const auto old_break = static_cast<uintptr_t>(call_kernel({SYS_brk, {}}));
      return {{{address != 0 && address < old_break ? Range{address, old_break} : Range{}}}};
    }
    default:
      return {};
  }
}

// process_madvise may name another process, but can discard pages only in this one.
void publish_advised_ranges(const SystemCall& call) noexcept {
  const auto& [process, vector, count, advice, flags, unused] = call.arguments;
  if (keeps_pinned_pages(static_cast<uint32_t>(advice)) || count > UIO_MAXIOV) return;
  const Range list = Range::of(vector, count * sizeof(iovec));
  const Range pages = list.whole_pages();
  // A bad pointer must give the program EFAULT, not a crash in here.
  if (call_kernel({SYS_madvise, {pages.start, pages.size(), MADV_POPULATE_READ}}) != 0)
    return publish_unmap({all_addresses, true});
  for (const iovec& piece : std::span(static_cast<const iovec*>(list.address()), count))
    if (piece.iov_len != 0) publish_unmap({Range::of(piece.iov_base, piece.iov_len), true});
}

}  // namespace

bool publish_effects(const SystemCall& call) noexcept {
  const uint64_t before = published_unmaps();
  if (call.number == SYS_process_madvise) publish_advised_ranges(call);
  bool any = call.number == SYS_process_madvise && published_unmaps() != before;
  for (const UnmapEvent& event : effects_of(call)) {
    if (event.range.size() == 0) continue;
    publish_unmap(event);
    any = true;
  }
  return any;
}

// Publishes before the call, since another thread may reuse the address as soon as the kernel frees it. After
// it too, since the old mapping may have been looked at in between.
long publish_and_call(const SystemCall& call) noexcept {
  const std::array<UnmapEvent, 2> effects = effects_of(call);
  if (publish_effects(call)) Tripwire::await_trips();
  const long result = call_kernel(call);
  for (const UnmapEvent& event : effects)
    if (event.range.size() != 0 && !event.mapping_stays) publish_unmap(event);
  return result;
}

}  // namespace pinion
