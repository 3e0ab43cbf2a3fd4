// The one descriptor that an endpoint sleeps on: its links' descriptors and a timer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "base/os/wait_set.h"
#include "link/link.h"

namespace pinion {

class SleepDescriptor {
 public:
  // Made on first use. Throws Error.
  int descriptor(std::span<const std::unique_ptr<Link>> links);
  // Somebody is about to sleep, for at most `delay_ns`, or without limit if that is 0.
  void arm(uint64_t delay_ns) noexcept;
  // Wakes a thread that went to sleep before the work that has just been added.
  void ring() noexcept {
    if (armed_) [[unlikely]]
      ring_now();
  }

 private:
  void ring_now() noexcept;
  void set_timer(uint64_t delay_ns) noexcept;

  std::optional<WaitSet> events_;
  FileDescriptor timer_;
  bool armed_ = false;
  bool timer_set_ = false;
};

}  // namespace pinion
