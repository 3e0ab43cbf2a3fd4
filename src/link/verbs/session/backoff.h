// A wait that doubles for as long as trouble keeps coming back.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/os/system.h"

namespace pinion::verbs {

class Backoff {
 public:
  void note_trouble(uint64_t now) noexcept {
    doublings_ = is_recent(now) ? std::min<uint8_t>(doublings_ + 1, max_doublings) : 0;
    last_ns_ = now;
  }
  // One second after the first trouble, and at most 32.
  [[nodiscard]] uint64_t wait_ns(uint64_t now) const noexcept {
    return is_recent(now) ? second_ns << doublings_ : second_ns;
  }

 private:
  static constexpr uint8_t max_doublings = 5;
  static constexpr uint64_t memory_ns = 120 * second_ns;

  [[nodiscard]] bool is_recent(uint64_t now) const noexcept {
    return last_ns_ != 0 && now < last_ns_ + memory_ns;
  }

  uint64_t last_ns_ = 0;
  uint8_t doublings_ = 0;
};

}  // namespace pinion::verbs
