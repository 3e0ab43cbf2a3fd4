// What the monitors have seen: one ring for the process, which every cache reads at its own pace.
#pragma once

#include <atomic>
#include <cstdint>

#include "memory/range.h"

namespace pinion {

struct UnmapEvent {
  Range range;                 // not always whole pages
  bool mapping_stays = false;  // only its pages went, as with MADV_DONTNEED
};

inline constexpr uint64_t unmap_log_capacity = 8192;
extern std::atomic<uint64_t> unmap_log_head;

inline uint64_t published_unmaps() noexcept { return unmap_log_head.load(std::memory_order_acquire); }

// Takes no lock and calls nothing, so it is safe inside an allocator or a signal handler.
void publish_unmap(UnmapEvent event) noexcept;
// The external monitor's input: the host program is about to unmap or replace this range.
void report_unmap(const void* address, size_t length) noexcept;

// Sees the events published after its construction. For one thread at a time.
class UnmapReader {
 public:
  // Equals published_unmaps() when there is nothing to read.
  [[nodiscard]] uint64_t position() const noexcept { return next_; }

  // Visits the events published so far. Any that the ring has lost show as one for all_addresses.
  template <class Visit>
  void drain(Visit visit) noexcept {
    const uint64_t head = published_unmaps();
    while (next_ != head) visit(take(head));
  }

 private:
  UnmapEvent take(uint64_t head) noexcept;

  uint64_t next_ = published_unmaps();
};

}  // namespace pinion
