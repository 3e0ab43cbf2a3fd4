#include "engine/receive/receiver.h"

#include <rdma/fi_errno.h>

namespace pinion {

// Gives the message the receive that the matcher found or, if that is a multi-receive buffer, a part of it.
Receive* Receiver::match(Receive* found, Peer& peer, const MessageHead& head) noexcept {
  Matcher& queue = matcher_for(peer, head.flags);
  for (; found != nullptr; found = queue.find_receive(&peer, head.tag)) {
    Receive* receive = found;
    if ((found->flags & FI_MULTI_RECV) != 0) {
      receive = carve(*found, head.length);
    } else {
      dequeue(queue, *found);
    }
    if (receive != nullptr) {
      bind(*receive, peer, head);
      return receive;
    }
    release_if_spent(*found);
  }
  return nullptr;
}

void Receiver::bind(Receive& receive, Peer& peer, const MessageHead& head) noexcept {
  receive.peer = &peer;
  receive.message = head;
  ++peer.receiver.edit().matched;
}

// Bytes beyond the buffer are dropped; finish reports that.
void Receiver::place(Receive& receive, size_t offset, wire::Bytes bytes) noexcept {
  if (offset >= receive.length) return;
  if (!try_copy_out(receive.buffers.view(), offset,
                    bytes.first(std::min(bytes.size(), receive.length - offset))))
    receive.error = device_copy_failed.error;
}

void Receiver::deliver(Receive* found, Peer& peer, const wire::Envelope& header,
                       wire::Bytes payload) noexcept {
  const MessageHead head = head_of(header, payload.size());
  if (Receive* receive = found != nullptr ? match(found, peer, head) : nullptr) {
    place(*receive, 0, payload);
    finish(*receive, {});
    flow_.pass(peer, wire::message_cost(head.length));
  } else if (UnexpectedMessage* message = store(peer, head, head.length, Form::whole)) {
    copy_bytes(message->payload(), payload.data(), head.length);
  }
}

bool Receiver::on_first_segment(Peer& peer, const wire::FirstSegment& header, wire::Bytes payload) noexcept {
  if (header.length > wire::max_segmented_bytes || payload.size() >= header.length) return false;
  const size_t cost = wire::message_cost(header.length);
  if (!may_arrive(peer, cost)) return false;
  member_of(peer).stats->received_messages.add();
  const MessageHead head = head_of(header, header.length);
  ReceiverState::Assembly assembly{
      .receive = match(matcher_for(peer, head.flags).find_receive(&peer, head.tag), peer, head),
      .length = static_cast<uint32_t>(header.length),
      .flags = head.flags};
  if (assembly.receive != nullptr) {
    await_bytes(*assembly.receive, RequestState::assembling);
    flow_.pass(peer, cost);
    scheduler_.watch(peer);
  } else {
    assembly.message = store(peer, head, header.length, Form::assembling);
  }
  peer.receiver.edit().assembly = assembly;
  return on_segment(peer, header.prefix, payload);
}

bool Receiver::on_segment(Peer& peer, const wire::Prefix& /*header*/, wire::Bytes payload) noexcept {
  ReceiverState::Assembly& assembly = peer.receiver.edit().assembly;
  if (payload.empty() || payload.size() > assembly.length - assembly.received_bytes) return false;
  if (assembly.receive != nullptr) {
    place(*assembly.receive, assembly.received_bytes, payload);
  } else if (assembly.message != nullptr) {
    std::ranges::copy(payload, assembly.message->payload() + assembly.received_bytes);
  }
  assembly.received_bytes += static_cast<uint32_t>(payload.size());
  if (assembly.received_bytes < assembly.length) return true;

  const ReceiverState::Assembly whole = std::exchange(assembly, {});
  if (whole.message != nullptr) whole.message->form = Form::whole;
  if (whole.receive != nullptr) finish(*whole.receive, {});
  flow_.acknowledge(peer, whole.flags);
  return true;
}

bool Receiver::on_announce(Peer& peer, const wire::Announce& header) noexcept {
  using Announcement = UnexpectedMessage::Announcement;
  const wire::Stream& stream = header.stream;
  if (!may_arrive(peer, wire::announce_cost) || !is_valid(stream)) return false;
  member_of(peer).stats->received_messages.add();
  const MessageHead head = head_of(header, stream.length);
  if ((head.flags & wire::flag::fence) != 0) begin_match_fence(peer, stream.source);
  if (Receive* receive = match(matcher_for(peer, head.flags).find_receive(&peer, head.tag), peer, head)) {
    flow_.pass(peer, wire::announce_cost);
    receive_stream(*receive, stream);
  } else if (UnexpectedMessage* message = store(peer, head, sizeof(Announcement), Form::announced)) {
    new (message->payload()) Announcement{stream, peer.outbox->connection};
  }
  return true;
}

void Receiver::await_bytes(Receive& receive, RequestState state) noexcept {
  step(receive, state);
  receive.inbox->arriving.push_back(receive);
}

void Receiver::receive_stream(Receive& receive, const wire::Stream& stream) noexcept {
  Sink* sink =
      sinks_.make(*receive.peer, *this, receive.buffers, std::min<size_t>(receive.length, stream.length));
  if (sink == nullptr) {
    outbox_.send_status(*receive.peer, wire::Kind::done, stream.source, wire::Outcome::failed);
    return finish(receive, no_memory_for_transfer);
  }
  sink->owner = &receive;
  receive.sink = sink->id;
  await_bytes(receive, RequestState::transferring);
  sinks_.pull(*sink, stream, false);
}

void Receiver::on_transfer_end(const Transfer& sink, Failure failure) noexcept {
  finish(static_cast<Receive&>(*sink.owner), failure);
}

bool Receiver::cancel(Inbox& inbox, void* context) noexcept {
  return std::ranges::any_of(inbox.matchers, [&](Matcher& queue) {
    Receive* receive = queue.find_by_context(context);
    if (receive != nullptr) withdraw(*receive, cancelled);
    return receive != nullptr;
  });
}

bool Receiver::cancel_matched(Inbox& inbox, const void* context) noexcept {
  Receive* receive = inbox.arriving.find_key(
      0, reinterpret_cast<uintptr_t>(context),
      [](const Receive& other) { return reinterpret_cast<uintptr_t>(other.context); });
  if (receive != nullptr && receive->error == 0) receive->error = FI_ECANCELED;
  return receive != nullptr;
}

void Receiver::cancel_all(Inbox& inbox, Failure failure) noexcept {
  for (Matcher& queue : inbox.matchers) {
    while (Receive* receive = queue.oldest_receive()) withdraw(*receive, failure);
  }
}

void Receiver::fail_matched(const Member& member, Failure failure) noexcept {
  member.inbox->pool.for_each([&](Receive& receive) {
    if (receive.state != RequestState::posted && &member_of(*receive.peer) == &member)
      finish(receive, failure);
  });
}

void Receiver::fail_started(Peer& peer, Failure failure) noexcept {
  ReceiverState& state = peer.receiver.edit();
  state.before_fence = 0;
  const ReceiverState::Assembly assembly = std::exchange(state.assembly, {});
  if (assembly.message != nullptr) assembly.message->form = Form::cut_off;
  if (assembly.receive != nullptr) finish(*assembly.receive, failure);
}

void Receiver::fail_waiting(Peer& peer, Failure failure) noexcept {
  // Programs leave receives posted for a peer that is done, and cancel them later.
  const Member& member = member_of(peer);
  const Peer* named = has_shared_inbox(member) ? peer.identity->source : &peer;
  if (named->receiver->posted == 0 || peer.connection->left_in_order) return;
  member.inbox->pool.for_each([&](Receive& receive) {
    if (receive.peer == named && receive.state == RequestState::posted && receive.is_queued())
      withdraw(receive, failure);
  });
}

// Ends a receive that has not matched.
void Receiver::withdraw(Receive& receive, Failure failure) noexcept {
  dequeue(matcher_of(receive), receive);
  if ((receive.flags & FI_MULTI_RECV) != 0 && receive.live_parts != 0) {
    receive.error = failure.error;  // reported after the messages that are still arriving
    receive.peer = nullptr;
    return;
  }
  const uint64_t flags = FI_RECV | (receive.flags & (FI_MSG | FI_TAGGED | FI_MULTI_RECV));
  const fi_addr_t source = receive.peer != nullptr ? receive.peer->identity->index : FI_ADDR_NOTAVAIL;
  complete(receive, receive.inbox->owner,
           {receive.context, flags, 0, receive.buffers.start(), 0, receive.tag, source}, failure);
}

// Ends a receive that has matched.
void Receiver::finish(Receive& receive, Failure failure) noexcept {
  Completion completion =
      completion_of(receive.message, receive.context, receive.buffers.start(), *receive.peer);
  const Member& member = member_of(*receive.peer);
  --receive.peer->receiver.edit().matched;
  if (receive.state != RequestState::posted) receive.inbox->arriving.remove(receive);
  size_t overflow_bytes = 0;
  if (receive.error == device_copy_failed.error) failure = device_copy_failed;
  if (failure.error != 0) {
    if (receive.error == FI_ECANCELED) failure.error = FI_ECANCELED;
    completion.length = 0;
  } else if (completion.length > receive.length) {
    overflow_bytes = completion.length - receive.length;
    completion.length = receive.length;
    failure = {FI_ETRUNC, "its message was longer than the receive buffer"};
  }
  const bool has_entry = failure.error != 0 || member.completions.reports_receive(receive.flags);
  Receive* whole = receive.whole;
  if (whole != nullptr && --whole->live_parts == 0 && !whole->is_queued() && whole->error == 0 && has_entry) {
    // The last message in a spent multi-receive buffer brings the news of its release.
    completion.flags |= FI_MULTI_RECV;
    step(*whole, RequestState::done);
    receive.inbox->pool.release(*std::exchange(whole, nullptr));
  }
  complete(receive, member, completion, failure, overflow_bytes);
  if (whole != nullptr) release_if_spent(*whole);
}

void Receiver::complete(Receive& receive, const Member& member, const Completion& completion, Failure failure,
                        size_t overflow_bytes) noexcept {
  if (failure.error == 0) {
    member.completions.received(receive.flags, completion, *receive.peer);
  } else {
    member.completions.receive_failed(completion, receive.peer, failure, overflow_bytes);
  }
  step_to_end(receive, failure);
  receive.inbox->pool.release(receive);
}

}  // namespace pinion
