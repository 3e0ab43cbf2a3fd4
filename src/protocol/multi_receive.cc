#include "protocol/protocol.h"

namespace pinion {

void Protocol::post_multi_receive(Receive& whole) noexcept {
  whole.used_bytes = 0;
  whole.live_parts = 1;  // keeps it alive through the loop
  Peer* named = whole.peer;
  Matcher& queue = matcher((whole.flags & FI_TAGGED) != 0);
  post(whole);
  while (whole.queue.is_linked()) {
    Arrival* arrival = queue.find_arrival(selector_of(whole));
    if (arrival == nullptr) break;
    Receive* part = carve(whole, head_of(*arrival).length);
    if (part == nullptr) break;
    queue.remove(*arrival);
    take(*arrival, *part);
  }
  --whole.live_parts;
  release_if_spent(whole);
  if (named != nullptr && named->dead) revive_for_receive(*named);
  serve_now();
}

// Continues a match that found a multi-receive buffer.
Receive* Protocol::match_part(Receive* receive, Peer& peer, const MessageHead& head) noexcept {
  while (receive != nullptr && (receive->flags & FI_MULTI_RECV) != 0) {
    if (Receive* part = carve(*receive, head.length)) {
      bind(*part, peer, head);
      return part;
    }
    release_if_spent(*receive);
    receive = matcher((head.flags & wire::flag::tagged) != 0).find_receive(&peer, head.tag);
  }
  if (receive != nullptr) {
    unpost(*receive);
    bind(*receive, peer, head);
  }
  return receive;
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
  if (whole.error != 0) {
    report_error(bindings_.receive_queue, completion, nullptr,
                 {whole.error, "the multi-receive buffer was withdrawn"});
    if (bindings_.receives != nullptr) bindings_.receives->add_errors(1);
  } else if (bindings_.receive_queue != nullptr) {
    bindings_.receive_queue->push(completion);
  }
  step(whole, whole.error != 0 ? RequestState::failed : RequestState::done);
  receives_.release(whole);
}

}  // namespace pinion
