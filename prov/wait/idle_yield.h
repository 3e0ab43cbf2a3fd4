// Lets ranks that outnumber the cores take turns. A rank that spins on its queue would otherwise keep the
// core for a whole time slice, while the rank that it waits for cannot run.
#pragma once

#include <atomic>
#include <cstdint>

namespace pinion {

class IdleYield {
 public:
  // Both under the group's lock.
  void note_work() noexcept { idle_polls_ = 0; }
  // Counts a poll that found nothing, and says whether it is time for yield().
  [[nodiscard]] bool due() noexcept {
    // A group that stays idle for long is probably not the one that its thread waits on.
    const uint64_t interval =
        ++idle_polls_ > long_idle ? max_interval : interval_.load(std::memory_order_relaxed);
    return (idle_polls_ & (interval - 1)) == 0;
  }
  // Without the lock. Shortens the interval if another thread took a brief turn, and else lengthens it.
  [[gnu::cold]] void yield() noexcept;

 private:
  // In polls. The interval between yields is a power of two.
  static constexpr uint32_t min_interval = 32;
  static constexpr uint32_t max_interval = 8192;
  static constexpr uint64_t long_idle = 2048;

  uint64_t idle_polls_ = 0;
  std::atomic<uint32_t> interval_{max_interval};
};

}  // namespace pinion
