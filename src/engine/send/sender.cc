#include "engine/send/sender.h"

namespace pinion {
namespace {

// Whether the next send in the queue is sure to follow at once, so that the link may post the two together.
bool has_follower(const Send& send, size_t cost) noexcept {
  const Peer& peer = *send.peer;
  const auto next = std::next(peer.sender->queue.iterator_to(send));
  return next != peer.sender->queue.end() &&
         cost + std::max(wire::message_cost(next->length), wire::announce_cost) <= peer.flow->credit;
}

}  // namespace

bool Sender::serve(Peer& peer) noexcept {
  TransmitQueue& queue = peer.sender.edit().queue;
  const size_t max_copied = std::clamp<size_t>(peer.outbox->channel->limits.rendezvous_bytes,
                                               peer.outbox->eager_bytes, wire::max_segmented_bytes);
  while (!queue.empty()) {
    auto& send = static_cast<Send&>(queue.front());
    bool by_rendezvous = false;
    if (send.state == RequestState::queued) {
      size_t cost = wire::message_cost(send.length);
      // Each segment would wait for a device copy of its own.
      by_rendezvous = send.length > (send.buffers.is_on_device() ? peer.outbox->eager_bytes : max_copied) ||
                      (send.flags & FI_MATCH_COMPLETE) != 0;
      if (!by_rendezvous && cost > peer.flow->credit && cost > wire::credit_floor) {
        // Only the floor is sure to come back, so a larger message must not wait for credit.
        flow_.request_credit(peer, 0);
        by_rendezvous = true;
      }
      if (by_rendezvous) cost = wire::announce_cost;
      if (cost > peer.flow->credit) {
        flow_.request_credit(peer, cost);
        return true;
      }
    }
    if (!by_rendezvous && !transmits_.stage(send)) continue;
    if (!(by_rendezvous ? announce(send) : send_segments(send))) return false;
  }
  return true;
}

bool Sender::send_segments(Send& send) noexcept {
  Peer& peer = *send.peer;
  const BufferView from = send.buffers.view();
  const uint8_t flags = message_flags(send.flags) | completion_flags(send.flags, peer);
  const bool confirm = (flags & wire::flag::confirming) != 0;
  const ChannelLimits& limits = peer.outbox->channel->limits;
  const size_t segment_bytes =
      std::min<size_t>(limits.segment_bytes, limits.packet_bytes - wire::header_room);

  if (send.state == RequestState::queued) {
    const size_t cost = wire::message_cost(send.length);
    if (send.length <= std::max<size_t>(peer.outbox->eager_bytes, segment_bytes)) {
      const wire::Envelope header{{wire::Kind::eager, flags}, send.tag, send.data};
      const bool more = (send.flags & FI_MORE) != 0 || has_follower(send, cost);
      if (!Outbox::try_send(peer, header, from, 0, send.length, {more, confirm})) return false;
      send.started_bytes = send.length;
    } else {
      const wire::FirstSegment header{{wire::Kind::first_segment, flags}, send.tag, send.data, send.length};
      if (!Outbox::try_send(peer, header, from, 0, segment_bytes)) return false;
      send.started_bytes = segment_bytes;
      step(send, RequestState::sending);
    }
    count_message(peer, send.length, cost);
  }
  while (send.started_bytes < send.length) {
    const size_t bytes = std::min(segment_bytes, send.length - send.started_bytes);
    const CommitOptions options{.confirm = confirm && send.started_bytes + bytes == send.length};
    if (!Outbox::try_send(peer, wire::Prefix{wire::Kind::segment}, from, send.started_bytes, bytes, options))
      return false;
    send.started_bytes += bytes;
  }

  send.queue.unlink();
  if ((flags & wire::flag::wants_ack) != 0) {
    step(send, RequestState::awaiting_ack);
    peer.sender.edit().awaiting_ack.push_back(send);
  } else if (confirm) {
    step(send, RequestState::awaiting_adapter);
    peer.sender.edit().awaiting_adapter.push_back(send);
  } else {
    transmits_.finish(send, {});
  }
  return true;
}

bool Sender::announce(Send& send) noexcept {
  // The completion of a fenced operation says that earlier ones have reached its level too.
  const bool match_fence = (~send.flags & (FI_FENCE | FI_MATCH_COMPLETE)) == 0;
  const uint8_t flags = message_flags(send.flags) | (match_fence ? wire::flag::fence : 0);
  const int error = sources_.announce(
      send, *this, wire::Announce{{wire::Kind::announce, flags}, send.tag, send.data}, true);
  if (error == ENOMEM) transmits_.finish(send, no_memory_for_transfer);
  if (error != 0) return error == ENOMEM;
  if (match_fence) send.peer->sender.edit().match_fence = send.transfer;
  count_message(*send.peer, send.length, wire::announce_cost);
  send.queue.unlink();
  step(send, RequestState::transferring);
  return true;
}

void Sender::on_transfer_end(const Transfer& source, Failure failure) noexcept {
  auto& send = static_cast<Send&>(*source.owner);
  if (failure.error != 0 || source.id != send.peer->sender->match_fence)
    return transmits_.finish(send, failure);
  step(send, RequestState::awaiting_ack);
  send.peer->sender.edit().awaiting_matched.push_back(send);
}

// The answer to a fence that has failed is stale, and no fault.
bool Sender::on_matched(Peer& peer, const wire::Amount& header) noexcept {
  SenderState& state = peer.sender.edit();
  if (header.value != state.match_fence) return true;
  state.match_fence = 0;
  transmits_.finish_all(state.awaiting_matched, {});
  return true;
}

bool Sender::on_acks(Peer& peer, size_t count) noexcept {
  TransmitQueue& waiting = peer.sender.edit().awaiting_ack;
  for (; count != 0 && !waiting.empty(); --count) transmits_.finish(waiting.front(), {});
  return count == 0;
}

void Sender::on_confirmed(Peer& peer, uint64_t count) noexcept {
  SenderState& state = peer.sender.edit();
  for (; count != 0 && !state.awaiting_adapter.empty(); --count) {
    ++state.confirmed;
    transmits_.finish(state.awaiting_adapter.front(), {});
  }
}

// Transmits fails the requests themselves, which leave the queues here as they are freed.
void Sender::fail_started(Peer& peer, Failure /*failure*/) noexcept {
  peer.sender.edit().confirmed = peer.sender.edit().match_fence = 0;
}

void Sender::fail_waiting(Peer& peer, Failure failure) noexcept {
  transmits_.finish_all(peer.sender.edit().queue, failure);
}

}  // namespace pinion
