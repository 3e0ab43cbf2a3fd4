// How long a dial has been held up by each cause, so that one does not use up the time allowed for another.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "base/os/system.h"

namespace pinion::verbs {

enum class Obstacle : uint8_t {
  unreachable,     // its address does not resolve, or its node is silent
  subnet_manager,  // gave an error, or no answer
  backlog,         // a rejection without data
  busy_peer,       // it has no queue pair to spare, or is dialling us
  shortage,        // of our own queue pairs, memory or descriptors
};

class DialClocks {
 public:
  struct Delay {
    uint32_t milliseconds = 0;
    uint32_t attempts = 0;
  };

  // The time until then counts against nothing.
  void restart(uint64_t then) noexcept { since_ns_ = std::max(since_ns_, then); }
  [[nodiscard]] uint64_t since_ns() const noexcept { return since_ns_; }
  // An attempt has failed, which accounts for the time since the one before.
  Delay charge(Obstacle obstacle, uint64_t now) noexcept {
    Delay& delay = delays_[static_cast<size_t>(obstacle)];
    const uint64_t elapsed = now / millisecond_ns - std::exchange(since_ns_, now) / millisecond_ns;
    delay = {static_cast<uint32_t>(std::min<uint64_t>(delay.milliseconds + elapsed, UINT32_MAX)),
             delay.attempts + 1};
    return delay;
  }

 private:
  uint64_t since_ns_ = 0;
  std::array<Delay, static_cast<size_t>(Obstacle::shortage) + 1> delays_{};
};

}  // namespace pinion::verbs
