#include "protocol/protocol.h"

namespace pinion {
namespace {

constexpr uint64_t flags_that_wait = FI_FENCE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

uint8_t message_flags(uint64_t flags) noexcept {
  return ((flags & FI_TAGGED) != 0 ? wire::flag::tagged : 0) |
         ((flags & FI_REMOTE_CQ_DATA) != 0 ? wire::flag::has_data : 0);
}

// What the receiver, or the adapter, must tell us before the send completes.
uint8_t completion_flags(uint64_t flags, const Peer& peer) noexcept {
  if ((flags & FI_DELIVERY_COMPLETE) != 0) return wire::flag::wants_ack;
  const bool confirm = (flags & FI_TRANSMIT_COMPLETE) != 0 && !peer.channel->limits.commit_reaches_peer;
  return confirm ? wire::flag::confirming : 0;
}

void count_message(Peer& peer, size_t length, size_t cost) noexcept {
  peer.credit -= cost;
  peer.traffic->messages.add();
  peer.traffic->message_bytes.add(length);
}

// Whether the next send in the queue is sure to follow at once, so that the link may post the two together.
bool has_follower(Send& send, size_t cost) noexcept {
  Peer& peer = *send.peer;
  const auto next = std::next(peer.sends.iterator_to(send));
  return next != peer.sends.end() &&
         cost + std::max(wire::message_cost(next->length), wire::announce_cost) <= peer.credit;
}

}  // namespace

[[gnu::flatten]] ssize_t Protocol::send(const SendOperation& operation) noexcept {
  Peer* peer = known_peer(operation.peer);
  CompletionQueue* queue = bindings_.transmit_queue;
  const uint64_t flags = operation.flags;
  const size_t cost = wire::message_cost(operation.length);
  const bool reported = (flags & FI_COMPLETION) != 0 && queue != nullptr;
  // A small message that can leave now, and is then complete, needs no request.
  const bool direct = peer != nullptr && peer->connection == Connection::open && cost <= peer->credit &&
                      operation.length <= peer->eager_bytes && peer->sends.empty() && peer->fenced.empty() &&
                      (flags & flags_that_wait) == 0 && completion_flags(flags, *peer) == 0 &&
                      !(reported && queue->backlogged());
  if (!direct ||
      !try_send(*peer,
                wire::Envelope{{wire::Kind::eager, message_flags(flags)}, operation.tag, operation.data},
                operation.buffers, 0, operation.length, {.more = (flags & FI_MORE) != 0})) [[unlikely]] {
    return queue_send(operation);
  }
  count_message(*peer, operation.length, cost);
  if (reported) {
    queue->push({operation.context, FI_SEND | (flags & (FI_MSG | FI_TAGGED)), operation.length, nullptr, 0, 0,
                 FI_ADDR_NOTAVAIL});
  }
  if (bindings_.sends != nullptr) bindings_.sends->add(1);
  // A sleeping thread hears of no message to ourselves from the link.
  if (peer->channel->kind == LinkKind::self) [[unlikely]]
    alarm_.ring();
  return 0;
}

[[gnu::noinline]] ssize_t Protocol::queue_send(const SendOperation& operation) noexcept {
  int error = 0;
  Peer* peer = admit(operation.peer, operation.flags, error);
  if (peer == nullptr) return -error;
  Send* send = new_operation(sends_, RequestKind::send, *peer, operation);
  if (send == nullptr) return -FI_ENOMEM;
  send->buffers.assign(operation.buffers);
  send->descriptor = operation.descriptor;
  send->tag = operation.tag;
  return submit(*send);
}

// Returns false when the channel has no room. Lack of credit needs no retry: its arrival brings us back.
bool Protocol::pump_sends(Peer& peer) noexcept {
  const size_t max_copied =
      std::min<size_t>(peer.channel->limits.rendezvous_bytes, wire::max_segmented_bytes);
  while (!peer.sends.empty()) {
    auto& send = static_cast<Send&>(peer.sends.front());
    bool by_rendezvous = false;
    if (send.state == RequestState::queued) {
      size_t cost = wire::message_cost(send.length);
      by_rendezvous = send.length > std::max<size_t>(max_copied, peer.eager_bytes) ||
                      (send.flags & FI_MATCH_COMPLETE) != 0;
      if (!by_rendezvous && cost > peer.credit && cost > wire::credit_floor) {
        // Only the floor is sure to come back, so a larger message must not wait for credit.
        ask_for_credit(peer, 0);
        by_rendezvous = true;
      }
      if (by_rendezvous) cost = wire::announce_cost;
      if (cost > peer.credit) {
        ask_for_credit(peer, cost);
        return true;
      }
    }
    if (!(by_rendezvous ? announce(send) : send_segments(send))) return false;
  }
  return true;
}

bool Protocol::send_segments(Send& send) noexcept {
  Peer& peer = *send.peer;
  const std::span<const iovec> pieces = send.buffers.pieces();
  const uint8_t flags = message_flags(send.flags) | completion_flags(send.flags, peer);
  const bool confirm = (flags & wire::flag::confirming) != 0;
  const ChannelLimits& limits = peer.channel->limits;
  const size_t segment_bytes =
      std::min<size_t>(limits.segment_bytes, limits.packet_bytes - wire::header_room);

  if (send.state == RequestState::queued) {
    const size_t cost = wire::message_cost(send.length);
    if (send.length <= std::max<size_t>(peer.eager_bytes, segment_bytes)) {
      const CommitOptions options{.more = (send.flags & FI_MORE) != 0 || has_follower(send, cost),
                                  .confirm = confirm};
      if (!try_send(peer, wire::Envelope{{wire::Kind::eager, flags}, send.tag, send.data}, pieces, 0,
                    send.length, options)) {
        return false;
      }
      send.started_bytes = send.length;
    } else {
      const wire::FirstSegment header{{wire::Kind::first_segment, flags}, send.tag, send.data, send.length};
      if (!try_send(peer, header, pieces, 0, segment_bytes)) return false;
      send.started_bytes = segment_bytes;
      step(send, RequestState::sending);
    }
    count_message(peer, send.length, cost);
  }
  while (send.started_bytes < send.length) {
    const size_t bytes = std::min(segment_bytes, send.length - send.started_bytes);
    const bool last = send.started_bytes + bytes == send.length;
    if (!try_send(peer, wire::Prefix{wire::Kind::segment}, pieces, send.started_bytes, bytes,
                  {.confirm = confirm && last})) {
      return false;
    }
    send.started_bytes += bytes;
  }

  peer.sends.pop_front();
  if ((flags & wire::flag::wants_ack) != 0) {
    step(send, RequestState::awaiting_ack);
    peer.awaiting_ack.push_back(send);
  } else if (confirm) {
    step(send, RequestState::awaiting_adapter);
    peer.awaiting_confirm.push_back(send);
  } else {
    finish(send, {});
  }
  return true;
}

bool Protocol::announce(Send& send) noexcept {
  Peer& peer = *send.peer;
  wire::Announce header{{wire::Kind::announce, message_flags(send.flags)}, send.tag, send.data};
  Source* source = open_stream(send, true, header.stream);
  if (source == nullptr) return true;
  if (!try_send(peer, header)) {
    drop(*source);
    return false;
  }
  count_message(peer, send.length, wire::announce_cost);
  peer.sends.pop_front();
  step(send, RequestState::transferring);
  return true;
}

}  // namespace pinion
