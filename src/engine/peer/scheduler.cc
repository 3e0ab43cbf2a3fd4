#include "engine/peer/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/os/system.h"

namespace pinion {
namespace {

constexpr uint64_t tick_ns = 100 * millisecond_ns;
// now_ns() lags the timer by a kernel tick.
constexpr uint64_t clock_slack_ns = 10 * millisecond_ns;
constexpr unsigned polls_per_clock_read = 16;
constexpr size_t retries_per_poll = 16;

}  // namespace

Scheduler::Scheduler() noexcept : clock_ns_(now_ns()), last_tick_ns_(clock_ns_) {}

ScheduleState& Scheduler::state_of(Peer& peer) noexcept {
  peer.schedule.edit().peer = &peer;
  return peer.schedule.edit();
}

void Scheduler::schedule(Peer& peer) noexcept {
  ScheduleState& state = state_of(peer);
  if (std::exchange(state.blocked, false)) state.pending.unlink();
  if (!state.pending.is_linked()) scheduled_.push_back(state);
}

void Scheduler::block(Peer& peer) noexcept {
  ScheduleState& state = state_of(peer);
  if (state.pending.is_linked()) return;
  state.blocked = true;
  blocked_.push_back(state);
}

void Scheduler::start_watching(Peer& peer) noexcept {
  watched_.push_back(state_of(peer));
  wake();
}

void Scheduler::retry_blocked(bool room_may_have_come) noexcept {
  for (size_t count = 0; count < retries_per_poll && has_blocked(); ++count) schedule(*blocked_.front().peer);
  retries_are_owed_ = has_blocked() && (retries_are_owed_ || room_may_have_come);
}

uint64_t Scheduler::take_tick() noexcept {
  polls_until_clock_ = polls_per_clock_read;
  clock_ns_ = now_ns();
  const uint64_t elapsed_ns = clock_ns_ - last_tick_ns_;
  if (elapsed_ns < tick_ns) return 0;
  last_tick_ns_ = clock_ns_;
  active_since_tick_ = false;
  // A long gap is time in which the program computed, which earns a starved peer no loan.
  return std::min(elapsed_ns, 2 * tick_ns);
}

bool Scheduler::prepare_sleep(std::span<const std::unique_ptr<Link>> links, bool needs_tick,
                              uint64_t limit_ns) noexcept {
  read_clock_next();
  if (std::exchange(retries_are_owed_, false)) {
    while (has_blocked()) schedule(*blocked_.front().peer);
  }
  if (has_scheduled()) return false;
  const bool ticking = needs_tick || active_since_tick_ || std::ranges::any_of(links, &Link::needs_tick);
  const uint64_t since_tick_ns = now_ns() - last_tick_ns_;
  if (ticking && since_tick_ns >= tick_ns) return false;
  if (!std::ranges::all_of(links, &Link::prepare_sleep)) {
    // A link's work may be new room, of which it tells only once.
    retries_are_owed_ = has_blocked();
    return false;
  }
  const uint64_t to_tick_ns = tick_ns - since_tick_ns + clock_slack_ns;
  sleep_descriptor_.arm(ticking && (limit_ns == 0 || to_tick_ns < limit_ns) ? to_tick_ns : limit_ns);
  return true;
}

}  // namespace pinion
