#include "engine/posting.h"

namespace pinion {

ssize_t Protocol::post_multi_receive(const ReceiveOperation& operation, Peer* peer) noexcept {
  Receive* receive = new_receive(operation, peer);
  if (receive == nullptr) return refuse_receive();
  Receive& whole = *receive;
  whole.used_bytes = 0;
  whole.live_parts = 1;  // keeps it alive through the loop
  Matcher& queue = matcher((whole.flags & FI_TAGGED) != 0);
  post(queue, whole);
  while (whole.queue.is_linked()) {
    Arrival* arrival = queue.arrivals.find(selector_of(whole));
    if (arrival == nullptr) break;
    Receive* part = carve(whole, head_of(*arrival).length);
    if (part == nullptr) break;
    queue.arrivals.remove(*arrival);
    take(*arrival, *part);
  }
  --whole.live_parts;
  release_if_spent(whole);
  serve_now();
  return 0;
}

// Null means that the buffer is spent. A message that does not fit the rest of it waits for the next
// buffer, and is truncated only if it does not fit an empty one.
Receive* Protocol::carve(Receive& whole, size_t message_bytes) noexcept {
  const size_t room = whole.length - whole.used_bytes;
  Receive* part = nullptr;
  if (message_bytes <= room || whole.used_bytes == 0) {
    part = new_request(receives_, RequestKind::receive, RequestState::posted, nullptr,
                       std::min(message_bytes, room));
  }
  if (part != nullptr) {
    part->context = whole.context;
    part->flags = whole.flags & ~FI_MULTI_RECV;
    part->descriptor = whole.descriptor;
    part->buffers.assign(whole.buffers.start() + whole.used_bytes, part->length);
    part->whole = &whole;
    whole.used_bytes += part->length;
    ++whole.live_parts;
  }
  if (part == nullptr || whole.length - whole.used_bytes < std::max<size_t>(min_multi_receive_, 1)) {
    unpost(whole);
    whole.peer = nullptr;
  }
  return part;
}

// The release is reported even under selective completion, after every message in the buffer.
void Protocol::release_if_spent(Receive& whole) noexcept {
  if (whole.live_parts != 0 || whole.queue.is_linked()) return;
  const Completion completion{whole.context, FI_MULTI_RECV, 0, nullptr, 0, 0, FI_ADDR_NOTAVAIL};
  if (whole.error != 0)
    return fail(whole, completion, {whole.error, "the multi-receive buffer was withdrawn"});
  if (bindings_.receive_queue != nullptr) bindings_.receive_queue->push(completion);
  step(whole, RequestState::done);
  receives_.release(whole);
}

}  // namespace pinion
