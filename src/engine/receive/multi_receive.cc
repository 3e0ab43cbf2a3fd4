// The Receiver's handling of FI_MULTI_RECV buffers, from which each message gets a part.
#include "engine/receive/receiver.h"

namespace pinion {

Receiver::Posting Receiver::post_multi_receive(Inbox& inbox, const ReceiveOperation& operation,
                                               Peer* peer) noexcept {
  Receive* whole = make(inbox, operation, peer);
  if (whole == nullptr) return Posting::refused;
  whole->used_bytes = 0;
  whole->live_parts = 1;  // keeps it alive through the loop
  Matcher& queue = matcher_of(*whole);
  enqueue(queue, *whole);
  while (whole->is_queued()) {
    UnexpectedMessage* message = queue.find_message(selector_of(*whole));
    Receive* part = message != nullptr ? carve(*whole, message->head().length) : nullptr;
    if (part == nullptr) break;
    queue.remove(*message);
    holder_of(*message).take(*message, *part);
  }
  --whole->live_parts;
  release_if_spent(*whole);
  return Posting::matched;
}

// Null means that the buffer is spent. A message that does not fit the rest of it waits for the next
// buffer, and is truncated only if it does not fit an empty one.
Receive* Receiver::carve(Receive& whole, size_t message_bytes) noexcept {
  const size_t room = whole.length - whole.used_bytes;
  Receive* part = nullptr;
  if (message_bytes <= room || whole.used_bytes == 0) {
    part = whole.inbox->pool.make(RequestState::posted, nullptr, std::min(message_bytes, room));
  }
  if (part != nullptr) {
    part->inbox = whole.inbox;
    part->context = whole.context;
    part->flags = whole.flags & ~FI_MULTI_RECV;
    part->descriptor = whole.descriptor;
    part->buffers = {whole.buffers.start() + whole.used_bytes, part->length, whole.buffers.view().kind};
    part->whole = &whole;
    trace_state(*part);
    whole.used_bytes += part->length;
    ++whole.live_parts;
  }
  if (part == nullptr ||
      whole.length - whole.used_bytes < std::max<size_t>(whole.inbox->min_multi_receive_bytes, 1)) {
    dequeue(matcher_of(whole), whole);
    whole.peer = nullptr;
  }
  return part;
}

// The release is reported even under selective completion, after every message in the buffer.
void Receiver::release_if_spent(Receive& whole) noexcept {
  if (whole.live_parts != 0 || whole.is_queued()) return;
  const Completion completion{whole.context, FI_MULTI_RECV, 0, nullptr, 0, 0, FI_ADDR_NOTAVAIL};
  if (whole.error != 0)
    return complete(whole, whole.inbox->owner, completion,
                    {whole.error, "the multi-receive buffer was withdrawn"});
  whole.inbox->owner.completions.notify(completion);
  step(whole, RequestState::done);
  whole.inbox->pool.release(whole);
}

}  // namespace pinion
