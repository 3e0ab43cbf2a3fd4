#include "engine/posting.h"

namespace pinion {
namespace {

// Whether the next send in the queue is sure to follow at once, so that the link may post the two together.
bool has_follower(Send& send, size_t cost) noexcept {
  Peer& peer = *send.peer;
  const auto next = std::next(peer.sends.iterator_to(send));
  return next != peer.sends.end() &&
         cost + std::max(wire::message_cost(next->length), wire::announce_cost) <= peer.credit;
}

}  // namespace

ssize_t Protocol::send(const SendOperation& operation) noexcept { return start(operation); }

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
