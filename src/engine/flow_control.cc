#include "engine/protocol.h"
#include "observe/log.h"

namespace pinion {

bool Protocol::take_acks(Peer& peer, size_t count) noexcept {
  for (; count != 0; --count) {
    if (peer.awaiting_ack.empty()) return false;
    finish(static_cast<Operation&>(peer.awaiting_ack.front()), {});
  }
  return true;
}

void Protocol::on_confirmed(Channel& channel, uint32_t packets) noexcept {
  if (channel.owner != nullptr) take_confirms(*static_cast<Peer*>(channel.owner), packets);
}

void Protocol::take_confirms(Peer& peer, uint64_t count) noexcept {
  for (; count != 0 && !peer.awaiting_confirm.empty(); --count) {
    ++peer.confirmed_sent;
    finish(static_cast<Operation&>(peer.awaiting_confirm.front()), {});
  }
}

// A whole message has arrived.
void Protocol::acknowledge(Peer& peer, uint8_t flags) noexcept {
  if ((flags & wire::flag::confirming) != 0) ++peer.confirming_received;
  if ((flags & wire::flag::wants_ack) == 0) return;
  ++peer.acks_owed;
  attend(peer);
}

void Protocol::ask_for_credit(Peer& peer, size_t cost) noexcept {
  const CreditPlea plea = cost == 0 ? CreditPlea::wished : CreditPlea::starved;
  if (peer.plea >= plea) return;
  peer.plea = plea;
  send_control(peer, wire::Amount{{wire::Kind::credit_request}, cost});
}

// Most acks and credit ride on other packets; this sends what is left.
bool Protocol::flush_credit(Peer& peer) noexcept {
  if (peer.acks_owed != 0 || (peer.credit_due && peer.owed != 0)) {
    if (!try_send(peer, wire::Prefix{wire::Kind::credit})) return false;
  }
  peer.credit_due = false;
  return true;
}

void Protocol::credit_due(CreditAccount& account) noexcept {
  auto& peer = static_cast<Peer&>(account);
  peer.credit_due = true;
  attend(peer);
}

void Protocol::recall_credit(CreditAccount& account) noexcept {
  send_control(static_cast<Peer&>(account), wire::Prefix{wire::Kind::credit_recall});
}

void Protocol::report_stall(CreditAccount& account) noexcept {
  const auto& peer = static_cast<const Peer&>(account);
  const uint64_t budget = stats_->unexpected_budget_bytes.get();
  if (ledger_.is_strict()) {
    PINION_WARN(
        "peer {} is stalled: {} bytes of its messages have no receive, and the budget of {} bytes "
        "(FI_PINION_UNEXPECTED_MAX) is used up. FI_PINION_UNEXPECTED_STRICT lends no more: post receives for "
        "them, or raise the budget",
        peer.address.text(), peer.held, budget);
  } else {
    PINION_WARN(
        "{} bytes of messages from peer {} have no receive, and the budget of {} bytes "
        "(FI_PINION_UNEXPECTED_MAX) "
        "is used up. Lending it more, slowly, in case the program waits for a later message: post receives "
        "earlier, or raise the budget",
        peer.held, peer.address.text(), budget);
  }
}

bool Protocol::on_credit_request(Peer& peer, const wire::Amount& header) noexcept {
  if (header.value > wire::credit_floor) return false;
  ledger_.request(peer, header.value);
  return true;
}

bool Protocol::on_credit_recall(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  const size_t spare = peer.sends.empty() ? peer.credit - std::min(peer.credit, wire::credit_floor) : 0;
  peer.credit -= spare;
  send_control(peer, wire::Amount{{wire::Kind::credit_returned}, spare});
  return true;
}

bool Protocol::on_credit_returned(Peer& peer, const wire::Amount& header) noexcept {
  return ledger_.take_back(peer, header.value);
}

}  // namespace pinion
