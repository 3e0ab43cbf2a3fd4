// Decides which peers to serve, when the timers run, and how long the endpoint may sleep. Components only
// mark peers here. The engine does the serving, so that a component never calls one above it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/peer/peer.h"
#include "engine/peer/sleep_descriptor.h"

namespace pinion {

class Scheduler {
 public:
  Scheduler() noexcept;

  // As of a recent poll.
  [[nodiscard]] const uint64_t& clock_ns() const noexcept { return clock_ns_; }

  // The peer has something new to send.
  void schedule(Peer& peer) noexcept;
  // Its channel had no room, so it is tried again at later polls.
  void block(Peer& peer) noexcept;
  // It has requests or messages, so the timers should visit it.
  void watch(Peer& peer) noexcept {
    if (!peer.schedule->watched.is_linked()) [[unlikely]]
      start_watching(peer);
  }
  static void unwatch(Peer& peer) noexcept { peer.schedule.edit().watched.unlink(); }
  // We may be waiting for something that it must do, so the waker should visit it.
  void note_waiting(Peer& peer) noexcept {
    if (!peer.schedule->waiting.is_linked()) [[unlikely]]
      waiting_.push_back(state_of(peer));
  }
  static void stop_waiting(Peer& peer) noexcept { peer.schedule.edit().waiting.unlink(); }
  // A call has added work that a sleeping thread does not know of.
  void wake() noexcept {
    active_since_tick_ = true;
    sleep_descriptor_.ring();
  }
  void note_work(bool worked) noexcept { active_since_tick_ |= worked; }

  [[nodiscard]] bool has_scheduled() const noexcept { return !scheduled_.empty(); }
  [[nodiscard]] bool has_blocked() const noexcept { return !blocked_.empty(); }
  // Schedules a few blocked peers, in turn, so that a crowd of slow ones does not slow the others.
  void retry_blocked(bool room_may_have_come) noexcept;
  // Calls `serve` on each peer that is scheduled now. It may schedule, block or free that peer.
  template <class Serve>
  void run(Serve serve) noexcept {
    scheduled_.drain([&](ScheduleState& state) { serve(*state.peer); });
  }
  // `visit` may unwatch or free the peer.
  template <class Visit>
  void for_each_watched(Visit visit) noexcept {
    for (auto next = watched_.begin(); next != watched_.end();) visit(*(next++)->peer);
  }

  [[nodiscard]] bool has_waiting() const noexcept { return !waiting_.empty(); }
  // `visit` may stop waiting for the peer.
  template <class Visit>
  void for_each_waiting(Visit visit) noexcept {
    for (auto next = waiting_.begin(); next != waiting_.end();) visit(*(next++)->peer);
  }

  // Call at each poll. It is true for one in a few, and then take_tick must follow.
  [[nodiscard]] bool clock_is_due() noexcept { return --polls_until_clock_ == 0; }
  // Returns 0 or, if the timers are due, the polling time since they last ran.
  [[nodiscard]] uint64_t take_tick() noexcept;
  void read_clock_next() noexcept { polls_until_clock_ = 1; }

  // As ProgressSource's. `needs_tick` says whether any timer has work to come, and `limit_ns`, unless it is
  // 0, bounds the sleep.
  [[nodiscard]] int wait_fd(std::span<const std::unique_ptr<Link>> links) {
    return sleep_descriptor_.descriptor(links);
  }
  [[nodiscard]] bool prepare_sleep(std::span<const std::unique_ptr<Link>> links, bool needs_tick,
                                   uint64_t limit_ns) noexcept;

 private:
  using PendingList = List<ScheduleState, &ScheduleState::pending>;

  static ScheduleState& state_of(Peer& peer) noexcept;
  void start_watching(Peer& peer) noexcept;

  unsigned polls_until_clock_ = 1;
  bool active_since_tick_ = false;
  bool retries_are_owed_ = false;  // to every blocked peer, before anyone sleeps
  uint64_t clock_ns_;
  uint64_t last_tick_ns_;
  PendingList scheduled_;
  PendingList blocked_;
  List<ScheduleState, &ScheduleState::watched> watched_;
  List<ScheduleState, &ScheduleState::waiting> waiting_;
  SleepDescriptor sleep_descriptor_;
};

}  // namespace pinion
