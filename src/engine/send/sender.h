// Sends messages: in one packet, in segments, or by rendezvous. All leave in order, from one queue
// for each peer, and each completes at the level that its flags ask for.
#pragma once

#include "engine/flow/flow_control.h"
#include "engine/send/transmits.h"
#include "engine/transfer/sources.h"

namespace pinion {

class Sender final : public RequestHolder, private TransferClient {
 public:
  Sender(Scheduler& scheduler, FlowControl& flow, Transmits& transmits, Sources& sources) noexcept
      : scheduler_(scheduler), flow_(flow), transmits_(transmits), sources_(sources) {}

  // Sends a small message that can leave now and is then complete, and so needs no request. It is inlined
  // into each of the provider's calls, whose constant flags remove about half of it.
  [[nodiscard]] inline bool try_send(Peer& peer, const SendOperation& operation,
                                     const Completions& completions) noexcept;
  static void enqueue(Transmit& send) noexcept { send.peer->sender.edit().queue.push_back(send); }
  // Sends what is queued. False if the channel had no room. Lack of credit needs no retry, as its arrival
  // schedules the peer.
  [[nodiscard]] bool serve(Peer& peer) noexcept;

  // The peer has so many more of the messages marked wants_ack. False if fewer were sent.
  bool on_acks(Peer& peer, size_t count) noexcept;
  // So many more of those marked `confirming` have reached its node.
  void on_confirmed(Peer& peer, uint64_t count) noexcept;
  bool on_matched(Peer& peer, const wire::Amount& header) noexcept;

  void fail_started(Peer& peer, Failure failure) noexcept override;
  void fail_waiting(Peer& peer, Failure failure) noexcept override;

 private:
  static uint8_t message_flags(uint64_t flags) noexcept {
    return ((flags & FI_TAGGED) != 0 ? wire::flag::tagged : 0) |
           ((flags & FI_REMOTE_CQ_DATA) != 0 ? wire::flag::has_data : 0);
  }
  // What the receiver, or the adapter, must tell us before the send completes.
  static uint8_t completion_flags(uint64_t flags, const Peer& peer) noexcept {
    if ((flags & FI_DELIVERY_COMPLETE) != 0) return wire::flag::wants_ack;
    const bool confirm =
        (flags & FI_TRANSMIT_COMPLETE) != 0 && !peer.outbox->channel->limits.commit_reaches_peer;
    return confirm ? wire::flag::confirming : 0;
  }
  static void count_message(Peer& peer, size_t length, size_t cost) noexcept {
    FlowControl::spend(peer, cost);
    Transmits::note_unanswered_packet(peer);
    peer.outbox->traffic->messages.add();
    peer.outbox->traffic->message_bytes.add(length);
  }

  [[nodiscard]] bool send_segments(Send& send) noexcept;
  [[nodiscard]] bool announce(Send& send) noexcept;
  void on_transfer_end(const Transfer& source, Failure failure) noexcept override;

  Scheduler& scheduler_;
  FlowControl& flow_;
  Transmits& transmits_;
  Sources& sources_;
};

[[gnu::always_inline]] inline bool Sender::try_send(Peer& peer, const SendOperation& operation,
                                                    const Completions& completions) noexcept {
  const uint64_t flags = operation.flags;
  const size_t cost = wire::message_cost(operation.length);
  const bool is_next =
      peer.transmits->live == 0 || (peer.sender->queue.empty() && peer.transmits->fenced_count == 0 &&
                                    !transmits_.ordering().message_would_pass(peer));
  const bool ends_at_once =
      (flags & (FI_FENCE | FI_MATCH_COMPLETE)) == 0 && completion_flags(flags, peer) == 0;
  if (operation.buffers.kind != MemoryKind::host || !is_next || !ends_at_once || cost > peer.flow->credit ||
      operation.length > peer.outbox->eager_bytes ||
      ((flags & FI_COMPLETION) != 0 && completions.is_backlogged()) ||
      !Outbox::try_send(
          peer, wire::Envelope{{wire::Kind::eager, message_flags(flags)}, operation.tag, operation.data},
          operation.buffers, 0, operation.length, {.more = (flags & FI_MORE) != 0})) [[unlikely]] {
    return false;
  }
  count_message(peer, operation.length, cost);
  completions.sent(operation);
  if (!peer.outbox->channel->limits.wakes_sleepers) [[unlikely]]
    scheduler_.wake();
  return true;
}

}  // namespace pinion
