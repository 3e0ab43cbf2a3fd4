// Deadlines, sleeps that signals can end, and wait objects: what blocking calls are made of.
#pragma once

#include <poll.h>
#include <rdma/fi_eq.h>

#include <chrono>
#include <csignal>
#include <optional>
#include <span>
#include <vector>

#include "base/os/cancel_state.h"
#include "base/os/wait_set.h"
#include "core/progress_source.h"
#include "core/wakeup.h"
#include "prov/wait/group_lock.h"

namespace pinion {

// On the precise clock, since a timeout must not end early.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  // A negative timeout never ends.
  explicit Deadline(int timeout_ms) noexcept;
  explicit Deadline(Clock::duration timeout) noexcept : end_(Clock::now() + timeout) {}

  [[nodiscard]] bool passed() const noexcept { return end_ && Clock::now() >= *end_; }
  [[nodiscard]] const std::optional<Clock::time_point>& end() const noexcept { return end_; }

 private:
  std::optional<Clock::time_point> end_;
};

// A reply often comes sooner than a sleep and a wake-up take.
inline constexpr std::chrono::microseconds spin_before_sleep{30};
// How long a background thread stays away from an endpoint that the application is polling.
inline constexpr std::chrono::milliseconds background_nap{1};

// The life of one call that blocks. It ends at its timeout, or when a signal handler has run on its thread.
// pthread_cancel and signals are held back except in its two methods, so that no signal goes unnoticed. Both
// are called without any lock, and may unwind.
class BlockingCall {
 public:
  explicit BlockingCall(int timeout_ms) noexcept : deadline_(timeout_ms) {}
  ~BlockingCall();

  // Returns when a descriptor is readable, when the call must end, or after `limit`.
  void sleep(std::span<pollfd> descriptors, std::optional<Deadline::Clock::duration> limit = {});
  // For each round that does not sleep. It makes a system call once a millisecond.
  void check_signals() {
    if (next_check_.passed()) sleep({}, Deadline::Clock::duration::zero());
  }

  [[nodiscard]] bool interrupted() const noexcept { return interrupted_; }
  [[nodiscard]] bool timed_out() const noexcept { return deadline_.passed(); }

 private:
  Uncancellable uncancellable_;
  Deadline deadline_;
  Deadline next_check_{1};
  std::optional<sigset_t> callers_mask_;  // from the first sleep on
  bool interrupted_ = false;
};

// Call under `lock` before a sleep. Afterwards, new work for the source makes its descriptor readable or
// rings the bell of `request`. False if it has work now.
[[nodiscard]] bool arm(ProgressSource& source, GroupLock& lock, WakeRequest& request) noexcept;

// One thread's means to sleep. Each has its own bell, so that none can swallow another's wake-up.
class Sleeper {
 public:
  // Under the lock. `object` is null, or the list of what is awaited. False if there is work now.
  [[nodiscard]] bool arm(std::span<ProgressSource* const> sources, GroupLock& lock, WakeList* object);
  // Between arm and sleep.
  void also_watch(int fd) { descriptors_.push_back({.fd = fd, .events = POLLIN}); }
  // What to sleep on, without the lock.
  [[nodiscard]] std::span<pollfd> descriptors() noexcept { return descriptors_; }
  // Under the lock.
  void disarm() noexcept;

  [[nodiscard]] int fd() const noexcept { return bell_.fd(); }

 private:
  Bell bell_;
  WakeRequest on_group_{&bell_};
  WakeRequest on_object_{&bell_};
  std::vector<pollfd> descriptors_;
};

// The wait object that an application asked for: a single descriptor that stands for many.
class WaitObject {
 public:
  // Throws Refusal for a kind that is not offered.
  explicit WaitObject(fi_wait_obj kind);

  [[nodiscard]] bool can_block() const noexcept { return kind_ != FI_WAIT_NONE; }
  [[nodiscard]] bool has_descriptor() const noexcept { return set_.has_value(); }
  // Both do nothing without a descriptor.
  void add(int fd) const;
  void add(ProgressSource& source) const;
  void remove(ProgressSource& source) const;
  // Serves FI_GETWAIT and FI_GETWAITOBJ.
  [[nodiscard]] int control(int command, void* argument) const;

 private:
  fi_wait_obj kind_;
  std::optional<WaitSet> set_;
};

}  // namespace pinion
