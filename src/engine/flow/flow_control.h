// Credit and acknowledgements, in both directions. Credit bounds the memory that unexpected messages take.
#pragma once

#include "config/settings.h"
#include "engine/flow/credit_ledger.h"
#include "engine/flow/outbox.h"

namespace pinion {

class FlowControl final : private CreditListener {
 public:
  FlowControl(const Settings& settings, EndpointStats& stats, Scheduler& scheduler, Outbox& outbox) noexcept;

  // A connection starts with the floor to spend, and ends with only what its messages still hold.
  void open(Peer& peer) noexcept;
  void reset(Peer& peer) noexcept;
  // Whether parting and meeting again would take the peer past the budget.
  [[nodiscard]] bool would_overdraw(const Peer& peer) const noexcept {
    return ledger_.would_overdraw(peer.flow->account);
  }

  // As a sender.
  static void spend(Peer& peer, size_t cost) noexcept { state_of(peer).credit -= cost; }
  // `cost` is that of the message that waits, or 0 if none does.
  void request_credit(Peer& peer, size_t cost) noexcept;
  void on_credit(Peer& peer, size_t amount) noexcept {
    state_of(peer).credit += amount;
    state_of(peer).asked = FlowState::Asked::nothing;
    if (!peer.sender->queue.empty()) scheduler_.schedule(peer);
  }

  // As a receiver. A message passes if it matches as it arrives; otherwise it is held, and later released.
  void pass(Peer& peer, size_t cost) noexcept { ledger_.pass(state_of(peer).account, cost); }
  void hold(Peer& peer, size_t cost) noexcept;
  void release(Peer& peer, size_t cost) noexcept;
  // A message with these wire flags has arrived whole.
  void acknowledge(Peer& peer, uint8_t flags) noexcept {
    if ((flags & (wire::flag::confirming | wire::flag::wants_ack)) == 0) [[likely]]
      return;
    if ((flags & wire::flag::confirming) != 0) ++state_of(peer).confirming_received;
    if ((flags & wire::flag::wants_ack) == 0) return;
    ++state_of(peer).acks_owed;
    scheduler_.schedule(peer);
  }

  // Packets. Here and in every component, false means that the packet breaks the protocol.
  bool on_credit_request(Peer& peer, const wire::Amount& header) noexcept;
  bool on_credit_recall(Peer& peer, const wire::Prefix& header) noexcept;
  bool on_credit_returned(Peer& peer, const wire::Amount& header) noexcept;

  // Sends the acks and credit that no other packet has carried. False if the channel had no room.
  [[nodiscard]] static bool serve(Peer& peer) noexcept;
  void tick(uint64_t elapsed_ns) noexcept { ledger_.tick(elapsed_ns); }
  [[nodiscard]] bool needs_tick() const noexcept { return ledger_.needs_tick(); }
  [[nodiscard]] size_t loaned() const noexcept { return ledger_.loaned(); }

 private:
  static FlowState& state_of(Peer& peer) noexcept { return FlowAccess::state_of(peer); }

  void credit_due(CreditAccount& account) noexcept override;
  void recall_credit(CreditAccount& account) noexcept override;
  void report_stall(CreditAccount& account, Stall stall) noexcept override;
  size_t loan_ceiling(size_t loaned) noexcept override;

  CreditLedger ledger_;
  EndpointStats& stats_;
  Scheduler& scheduler_;
  Outbox& outbox_;
};

}  // namespace pinion
