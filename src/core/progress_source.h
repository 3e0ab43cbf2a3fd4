// The interface through which queues, counters and the helper thread drive an endpoint.
#pragma once

#include <atomic>
#include <cstdint>

namespace pinion {

// Whether the application drives an endpoint itself. Background threads keep out of its way while it does.
// Safe on any thread.
class Attendance {
 public:
  enum Observer : uint8_t { event_queue = 1, helper = 2, periodic_look = 4, timers = 8 };

  void note_poll() noexcept {
    state_.store(event_queue | helper | periodic_look | timers, std::memory_order_relaxed);
  }
  void note_sleep() noexcept { state_.store(asleep, std::memory_order_relaxed); }
  // Whether it has polled since that observer last asked, and has not gone to sleep.
  [[nodiscard]] bool take_poll(Observer observer) noexcept {
    return (state_.fetch_and(~observer, std::memory_order_relaxed) & observer) != 0;
  }
  // In a blocking call, from which any work wakes it.
  [[nodiscard]] bool is_asleep() const noexcept { return state_.load(std::memory_order_relaxed) == asleep; }

 private:
  static constexpr uint8_t asleep = 16;

  std::atomic<uint8_t> state_{0};
};

// Calls are serialised by the endpoint's lock.
class ProgressSource {
 public:
  // Returns whether anything happened.
  virtual bool progress() noexcept = 0;
  // A descriptor that becomes readable, after prepare_sleep, when progress has work. Throws Error.
  [[nodiscard]] virtual int wait_fd() = 0;
  // False if progress has work already.
  [[nodiscard]] virtual bool prepare_sleep() noexcept = 0;

  [[nodiscard]] Attendance& attendance() noexcept { return attendance_; }

 protected:
  ~ProgressSource() = default;

 private:
  Attendance attendance_;
};

}  // namespace pinion
