// The usual course of a send and of a receive. It is inlined into each of the provider's calls, whose
// constant flags and single buffer remove about half of it.
#pragma once

#include "engine/protocol.h"

namespace pinion {

inline constexpr uint64_t flags_that_wait = FI_FENCE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

inline Selector selector_of(const ReceiveOperation& operation, const Peer* peer) noexcept {
  const bool tagged = (operation.flags & FI_TAGGED) != 0;
  return {peer, tagged ? operation.tag : 0, tagged ? operation.ignore : 0};
}

inline constexpr uint64_t parked_flags = FI_MSG | FI_TAGGED | FI_COMPLETION;
static_assert(parked_flags <= std::numeric_limits<uint32_t>::max());

// A trace follows requests, so it gets every receive as one.
inline bool may_park(size_t pieces, size_t length, uint64_t flags) noexcept {
  return pieces == 1 && length <= std::numeric_limits<uint32_t>::max() && (flags & FI_MULTI_RECV) == 0 &&
         !tracing.load(std::memory_order_relaxed);
}

inline uint8_t message_flags(uint64_t flags) noexcept {
  return ((flags & FI_TAGGED) != 0 ? wire::flag::tagged : 0) |
         ((flags & FI_REMOTE_CQ_DATA) != 0 ? wire::flag::has_data : 0);
}

// What the receiver, or the adapter, must tell us before the send completes.
inline uint8_t completion_flags(uint64_t flags, const Peer& peer) noexcept {
  if ((flags & FI_DELIVERY_COMPLETE) != 0) return wire::flag::wants_ack;
  const bool confirm = (flags & FI_TRANSMIT_COMPLETE) != 0 && !peer.channel->limits.commit_reaches_peer;
  return confirm ? wire::flag::confirming : 0;
}

inline void count_message(Peer& peer, size_t length, size_t cost) noexcept {
  peer.credit -= cost;
  TrafficStats& traffic = *peer.traffic;
  traffic.messages.add();
  traffic.message_bytes.add(length);
}

// Here and below, the rare course gets a copy of the operation, so that the usual one can keep it in
// registers.
[[gnu::always_inline]] inline ssize_t Protocol::start(const SendOperation& operation) noexcept {
  Peer* peer = known_peer(operation.peer);
  const uint64_t flags = operation.flags;
  CompletionQueue* queue = (flags & FI_COMPLETION) != 0 ? bindings_.transmit_queue : nullptr;
  const size_t cost = wire::message_cost(operation.length);
  // A small message that can leave now, and is then complete, needs no request.
  const bool direct = peer != nullptr && peer->connection == Connection::open && cost <= peer->credit &&
                      operation.length <= peer->eager_bytes &&
                      (peer->operations == 0 || (peer->sends.empty() && peer->fenced.empty())) &&
                      (flags & flags_that_wait) == 0 && completion_flags(flags, *peer) == 0 &&
                      (queue == nullptr || !queue->backlogged());
  if (!direct ||
      !try_send(*peer,
                wire::Envelope{{wire::Kind::eager, message_flags(flags)}, operation.tag, operation.data},
                operation.buffers, 0, operation.length, {.more = (flags & FI_MORE) != 0})) [[unlikely]] {
    return queue_send(SendOperation(operation));
  }
  count_message(*peer, operation.length, cost);
  if (queue != nullptr) {
    queue->push({operation.context, FI_SEND | (flags & (FI_MSG | FI_TAGGED)), operation.length, nullptr, 0, 0,
                 FI_ADDR_NOTAVAIL});
  }
  if (bindings_.sends != nullptr) bindings_.sends->add(1);
  // A sleeping thread hears of no message to ourselves from the link.
  if (peer->channel->kind == LinkKind::self) [[unlikely]]
    alarm_.ring();
  return 0;
}

[[gnu::always_inline]] inline Receive* Protocol::new_receive(const ReceiveOperation& operation,
                                                             Peer* peer) noexcept {
  if (is_at_receive_limit()) [[unlikely]]
    return nullptr;
  Receive* receive =
      new_request(receives_, RequestKind::receive, RequestState::posted, peer, operation.length);
  if (receive == nullptr) [[unlikely]]
    return nullptr;
  const Selector selector = selector_of(operation, peer);
  receive->context = operation.context;
  receive->flags = operation.flags;
  receive->descriptor = operation.descriptor;
  receive->buffers.assign(operation.buffers);
  receive->tag = selector.tag;
  receive->ignore = selector.ignore;
  return receive;
}

[[gnu::always_inline]] inline void Protocol::expect_from(Peer& peer) noexcept {
  watch(peer);
  // A peer that is watched for its unmatched messages alone is not probed, so no tick may be planned.
  if (peer.receives++ == 0 && peer.held != 0) [[unlikely]] {
    active_since_tick_ = true;
    alarm_.ring();
  }
}

[[gnu::always_inline]] inline void Protocol::post(Matcher& queue, Receive& receive) noexcept {
  Peer* peer = receive.peer;
  queue.post(receive);
  if (peer != nullptr) expect_from(*peer);
}

// False if the receive must be a request instead.
[[gnu::always_inline]] inline bool Protocol::park(Matcher& queue, const ReceiveOperation& operation,
                                                  Peer* peer) noexcept {
  if (!may_park(operation.buffers.size(), operation.length, operation.flags) || is_at_receive_limit()) {
    return false;
  }
  const Selector selector = selector_of(operation, peer);
  ParkedReceive* parked = queue.parked.add(peer, selector.tag, selector.ignore);
  if (parked == nullptr) return false;
  parked->sequence = queue.take_sequence();
  parked->context = operation.context;
  parked->buffer = static_cast<std::byte*>(operation.buffers[0].iov_base);
  parked->descriptor = operation.descriptor;
  parked->born_ns = now_ns_;
  parked->length = static_cast<uint32_t>(operation.length);
  parked->flags = static_cast<uint32_t>(operation.flags & parked_flags);
  receives_.count_absent();
  if (peer != nullptr) expect_from(*peer);
  return true;
}

[[gnu::always_inline]] inline ssize_t Protocol::receive_from(const ReceiveOperation& operation,
                                                             Peer* peer) noexcept {
  Matcher& queue = matcher((operation.flags & FI_TAGGED) != 0);
  // First, so that the request is filled in while a long-waiting message is fetched from memory.
  Arrival* arrival = queue.arrivals.empty() ? nullptr : queue.arrivals.find(selector_of(operation, peer));
  if (arrival == nullptr && !queue.parked.empty()) [[unlikely]] {
    if (park(queue, operation, peer)) return 0;
  }
  Receive* receive = new_receive(operation, peer);
  if (receive == nullptr) [[unlikely]]
    return refuse_receive();
  if (arrival != nullptr) {
    take_waiting(*arrival, *receive);
  } else {
    post(queue, *receive);
  }
  return 0;
}

inline void Protocol::unpost(Matcher& queue, ParkedReceive& parked) noexcept {
  if (parked.peer != nullptr) --parked.peer->receives;
  queue.parked.remove(parked);
  receives_.uncount_absent();
}

[[gnu::always_inline]] inline ssize_t Protocol::start(const ReceiveOperation& operation) noexcept {
  Peer* peer = known_peer(operation.peer);
  const bool usual = (operation.flags & (FI_PEEK | FI_CLAIM | FI_MULTI_RECV)) == 0 &&
                     (peer != nullptr ? !peer->dead : operation.peer == FI_ADDR_UNSPEC);
  if (!usual) [[unlikely]]
    return receive_unusually(ReceiveOperation(operation));
  return receive_from(operation, peer);
}

[[gnu::always_inline]] inline void Protocol::report_success(uint64_t flags,
                                                            const Completion& completion) const noexcept {
  if ((flags & FI_COMPLETION) != 0 && bindings_.receive_queue != nullptr) {
    bindings_.receive_queue->push(completion);
  }
  if (bindings_.receives != nullptr) bindings_.receives->add(1);
}

[[gnu::always_inline]] inline void Protocol::succeed(Receive& receive,
                                                     const Completion& completion) noexcept {
  report_success(receive.flags, completion);
  step_as_usual<RequestKind::receive, RequestState::posted, RequestState::done>(receive);
  receives_.release(receive);
}

// As the methods of Engine, of which Protocol is the only kind.
[[gnu::always_inline]] inline ssize_t post_to(Engine& engine, const SendOperation& operation) noexcept {
  return static_cast<Protocol&>(engine).start(operation);
}
[[gnu::always_inline]] inline ssize_t post_to(Engine& engine, const ReceiveOperation& operation) noexcept {
  return static_cast<Protocol&>(engine).start(operation);
}
inline ssize_t post_to(Engine& engine, const RmaOperation& operation) noexcept {
  return engine.rma(operation);
}
inline ssize_t post_to(Engine& engine, const AtomicOperation& operation) noexcept {
  return engine.atomic(operation);
}

}  // namespace pinion
