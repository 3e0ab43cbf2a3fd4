// The ring of unmap events. Each slot is a seqlock.
#include "memory/monitor/unmap_log.h"

#include <sched.h>

#include <array>

namespace pinion {
namespace {

constexpr uint64_t being_written = UINT64_MAX;
constexpr uintptr_t mapping_stays_bit = uintptr_t{1} << 63;
constexpr int yields_for_a_writer = 8;

struct Slot {
  std::atomic<uint64_t> stamp{0};  // the event's number plus one
  std::atomic<uintptr_t> start{0};
  std::atomic<uintptr_t> end_and_kind{0};
};

constinit std::array<Slot, unmap_log_capacity> ring;

}  // namespace

alignas(64) constinit std::atomic<uint64_t> unmap_log_head{0};

void publish_unmap(UnmapEvent event) noexcept {
  const uint64_t number = unmap_log_head.fetch_add(1);
  Slot& slot = ring[number % unmap_log_capacity];
  // A writer that has stalled for a whole lap keeps the slot. Readers then miss our stamp and drop
  // everything.
  if (slot.stamp.exchange(being_written) == being_written) return;
  slot.start.store(event.range.start, std::memory_order_release);
  slot.end_and_kind.store(event.range.end | (event.mapping_stays ? mapping_stays_bit : 0),
                          std::memory_order_release);
  slot.stamp.store(number + 1, std::memory_order_release);
}

void report_unmap(const void* address, size_t length) noexcept {
  if (length != 0) publish_unmap({Range::of(address, length)});
}

UnmapEvent UnmapReader::take(uint64_t head) noexcept {
  const Slot& slot = ring[next_ % unmap_log_capacity];
  const uint64_t stamp = next_ + 1;
  for (int yields = 0; head - next_ <= unmap_log_capacity && yields < yields_for_a_writer; ++yields) {
    if (slot.stamp.load(std::memory_order_acquire) == stamp) {
      const uintptr_t start = slot.start.load(std::memory_order_acquire);
      const uintptr_t end_and_kind = slot.end_and_kind.load(std::memory_order_acquire);
      if (slot.stamp.load(std::memory_order_acquire) != stamp) break;
      ++next_;
      return {{start, end_and_kind & ~mapping_stays_bit}, (end_and_kind & mapping_stays_bit) != 0};
    }
    sched_yield();
  }
  next_ = head;
  return {all_addresses};
}

}  // namespace pinion
