// Receives messages: posted receives, messages that come before theirs, peeking and multi-receive buffers.
#pragma once

#include "engine/flow/flow_control.h"
#include "engine/receive/inbox.h"
#include "engine/transfer/sinks.h"

namespace pinion {

class Receiver final : public RequestHolder, private TransferClient {
 public:
  enum class Posting : uint8_t { waits, matched, refused };

  Receiver(SlabHeap& heap, Scheduler& scheduler, Outbox& outbox, FlowControl& flow, Sinks& sinks) noexcept
      : flow_(flow), heap_(heap), scheduler_(scheduler), outbox_(outbox), sinks_(sinks) {}

  // In each call, `peer` is the source that the operation names, or null.
  // A plain receive. It is inlined into each of the provider's calls.
  [[nodiscard]] inline Posting post(Inbox& inbox, const ReceiveOperation& operation, Peer* peer) noexcept;
  [[nodiscard]] Posting post_multi_receive(Inbox& inbox, const ReceiveOperation& operation,
                                           Peer* peer) noexcept;
  // The negative FI_E code for a refusal.
  [[nodiscard]] static ssize_t refusal(const Inbox& inbox) noexcept {
    return is_at_limit(inbox) ? -EAGAIN : -ENOMEM;
  }

  [[nodiscard]] static bool has_message(Inbox& inbox, const ReceiveOperation& operation,
                                        const Peer* peer) noexcept {
    return find_message(inbox, operation, peer) != nullptr;
  }
  // FI_PEEK, and FI_CLAIM without it. Both return 0 or a negative FI_E code.
  [[nodiscard]] static ssize_t peek(Inbox& inbox, const ReceiveOperation& operation,
                                    const Peer* peer) noexcept;
  [[nodiscard]] static ssize_t receive_claimed(Inbox& inbox, const ReceiveOperation& operation) noexcept;

  // Both are for receives that have not matched. The first returns whether there was one.
  static bool cancel(Inbox& inbox, void* context) noexcept;
  static void cancel_all(Inbox& inbox, Failure failure) noexcept;
  // For an endpoint that is closing: the first while its channels exist, and the second, which ends the
  // receives that it has taken from a shared inbox, once they place no more bytes.
  void drop_messages(const Member& member) noexcept;
  static void fail_matched(const Member& member, Failure failure) noexcept;
  // One that has matched goes on, but if it fails it is reported as cancelled.
  static bool cancel_matched(Inbox& inbox, const void* context) noexcept;

  // Packets.
  inline bool on_eager(Peer& peer, const wire::Envelope& header, wire::Bytes payload) noexcept;
  bool on_first_segment(Peer& peer, const wire::FirstSegment& header, wire::Bytes payload) noexcept;
  bool on_segment(Peer& peer, const wire::Prefix& header, wire::Bytes payload) noexcept;
  bool on_announce(Peer& peer, const wire::Announce& header) noexcept;
  bool on_recall(Peer& peer, const wire::Amount& header) noexcept;

  void fail_started(Peer& peer, Failure failure) noexcept override;
  void fail_waiting(Peer& peer, Failure failure) noexcept override;

 private:
  using Form = UnexpectedMessage::Form;

  // `header` is any packet that starts a message.
  template <class Header>
  static MessageHead head_of(const Header& header, size_t length) noexcept {
    const uint8_t flags = header.prefix.flags;
    return {(flags & wire::flag::tagged) != 0 ? header.tag : 0,
            (flags & wire::flag::has_data) != 0 ? header.data : 0, length, flags};
  }
  static Completion completion_of(const MessageHead& head, void* context, void* buffer,
                                  const Peer& peer) noexcept {
    const uint64_t flags = FI_RECV | ((head.flags & wire::flag::tagged) != 0 ? FI_TAGGED : FI_MSG) |
                           ((head.flags & wire::flag::has_data) != 0 ? FI_REMOTE_CQ_DATA : 0);
    return {context, flags, head.length, buffer, head.data, head.tag, peer.identity->source->identity->index};
  }
  // A message may start only between messages, and only with credit.
  static bool may_arrive(const Peer& peer, size_t cost) noexcept {
    return peer.receiver->assembly.length == 0 && cost <= peer.flow->account.at_peer();
  }
  static Matcher& matcher_of(const Receive& receive) noexcept {
    return receive.inbox->matcher((receive.flags & FI_TAGGED) != 0);
  }
  static Matcher& matcher_for(const Peer& peer, uint8_t wire_flags) noexcept {
    return member_of(peer).inbox->matcher((wire_flags & wire::flag::tagged) != 0);
  }
  // In a shared inbox, a message may have come through another engine.
  static Receiver& holder_of(const UnexpectedMessage& message) noexcept {
    return *member_of(*message.peer).receiver;
  }
  static bool is_at_limit(const Inbox& inbox) noexcept { return inbox.pool.live() >= max_posted_receives; }

  static inline Receive* make(Inbox& inbox, const ReceiveOperation& operation, Peer* peer) noexcept;
  static inline UnexpectedMessage* find_message(Inbox& inbox, const ReceiveOperation& operation,
                                                const Peer* peer) noexcept;
  inline void enqueue(Matcher& queue, Receive& receive) noexcept;
  static inline void dequeue(Matcher& queue, Receive& receive) noexcept;
  static inline void deliver_whole(Receive& receive, const Peer& peer, const MessageHead& head,
                                   const std::byte* bytes) noexcept;

  // receiver.cc: messages that find a receive, and the ends of receives.
  static Receive* match(Receive* found, Peer& peer, const MessageHead& head) noexcept;
  void deliver(Receive* found, Peer& peer, const wire::Envelope& header, wire::Bytes payload) noexcept;
  static void bind(Receive& receive, Peer& peer, const MessageHead& head) noexcept;
  static void place(Receive& receive, size_t offset, wire::Bytes bytes) noexcept;
  static void await_bytes(Receive& receive, RequestState state) noexcept;
  void receive_stream(Receive& receive, const wire::Stream& stream) noexcept;
  void on_transfer_end(const Transfer& sink, Failure failure) noexcept override;
  static void withdraw(Receive& receive, Failure failure) noexcept;
  static void finish(Receive& receive, Failure failure) noexcept;
  static void complete(Receive& receive, const Member& member, const Completion& completion, Failure failure,
                       size_t overflow_bytes = 0) noexcept;

  // unexpected.cc: messages that came first.
  UnexpectedMessage* store(Peer& peer, const MessageHead& head, size_t stored_bytes, Form form) noexcept;
  void take_waiting(UnexpectedMessage& message, Receive& receive) noexcept;
  void take(UnexpectedMessage& message, Receive& receive) noexcept;
  void discard(UnexpectedMessage& message) noexcept;
  void release(UnexpectedMessage& message) noexcept;
  void begin_match_fence(Peer& peer, uint64_t source) noexcept;

  // multi_receive.cc
  static Receive* carve(Receive& whole, size_t message_bytes) noexcept;
  static void release_if_spent(Receive& whole) noexcept;

  FlowControl& flow_;
  SlabHeap& heap_;
  Scheduler& scheduler_;
  Outbox& outbox_;
  Sinks& sinks_;
};

[[gnu::always_inline]] inline Receive* Receiver::make(Inbox& inbox, const ReceiveOperation& operation,
                                                      Peer* peer) noexcept {
  Receive* receive =
      is_at_limit(inbox) ? nullptr : inbox.pool.make(RequestState::posted, peer, operation.length);
  if (receive == nullptr) [[unlikely]]
    return nullptr;
  const bool tagged = (operation.flags & FI_TAGGED) != 0;
  receive->inbox = &inbox;
  receive->context = operation.context;
  receive->flags = operation.flags;
  receive->descriptor = operation.descriptor;
  receive->buffers.assign(operation.buffers);
  receive->tag = tagged ? operation.tag : 0;
  receive->ignore = tagged ? operation.ignore : 0;
  trace_state(*receive);
  return receive;
}

[[gnu::always_inline]] inline UnexpectedMessage* Receiver::find_message(Inbox& inbox,
                                                                        const ReceiveOperation& operation,
                                                                        const Peer* peer) noexcept {
  const bool tagged = (operation.flags & FI_TAGGED) != 0;
  return inbox.matcher(tagged).find_message(
      {peer, tagged ? operation.tag : 0, tagged ? operation.ignore : 0});
}

[[gnu::always_inline]] inline void Receiver::enqueue(Matcher& queue, Receive& receive) noexcept {
  Peer* peer = receive.peer;
  queue.add(receive);
  if (peer == nullptr) return;
  scheduler_.watch(*peer);
  // A peer that is watched for its unexpected messages alone is not probed, so no tick may be planned.
  if (peer->receiver.edit().posted++ == 0 && peer->receiver->unexpected != 0) [[unlikely]]
    scheduler_.wake();
}

inline void Receiver::dequeue(Matcher& queue, Receive& receive) noexcept {
  if (receive.peer != nullptr) --receive.peer->receiver.edit().posted;
  queue.remove(receive);
}

[[gnu::always_inline]] inline Receiver::Posting Receiver::post(Inbox& inbox,
                                                               const ReceiveOperation& operation,
                                                               Peer* peer) noexcept {
  // First, so that the request is filled in while a long-waiting message is fetched from memory.
  UnexpectedMessage* message = find_message(inbox, operation, peer);
  Receive* receive = make(inbox, operation, peer);
  if (receive == nullptr) [[unlikely]]
    return Posting::refused;
  if (message != nullptr) {
    holder_of(*message).take_waiting(*message, *receive);
    return Posting::matched;
  }
  enqueue(inbox.matcher((operation.flags & FI_TAGGED) != 0), *receive);
  return Posting::waits;
}

// The message is all here and fits one piece of host memory, so the receive need remember nothing of it.
[[gnu::always_inline]] inline void Receiver::deliver_whole(Receive& receive, const Peer& peer,
                                                           const MessageHead& head,
                                                           const std::byte* bytes) noexcept {
  std::byte* into = receive.buffers.start();
  copy_bytes(into, bytes, head.length);
  member_of(peer).completions.received(receive.flags, completion_of(head, receive.context, into, peer), peer);
  step_as_usual<RequestKind::receive, RequestState::posted, RequestState::done>(receive);
  receive.inbox->pool.release(receive);
}

inline bool Receiver::on_eager(Peer& peer, const wire::Envelope& header, wire::Bytes payload) noexcept {
  const size_t cost = wire::message_cost(payload.size());
  if (!may_arrive(peer, cost) || payload.size() > wire::max_segmented_bytes) [[unlikely]]
    return false;
  member_of(peer).stats->received_messages.add();
  const MessageHead head = head_of(header, payload.size());
  Matcher& queue = matcher_for(peer, head.flags);
  Receive* receive = queue.find_receive(&peer, head.tag);
  if (receive != nullptr && (receive->flags & FI_MULTI_RECV) == 0 && head.length <= receive->length &&
      receive->buffers.is_one_host_piece()) [[likely]] {
    dequeue(queue, *receive);
    deliver_whole(*receive, peer, head, payload.data());
    flow_.pass(peer, cost);
  } else {
    deliver(receive, peer, header, payload);
  }
  flow_.acknowledge(peer, head.flags);
  return true;
}

}  // namespace pinion
