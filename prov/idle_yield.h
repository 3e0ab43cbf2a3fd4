// Lets ranks that outnumber the cores take turns. A rank that spins on its queue would otherwise keep the
// core for a whole time slice, while the rank that it waits for cannot run.
#pragma once

#include <atomic>
#include <cstdint>

namespace pinion {

class IdleYield {
 public:
  // Both under the domain's lock.
  void note_work() noexcept { idle_polls_ = 0; }
  // Counts a poll that found nothing, and says whether it is time for yield().
  [[nodiscard]] bool due() noexcept {
    if (++idle_polls_ < next_yield_ && idle_polls_ != 1) [[likely]]
      return false;
    return reached();
  }
  // Without the lock. Learns how soon to do it again.
  [[gnu::cold]] void yield() noexcept;

 private:
  static constexpr uint32_t least_patience = 32;
  static constexpr uint32_t most_patience = 8192;

  bool reached() noexcept {
    const bool first = idle_polls_ == 1;
    // A domain that stays idle for long is probably not the one that its thread waits on.
    next_yield_ = idle_polls_ + (idle_polls_ > most_patience / 8 ? most_patience
                                                                 : patience_.load(std::memory_order_relaxed));
    return !first;
  }

  uint64_t idle_polls_ = 0;
  uint64_t next_yield_ = 0;
  std::atomic<uint32_t> patience_{most_patience};  // in polls
};

}  // namespace pinion
