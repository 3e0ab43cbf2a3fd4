#include "engine/flow/flow_control.h"

#include "memory/budget/loan_ceiling.h"
#include "observe/log.h"

namespace pinion {

FlowControl::FlowControl(const Settings& settings, EndpointStats& stats, Scheduler& scheduler,
                         Outbox& outbox) noexcept
    : ledger_(settings.unexpected_max_bytes, settings.unexpected_strict, *this),
      stats_(stats),
      scheduler_(scheduler),
      outbox_(outbox) {
  stats.unexpected_budget_bytes.set(settings.unexpected_max_bytes);
  stats.strict.set(settings.unexpected_strict ? 1 : 0);
}

void FlowControl::open(Peer& peer) noexcept {
  FlowState& state = state_of(peer);
  state.credit = wire::credit_floor;
  state.account.peer = &peer;
  ledger_.open(state.account);
}

void FlowControl::reset(Peer& peer) noexcept {
  FlowState& state = state_of(peer);
  state.credit = state.confirming_received = state.acks_owed = 0;
  state.asked = FlowState::Asked::nothing;
  ledger_.reset(state.account);
}

void FlowControl::request_credit(Peer& peer, size_t cost) noexcept {
  const auto asking = cost == 0 ? FlowState::Asked::without_waiting : FlowState::Asked::and_waiting;
  if (peer.flow->asked >= asking) return;
  state_of(peer).asked = asking;
  outbox_.send_control(peer, wire::Amount{{wire::Kind::credit_request}, cost});
}

void FlowControl::hold(Peer& peer, size_t cost) noexcept {
  FlowState& state = state_of(peer);
  CreditLedger::hold(state.account, cost);
  state.peak_held = std::max(state.peak_held, state.account.held);
  stats_.unexpected_messages.add();
  stats_.unexpected_bytes.add(cost);
  stats_.unexpected_peak_bytes.raise_to(stats_.unexpected_bytes.get());
}

void FlowControl::release(Peer& peer, size_t cost) noexcept {
  stats_.unexpected_messages.sub();
  stats_.unexpected_bytes.sub(cost);
  ledger_.release(state_of(peer).account, cost);
}

bool FlowControl::on_credit_request(Peer& peer, const wire::Amount& header) noexcept {
  if (header.value > wire::credit_floor) return false;
  ledger_.request(state_of(peer).account, header.value);
  return true;
}

bool FlowControl::on_credit_recall(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  const size_t credit = peer.flow->credit;
  const size_t spare = peer.sender->queue.empty() ? credit - std::min(credit, wire::credit_floor) : 0;
  spend(peer, spare);
  outbox_.send_control(peer, wire::Amount{{wire::Kind::credit_returned}, spare});
  return true;
}

bool FlowControl::on_credit_returned(Peer& peer, const wire::Amount& header) noexcept {
  return ledger_.take_back(state_of(peer).account, header.value);
}

bool FlowControl::serve(Peer& peer) noexcept {
  FlowState& state = state_of(peer);
  const bool owing = state.acks_owed != 0 || (state.credit_due && state.account.owed != 0);
  if (owing && !Outbox::try_send(peer, wire::Prefix{wire::Kind::credit})) return false;
  state.credit_due = false;
  return true;
}

void FlowControl::credit_due(CreditAccount& account) noexcept {
  state_of(*account.peer).credit_due = true;
  scheduler_.schedule(*account.peer);
}

void FlowControl::recall_credit(CreditAccount& account) noexcept {
  outbox_.send_control(*account.peer, wire::Prefix{wire::Kind::credit_recall});
}

size_t FlowControl::loan_ceiling(size_t loaned) noexcept { return loan_ceiling_bytes(loaned); }

void FlowControl::report_stall(CreditAccount& account, Stall stall) noexcept {
  const std::string peer = account.peer->identity->address.text();
  const uint64_t budget = stats_.unexpected_budget_bytes.get();
  if (stall == Stall::strict) {
    PINION_WARN(
        "peer {} is stalled: {} bytes of its messages have no receive, and the budget of {} bytes "
        "(FI_PINION_UNEXPECTED_MAX) is used up. FI_PINION_UNEXPECTED_STRICT lends no more: post receives for "
        "them, or raise the budget",
        peer, account.held, budget);
  } else if (stall == Stall::ceiling) {
    PINION_WARN(
        "peer {} is stalled: {} bytes of its messages have no receive, the budget of {} bytes "
        "(FI_PINION_UNEXPECTED_MAX) is used up, and loans of {} bytes have reached this endpoint's share of "
        "the "
        "job's free memory. Post receives for them, or give the job more memory",
        peer, account.held, budget, loaned());
  } else {
    PINION_WARN(
        "{} bytes of messages from peer {} have no receive, and the budget of {} bytes "
        "(FI_PINION_UNEXPECTED_MAX) is used up. Lending it more, slowly, in case the program waits for a "
        "later "
        "message: post receives earlier, or raise the budget",
        account.held, peer, budget);
  }
}

}  // namespace pinion
