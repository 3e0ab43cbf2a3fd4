#include "engine/peer/waker.h"

#include <algorithm>
#include <utility>

namespace pinion {
namespace {

constexpr uint64_t scan_interval_ns = 100'000;
constexpr uint64_t scan_ns_per_peer = 1'000;  // keeps scanning to a few percent of the polling time
constexpr uint64_t first_delay_ns = 200'000;
// By then the peer's own periodic look has come.
constexpr uint8_t max_doublings = 9;
constexpr uint8_t max_remembered_doublings = 5;

// What any poll of the peer would end at once.
bool waits_for_a_poll(const Peer& peer) noexcept {
  return peer.initiator->unanswered > peer.initiator->large_transfers || peer.transmits->flushing ||
         !peer.sender->awaiting_ack.empty() || peer.schedule->blocked;
}

// Returns whether the peer should be woken now.
bool advance(WakerState::Wait& wait, bool waiting, bool answered, uint8_t first_doublings,
             uint64_t now_ns) noexcept {
  if (!waiting) {
    wait = {};
    return false;
  }
  const bool begins = wait.due_ns == 0 || answered;
  if (!begins && now_ns < wait.due_ns) return false;
  wait.doublings = begins ? first_doublings : wait.doublings + 1;
  wait.due_ns = wait.doublings < max_doublings ? now_ns + (first_delay_ns << wait.doublings) : UINT64_MAX;
  return !begins;
}

}  // namespace

bool Waker::on_helped(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  peer.waker.edit().transfer_doublings = 0;
  return true;
}

uint64_t Waker::scan(uint64_t now_ns) noexcept {
  uint64_t earliest_ns = UINT64_MAX;
  uint64_t interval_ns = scan_interval_ns;
  scheduler_.for_each_waiting([&](Peer& peer) {
    WakerState& state = peer.waker.edit();
    const bool answered = std::exchange(state.answered, false);
    const bool for_poll = peer.outbox->writable && waits_for_a_poll(peer);
    const bool for_transfer = peer.outbox->writable && peer.has_traffic();
    const bool poll_due = advance(state.poll, for_poll, answered, 0, now_ns);
    // A transfer is often slow for reasons that no helper mends, so its back-off outlasts it.
    const bool transfer_due =
        advance(state.transfer, for_transfer && !for_poll, answered, state.transfer_doublings, now_ns);
    if (transfer_due) state.transfer_doublings = std::min(state.transfer.doublings, max_remembered_doublings);
    if (poll_due || transfer_due) peer.outbox->channel->wake_peer();
    if (!for_poll && !for_transfer) return Scheduler::stop_waiting(peer);
    earliest_ns = std::min(earliest_ns, for_poll ? state.poll.due_ns : state.transfer.due_ns);
    interval_ns += scan_ns_per_peer;
  });
  next_scan_ns_ = now_ns + interval_ns;
  return earliest_ns == UINT64_MAX ? 0 : std::max(earliest_ns, next_scan_ns_) - now_ns;
}

}  // namespace pinion
