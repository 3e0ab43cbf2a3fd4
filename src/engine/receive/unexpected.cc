// The Receiver's handling of messages that come before their receives: storing, taking, peeking and
// discarding.
#include <rdma/fi_errno.h>

#include "engine/receive/receiver.h"

namespace pinion {
namespace {

size_t cost_of(const UnexpectedMessage& message) noexcept {
  return message.form == UnexpectedMessage::Form::announced ? wire::announce_cost
                                                            : wire::message_cost(message.stored_bytes);
}

// Whether the sender of an announced message still has the bytes.
bool source_lives(UnexpectedMessage& message) noexcept {
  return message.announcement().connection == message.peer->outbox->connection &&
         message.peer->outbox->writable;
}

}  // namespace

UnexpectedMessage* Receiver::store(Peer& peer, const MessageHead& head, size_t stored_bytes,
                                   Form form) noexcept {
  void* memory = heap_.allocate(sizeof(UnexpectedMessage) + stored_bytes);
  if (memory == nullptr) {
    outbox_.fail(peer, {FI_ENOMEM, "there is no memory for its unexpected message"});
    return nullptr;
  }
  auto* message = new (memory) UnexpectedMessage{
      {},         &peer, head.tag, head.data, static_cast<uint32_t>(stored_bytes), peer.receiver->fences,
      head.flags, form};
  matcher_for(peer, head.flags).add(*message);
  ++peer.receiver.edit().unexpected;
  flow_.hold(peer, cost_of(*message));
  scheduler_.watch(peer);
  return message;
}

[[gnu::flatten]] void Receiver::take_waiting(UnexpectedMessage& message, Receive& receive) noexcept {
  matcher_for(*message.peer, message.flags).remove(message);
  if (message.form != Form::whole || message.stored_bytes > receive.length ||
      !receive.buffers.is_one_host_piece()) [[unlikely]]
    return take(message, receive);
  deliver_whole(receive, *message.peer, message.head(), message.payload());
  release(message);
}

// The message has left the matcher. One whose sender has gone fails its receive rather than vanish, since the
// next message would otherwise take its place.
[[gnu::noinline]] void Receiver::take(UnexpectedMessage& message, Receive& receive) noexcept {
  Peer& peer = *message.peer;
  bind(receive, peer, message.head());
  if (message.form == Form::whole) {
    place(receive, 0, {message.payload(), message.stored_bytes});
    finish(receive, {});
  } else if (message.form == Form::assembling) {
    place(receive, 0, {message.payload(), peer.receiver->assembly.received_bytes});
    peer.receiver.edit().assembly.receive = &receive;
    await_bytes(receive, RequestState::assembling);
  } else if (message.form == Form::announced && source_lives(message)) {
    receive_stream(receive, message.announcement().stream);
  } else {
    finish(receive, {FI_ECONNRESET, "its connection ended before the message had arrived"});
  }
  release(message);
}

void Receiver::discard(UnexpectedMessage& message) noexcept {
  if (message.form == Form::announced && source_lives(message)) {
    outbox_.send_status(*message.peer, wire::Kind::done, message.announcement().stream.source,
                        wire::Outcome::success);
  }
  release(message);
}

void Receiver::release(UnexpectedMessage& message) noexcept {
  Peer& peer = *message.peer;
  ReceiverState& state = peer.receiver.edit();
  const size_t cost = cost_of(message);
  if (message.form == Form::assembling) state.assembly.message = nullptr;
  --state.unexpected;
  if (state.before_fence != 0 && message.fence != state.fences && --state.before_fence == 0) [[unlikely]]
    outbox_.send_control(peer, wire::Amount{{wire::Kind::matched}, state.fence_source});
  message.~UnexpectedMessage();
  heap_.release(&message);
  flow_.release(peer, cost);
}

// The sender has cancelled a message. One that has matched or been claimed goes on.
bool Receiver::on_recall(Peer& peer, const wire::Amount& header) noexcept {
  Matcher& queue = matcher_for(peer, header.prefix.flags);
  if (UnexpectedMessage* message = queue.find_announced(peer, header.value)) {
    queue.remove(*message);
    outbox_.send_status(peer, wire::Kind::done, header.value, wire::Outcome::cancelled);
    release(*message);
  }
  return true;
}

// Their senders are not told, since the connection is ending.
void Receiver::drop_messages(const Member& member) noexcept {
  const auto drop = [&](UnexpectedMessage& message) {
    message.peer->receiver.edit().before_fence = 0;
    release(message);
  };
  const auto is_its = [&](const UnexpectedMessage& message) { return &member_of(*message.peer) == &member; };
  for (Matcher& queue : member.inbox->matchers) queue.remove_messages(is_its, drop);
  std::erase_if(member.inbox->claims,
                [&](const auto& claim) { return is_its(*claim.second) && (drop(*claim.second), true); });
}

// The sender wants to hear when all of its messages that wait now have been taken.
void Receiver::begin_match_fence(Peer& peer, uint64_t source) noexcept {
  ReceiverState& state = peer.receiver.edit();
  ++state.fences;
  state.fence_source = source;
  state.before_fence = state.unexpected;
  if (state.before_fence == 0) outbox_.send_control(peer, wire::Amount{{wire::Kind::matched}, source});
}

ssize_t Receiver::peek(Inbox& inbox, const ReceiveOperation& operation, const Peer* peer) noexcept {
  UnexpectedMessage* message = find_message(inbox, operation, peer);
  if (message == nullptr) {
    const uint64_t flags = FI_RECV | (operation.flags & (FI_MSG | FI_TAGGED));
    inbox.owner.completions.notify({operation.context, flags, 0, nullptr, 0, operation.tag, FI_ADDR_NOTAVAIL},
                                   {FI_ENOMSG, ""});
    return 0;
  }
  if ((operation.flags & (FI_CLAIM | FI_DISCARD)) == FI_CLAIM) {
    try {
      if (!inbox.claims.try_emplace(operation.context, message).second) return -FI_EINVAL;
    } catch (const std::bad_alloc&) {
      return -FI_ENOMEM;
    }
  }
  member_of(*message->peer)
      .completions.notify(completion_of(message->head(), operation.context, nullptr, *message->peer),
                          *message->peer);
  if ((operation.flags & (FI_CLAIM | FI_DISCARD)) != 0)
    matcher_for(*message->peer, message->flags).remove(*message);
  if ((operation.flags & FI_DISCARD) != 0) holder_of(*message).discard(*message);
  return 0;
}

ssize_t Receiver::receive_claimed(Inbox& inbox, const ReceiveOperation& operation) noexcept {
  const auto claim = inbox.claims.find(operation.context);
  if (claim == inbox.claims.end()) return -FI_EINVAL;
  UnexpectedMessage& message = *claim->second;
  if ((operation.flags & FI_DISCARD) != 0) {
    member_of(*message.peer)
        .completions.notify(completion_of(message.head(), operation.context, nullptr, *message.peer),
                            *message.peer);
    holder_of(message).discard(message);
  } else {
    Receive* receive = make(inbox, operation, nullptr);
    if (receive == nullptr) return refusal(inbox);
    holder_of(message).take(message, *receive);
  }
  inbox.claims.erase(claim);
  return 0;
}

}  // namespace pinion
