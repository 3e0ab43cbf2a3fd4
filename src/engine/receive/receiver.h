// Receives messages: posted receives, messages that come before theirs, peeking and multi-receive buffers.
#pragma once

#include <array>
#include <unordered_map>

#include "engine/completion/completions.h"
#include "engine/flow/flow_control.h"
#include "engine/receive/matcher.h"
#include "engine/transfer/sinks.h"

namespace pinion {

class Receiver final : public RequestHolder, private TransferClient {
 public:
  enum class Posting : uint8_t { waits, matched, refused };

  Receiver(ReceivePool& pool, SlabHeap& heap, EndpointStats& stats, Scheduler& scheduler, Outbox& outbox,
           FlowControl& flow, const Completions& completions, Sinks& sinks) noexcept;

  // In each call, `peer` is the source that the operation names, or null.
  // A plain receive. It is inlined into each of the provider's calls.
  [[nodiscard]] inline Posting post(const ReceiveOperation& operation, Peer* peer) noexcept;
  [[nodiscard]] Posting post_multi_receive(const ReceiveOperation& operation, Peer* peer) noexcept;
  // The negative FI_E code for a refusal.
  [[nodiscard]] ssize_t refusal() const noexcept { return is_at_limit() ? -EAGAIN : -ENOMEM; }
  void set_min_multi_receive(size_t bytes) noexcept { min_multi_receive_ = bytes; }

  [[nodiscard]] bool has_message(const ReceiveOperation& operation, const Peer* peer) noexcept {
    return find_message(operation, peer) != nullptr;
  }
  // FI_PEEK, and FI_CLAIM without it. Both return 0 or a negative FI_E code.
  [[nodiscard]] ssize_t peek(const ReceiveOperation& operation, const Peer* peer) noexcept;
  [[nodiscard]] ssize_t receive_claimed(const ReceiveOperation& operation) noexcept;

  // Both are for receives that have not matched. The first returns whether there was one.
  bool cancel(void* context) noexcept;
  void cancel_all(Failure failure) noexcept;
  // One that has matched goes on, but if it fails it is reported as cancelled.
  bool cancel_matched(const void* context) noexcept;

  // Packets.
  inline bool on_eager(Peer& peer, const wire::Envelope& header, wire::Bytes payload) noexcept;
  bool on_first_segment(Peer& peer, const wire::FirstSegment& header, wire::Bytes payload) noexcept;
  bool on_segment(Peer& peer, const wire::Prefix& header, wire::Bytes payload) noexcept;
  bool on_announce(Peer& peer, const wire::Announce& header) noexcept;
  bool on_recall(Peer& peer, const wire::Amount& header) noexcept;

  void trim() noexcept;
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
  // A branch, so that work on the matcher need not wait for a packet's flags to load.
  Matcher& matcher(bool tagged) noexcept {
    return __builtin_expect_with_probability(tagged, true, 0.999) != 0 ? matchers_[1] : matchers_[0];
  }
  Matcher& matcher_of(const Receive& receive) noexcept { return matcher((receive.flags & FI_TAGGED) != 0); }
  Matcher& matcher_for(uint8_t wire_flags) noexcept {
    return matcher((wire_flags & wire::flag::tagged) != 0);
  }
  [[nodiscard]] bool is_at_limit() const noexcept { return pool_.live() >= max_posted_receives; }

  inline Receive* make(const ReceiveOperation& operation, Peer* peer) noexcept;
  inline UnexpectedMessage* find_message(const ReceiveOperation& operation, const Peer* peer) noexcept;
  inline void enqueue(Matcher& queue, Receive& receive) noexcept;
  static inline void dequeue(Matcher& queue, Receive& receive) noexcept;
  inline void deliver_whole(Receive& receive, const Peer& peer, const MessageHead& head,
                            const std::byte* bytes) noexcept;

  // receiver.cc: messages that find a receive, and the ends of receives.
  Receive* match(Receive* found, Peer& peer, const MessageHead& head) noexcept;
  void deliver(Receive* found, Peer& peer, const wire::Envelope& header, wire::Bytes payload) noexcept;
  static void bind(Receive& receive, Peer& peer, const MessageHead& head) noexcept;
  static void place(Receive& receive, size_t offset, wire::Bytes bytes) noexcept;
  void await_bytes(Receive& receive, RequestState state) noexcept;
  void receive_stream(Receive& receive, const wire::Stream& stream) noexcept;
  void on_transfer_end(const Transfer& sink, Failure failure) noexcept override;
  void withdraw(Receive& receive, Failure failure) noexcept;
  void finish(Receive& receive, Failure failure) noexcept;
  void complete(Receive& receive, const Completion& completion, Failure failure,
                size_t overflow_bytes = 0) noexcept;

  // unexpected.cc: messages that came first.
  UnexpectedMessage* store(Peer& peer, const MessageHead& head, size_t stored_bytes, Form form) noexcept;
  void take_waiting(UnexpectedMessage& message, Receive& receive) noexcept;
  void take(UnexpectedMessage& message, Receive& receive) noexcept;
  void discard(UnexpectedMessage& message) noexcept;
  void release(UnexpectedMessage& message) noexcept;
  void begin_match_fence(Peer& peer, uint64_t source) noexcept;

  // multi_receive.cc
  Receive* carve(Receive& whole, size_t message_bytes) noexcept;
  void release_if_spent(Receive& whole) noexcept;

  ReceivePool& pool_;
  const Completions& completions_;
  FlowControl& flow_;
  EndpointStats& stats_;
  SlabHeap& heap_;
  Scheduler& scheduler_;
  Outbox& outbox_;
  Sinks& sinks_;
  size_t min_multi_receive_ = 64;
  std::array<Matcher, 2> matchers_;                       // untagged and tagged
  IndexedQueue<Receive, 1> arriving_;                     // receives that have matched and lack bytes
  std::unordered_map<void*, UnexpectedMessage*> claims_;  // by the context of their peek
};

[[gnu::always_inline]] inline Receive* Receiver::make(const ReceiveOperation& operation,
                                                      Peer* peer) noexcept {
  Receive* receive = is_at_limit() ? nullptr : pool_.make(RequestState::posted, peer, operation.length);
  if (receive == nullptr) [[unlikely]]
    return nullptr;
  const bool tagged = (operation.flags & FI_TAGGED) != 0;
  receive->context = operation.context;
  receive->flags = operation.flags;
  receive->descriptor = operation.descriptor;
  receive->buffers.assign(operation.buffers);
  receive->tag = tagged ? operation.tag : 0;
  receive->ignore = tagged ? operation.ignore : 0;
  trace_state(*receive);
  return receive;
}

[[gnu::always_inline]] inline UnexpectedMessage* Receiver::find_message(const ReceiveOperation& operation,
                                                                        const Peer* peer) noexcept {
  const bool tagged = (operation.flags & FI_TAGGED) != 0;
  return matcher(tagged).find_message({peer, tagged ? operation.tag : 0, tagged ? operation.ignore : 0});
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

[[gnu::always_inline]] inline Receiver::Posting Receiver::post(const ReceiveOperation& operation,
                                                               Peer* peer) noexcept {
  // First, so that the request is filled in while a long-waiting message is fetched from memory.
  UnexpectedMessage* message = find_message(operation, peer);
  Receive* receive = make(operation, peer);
  if (receive == nullptr) [[unlikely]]
    return Posting::refused;
  if (message != nullptr) {
    take_waiting(*message, *receive);
    return Posting::matched;
  }
  enqueue(matcher((operation.flags & FI_TAGGED) != 0), *receive);
  return Posting::waits;
}

// The message is all here and fits, so the receive need remember nothing of it.
[[gnu::always_inline]] inline void Receiver::deliver_whole(Receive& receive, const Peer& peer,
                                                           const MessageHead& head,
                                                           const std::byte* bytes) noexcept {
  copy_out(receive.buffers.view(), 0, {bytes, head.length});
  completions_.received(receive.flags, completion_of(head, receive.context, receive.buffers.start(), peer),
                        peer);
  step_as_usual<RequestKind::receive, RequestState::posted, RequestState::done>(receive);
  pool_.release(receive);
}

inline bool Receiver::on_eager(Peer& peer, const wire::Envelope& header, wire::Bytes payload) noexcept {
  const size_t cost = wire::message_cost(payload.size());
  if (!may_arrive(peer, cost) || payload.size() > wire::max_segmented_bytes) [[unlikely]]
    return false;
  stats_.received_messages.add();
  const MessageHead head = head_of(header, payload.size());
  Matcher& queue = matcher_for(head.flags);
  Receive* receive = queue.find_receive(&peer, head.tag);
  if (receive != nullptr && (receive->flags & FI_MULTI_RECV) == 0 && head.length <= receive->length)
      [[likely]] {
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
