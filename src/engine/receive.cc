#include "engine/posting.h"

namespace pinion {
namespace {

constexpr uint8_t flags_to_acknowledge = wire::flag::wants_ack | wire::flag::confirming;

// A message may start only between messages, and only with credit.
bool may_arrive(const Peer& peer, size_t cost) noexcept {
  return peer.assembly.length == 0 && cost <= peer.at_peer();
}

// `receive` is a request, or parked.
template <class Waiting>
Completion withdrawal_of(const Waiting& receive, void* buffer) noexcept {
  const uint64_t flags = FI_RECV | (receive.flags & (FI_MSG | FI_TAGGED | FI_MULTI_RECV));
  const fi_addr_t source = receive.peer != nullptr ? receive.peer->index : FI_ADDR_NOTAVAIL;
  return {receive.context, flags, 0, buffer, 0, receive.tag, source};
}

}  // namespace

ssize_t Protocol::receive(const ReceiveOperation& operation) noexcept { return start(operation); }

[[gnu::noinline]] ssize_t Protocol::receive_unusually(const ReceiveOperation& operation) noexcept {
  if ((operation.flags & (FI_PEEK | FI_CLAIM)) == FI_CLAIM) return receive_claimed(operation);
  int error = 0;
  Peer* peer = operation.peer != FI_ADDR_UNSPEC ? resolve(operation.peer, error) : nullptr;
  if (error != 0) return -error;
  if ((operation.flags & FI_PEEK) != 0) return peek(operation, peer);
  const ssize_t result = (operation.flags & FI_MULTI_RECV) != 0 ? post_multi_receive(operation, peer)
                                                                : receive_from(operation, peer);
  if (peer != nullptr && peer->dead && peer->receives != 0) revive_for_receive(*peer);
  return result;
}

void Protocol::unpost(Matcher& queue, Receive& receive) noexcept {
  if (receive.peer != nullptr) --receive.peer->receives;
  queue.remove(receive);
}

void Protocol::unpost(Receive& receive) noexcept {
  unpost(matcher((receive.flags & FI_TAGGED) != 0), receive);
}

// The receive stays if the peer has restarted, and fails with the connection if not.
void Protocol::revive_for_receive(Peer& peer) noexcept {
  if (peer.connection != Connection::none) return;
  if (const int error = connect(peer); error != 0)
    fail_waiting_requests(peer, {error, "it cannot be reached"});
  serve_now();
}

// The queues are searched ever deeper from their ends, so that a long one does not slow cancels in the other.
bool Protocol::cancel(void* context) noexcept {
  constexpr Failure cancelled{FI_ECANCELED, ""};
  const auto cancel_queued = [&](size_t depth) {
    return std::ranges::any_of(matchers_, [&](Matcher& queue) {
      Receive* receive = queue.find_by_context(context, depth);
      if (receive != nullptr) withdraw(*receive, cancelled);
      return receive != nullptr;
    });
  };
  const auto cancel_parked = [&](Matcher& queue) {
    ParkedReceive* parked = queue.parked.find_to_cancel(context);
    if (parked != nullptr) withdraw(queue, *parked, cancelled);
    return parked != nullptr;
  };
  if (cancel_queued(1) || std::ranges::any_of(matchers_, cancel_parked)) return true;
  for (size_t depth = 1; depth < receives_.live();) {
    depth *= 8;
    if (cancel_queued(depth)) return true;
  }
  return false;
}

// Ends a receive that has not matched.
void Protocol::withdraw(Receive& receive, Failure failure) noexcept {
  unpost(receive);
  if ((receive.flags & FI_MULTI_RECV) != 0 && receive.live_parts != 0) {
    receive.error = failure.error;  // reported after the messages that are still arriving
    receive.peer = nullptr;
    return;
  }
  fail(receive, withdrawal_of(receive, receive.buffers.start()), failure);
}

void Protocol::withdraw(Matcher& queue, ParkedReceive& parked, Failure failure) noexcept {
  report_failure(withdrawal_of(parked, parked.buffer), parked.peer, failure);
  unpost(queue, parked);
}

void Protocol::report_failure(const Completion& completion, const Peer* peer, Failure failure,
                              size_t overflow_bytes) const noexcept {
  report_error(bindings_.receive_queue, completion, peer, failure, overflow_bytes);
  if (bindings_.receives != nullptr) bindings_.receives->add_errors(1);
}

void Protocol::fail(Receive& receive, const Completion& completion, Failure failure,
                    size_t overflow_bytes) noexcept {
  report_failure(completion, receive.peer, failure, overflow_bytes);
  step(receive, RequestState::failed);
  receives_.release(receive);
}

[[gnu::flatten]] void Protocol::on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept {
  auto* peer = static_cast<Peer*>(channel.owner);
  if (peer == nullptr || !peer->can_transmit() || leaving_) [[unlikely]]
    return;
  Bytes payload{packet, bytes};
  wire::Envelope header;  // NOLINT(*-member-init): filled next
  const bool eager = wire::take_header(payload, header) && header.prefix.kind == wire::Kind::eager;
  const bool valid = eager ? take_prefix(*peer, header.prefix) && on_eager(*peer, header, payload)
                           : on_other_packet(*peer, {packet, bytes});
  if (!valid) [[unlikely]]
    condemn(*peer, EPROTO, "it sent a packet that breaks the protocol");
}

[[gnu::noinline]] bool Protocol::on_other_packet(Peer& peer, Bytes packet) noexcept {
  Bytes rest = packet;
  wire::Prefix prefix{};
  return wire::take_header(rest, prefix) && take_prefix(peer, prefix) && dispatch(peer, prefix.kind, packet);
}

bool Protocol::take_prefix(Peer& peer, const wire::Prefix& prefix) noexcept {
  if (prefix.credit != 0) {
    peer.credit += prefix.credit;
    peer.plea = CreditPlea::none;
    if (!peer.sends.empty()) attend(peer);
  }
  return prefix.acks == 0 || take_acks(peer, prefix.acks);
}

// The oldest receive for a message, as a request. If that takes memory and there is none, it condemns the
// peer.
Receive* Protocol::find_receive(Peer& peer, const MessageHead& head) noexcept {
  Matcher& queue = matcher((head.flags & wire::flag::tagged) != 0);
  if (queue.parked.empty()) [[likely]] {
    if (!queue.has_queued()) return nullptr;
    if (Receive* oldest = queue.find_in_order(&peer, head.tag)) [[likely]]
      return oldest;
  }
  return search_receives(queue, peer, head.tag);
}

[[gnu::noinline]] Receive* Protocol::search_receives(Matcher& queue, Peer& peer, uint64_t tag) noexcept {
  if (queue.wants_parking()) park_queued(queue);
  ParkedReceive* parked = queue.find_parked(&peer, tag);
  return parked != nullptr ? unpark(queue, *parked, peer) : queue.find_queued(&peer, tag);
}

// Takes what find_receive found out of its queue or, if it is a multi-receive buffer, a part of it.
Receive* Protocol::claim(Receive* found, Peer& peer, const MessageHead& head) noexcept {
  while (found != nullptr) {
    Receive* receive = found;
    if ((found->flags & FI_MULTI_RECV) != 0) {
      receive = carve(*found, head.length);
    } else {
      unpost(*found);
    }
    if (receive != nullptr) {
      bind(*receive, peer, head);
      return receive;
    }
    release_if_spent(*found);
    found = find_receive(peer, head);
  }
  return nullptr;
}

void Protocol::bind(Receive& receive, Peer& peer, const MessageHead& head) noexcept {
  receive.peer = &peer;
  receive.message = head;
  ++peer.matched_receives;
}

// Bytes beyond the buffer are dropped; finish reports that.
void Protocol::place(Receive& receive, size_t offset, Bytes bytes) noexcept {
  if (offset >= receive.length) return;
  scatter(receive.buffers.pieces(), offset, bytes.data(), std::min(bytes.size(), receive.length - offset));
}

bool Protocol::on_eager(Peer& peer, const wire::Envelope& header, Bytes payload) noexcept {
  const size_t cost = wire::message_cost(payload.size());
  if (!may_arrive(peer, cost) || payload.size() > wire::max_segmented_bytes) [[unlikely]]
    return false;
  stats_->received_messages.add();
  const MessageHead head = head_of(header, payload.size());
  Matcher& queue = matcher((head.flags & wire::flag::tagged) != 0);
  // The first two cases are over in one step, so the receive need remember nothing of the message.
  if (ParkedReceive* parked = queue.find_parked(&peer, head.tag);
      parked != nullptr && head.length <= parked->length) {
    copy_bytes(parked->buffer, payload.data(), payload.size());
    report_success(parked->flags, completion_of(head, parked->context, parked->buffer, peer.index));
    unpost(queue, *parked);
    ledger_.pass(peer, cost);
  } else if (Receive* receive = find_receive(peer, head);
             receive != nullptr && (receive->flags & FI_MULTI_RECV) == 0 &&
             receive->buffers.has_run_of(payload.size())) [[likely]] {
    std::byte* buffer = receive->buffers.start();
    copy_bytes(buffer, payload.data(), payload.size());
    unpost(queue, *receive);
    succeed(*receive, completion_of(head, receive->context, buffer, peer.index));
    ledger_.pass(peer, cost);
  } else {
    deliver(receive, peer, header, payload);
  }
  if ((head.flags & flags_to_acknowledge) != 0) acknowledge(peer, head.flags);
  return true;
}

[[gnu::noinline]] void Protocol::deliver(Receive* found, Peer& peer, const wire::Envelope& header,
                                         Bytes payload) noexcept {
  const MessageHead head = head_of(header, payload.size());
  if (Receive* receive = claim(found, peer, head)) {
    place(*receive, 0, payload);
    finish(*receive, {});
    ledger_.pass(peer, wire::message_cost(head.length));
  } else if (Arrival* arrival = store(peer, head, head.length, Arrival::Form::whole)) {
    copy_bytes(arrival->payload(), payload.data(), head.length);
  }
}

bool Protocol::on_first_segment(Peer& peer, const wire::FirstSegment& header, Bytes payload) noexcept {
  if (header.length > wire::max_segmented_bytes || payload.size() >= header.length) return false;
  const size_t cost = wire::message_cost(header.length);
  if (!may_arrive(peer, cost)) return false;
  stats_->received_messages.add();
  const MessageHead head = head_of(header, header.length);
  Assembly assembly{.receive = claim(find_receive(peer, head), peer, head),
                    .length = static_cast<uint32_t>(header.length),
                    .flags = head.flags};
  if (assembly.receive != nullptr) {
    step(*assembly.receive, RequestState::assembling);
    ledger_.pass(peer, cost);
    watch(peer);
  } else {
    assembly.arrival = store(peer, head, header.length, Arrival::Form::assembling);
  }
  peer.assembly = assembly;
  return on_segment(peer, header.prefix, payload);
}

bool Protocol::on_segment(Peer& peer, const wire::Prefix& /*header*/, Bytes payload) noexcept {
  Assembly& assembly = peer.assembly;
  if (payload.empty() || payload.size() > assembly.length - assembly.received_bytes) return false;
  if (assembly.receive != nullptr) {
    place(*assembly.receive, assembly.received_bytes, payload);
  } else if (assembly.arrival != nullptr) {
    std::memcpy(assembly.arrival->payload() + assembly.received_bytes, payload.data(), payload.size());
  }
  assembly.received_bytes += static_cast<uint32_t>(payload.size());
  if (assembly.received_bytes < assembly.length) return true;

  const Assembly whole = std::exchange(assembly, {});
  if (whole.arrival != nullptr) whole.arrival->form = Arrival::Form::whole;
  if (whole.receive != nullptr) finish(*whole.receive, {});
  acknowledge(peer, whole.flags);
  return true;
}

bool Protocol::on_announce(Peer& peer, const wire::Announce& header) noexcept {
  const wire::Stream& stream = header.stream;
  if (!may_arrive(peer, wire::announce_cost) || !is_valid(stream)) return false;
  stats_->received_messages.add();
  const MessageHead head = head_of(header, stream.length);
  if (Receive* receive = claim(find_receive(peer, head), peer, head)) {
    ledger_.pass(peer, wire::announce_cost);
    receive_stream(*receive, stream);
  } else if (Arrival* arrival = store(peer, head, sizeof(Announcement), Arrival::Form::announced)) {
    new (arrival->payload()) Announcement{stream, peer.connections};
  }
  return true;
}

// Ends a receive that has matched.
void Protocol::finish(Receive& receive, Failure failure) noexcept {
  const MessageHead& head = receive.message;
  const Completion completion =
      completion_of(head, receive.context, receive.buffers.start(), receive.peer->index);
  --receive.peer->matched_receives;
  if (failure.error != 0 || head.length > receive.length || receive.whole != nullptr) [[unlikely]] {
    return finish_unusually(receive, completion, failure);
  }
  succeed(receive, completion);
}

[[gnu::noinline]] void Protocol::finish_unusually(Receive& receive, Completion completion,
                                                  Failure failure) noexcept {
  size_t overflow_bytes = 0;
  if (failure.error != 0) {
    completion.length = 0;
  } else if (completion.length > receive.length) {
    overflow_bytes = completion.length - receive.length;
    completion.length = receive.length;
    failure = {FI_ETRUNC, "its message was longer than the receive buffer"};
  }
  const bool has_entry = failure.error != 0 || (receive.flags & FI_COMPLETION) != 0;
  Receive* whole = receive.whole;
  if (whole != nullptr && --whole->live_parts == 0 && !whole->queue.is_linked() && whole->error == 0 &&
      has_entry) {
    // The last message in a spent multi-receive buffer brings the news of its release.
    completion.flags |= FI_MULTI_RECV;
    step(*whole, RequestState::done);
    receives_.release(*std::exchange(whole, nullptr));
  }

  if (failure.error == 0) {
    succeed(receive, completion);
  } else {
    fail(receive, completion, failure, overflow_bytes);
  }
  if (whole != nullptr) release_if_spent(*whole);
}

}  // namespace pinion
