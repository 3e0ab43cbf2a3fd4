#include "engine/posting.h"

namespace pinion {

void Protocol::park_queued(Matcher& queue) noexcept {
  queue.offer_queued([&](Receive& receive) {
    if (!may_park(receive.buffers.pieces().size(), receive.length, receive.flags)) return;
    ParkedReceive* parked = queue.parked.add(receive.peer, receive.tag, receive.ignore);
    if (parked == nullptr) return;
    *parked = {receive.peer,
               receive.tag,
               receive.sequence,
               receive.context,
               receive.buffers.start(),
               receive.descriptor,
               receive.born_ns,
               static_cast<uint32_t>(receive.length),
               static_cast<uint32_t>(receive.flags & parked_flags)};
    queue.remove(receive);
    receives_.release(receive);
    receives_.count_absent();
  });
}

// For a message from `sender` that takes more than one step. The receive joins the end of the queue, so the
// caller must claim it at once.
Receive* Protocol::unpark(Matcher& queue, ParkedReceive& parked, Peer& sender) noexcept {
  Receive* receive =
      new_request(receives_, RequestKind::receive, RequestState::posted, parked.peer, parked.length);
  if (receive == nullptr) {
    condemn(sender, FI_ENOMEM, "there is no memory to receive its message");
    return nullptr;
  }
  receive->born_ns = parked.born_ns;
  receive->context = parked.context;
  receive->flags = parked.flags;
  receive->descriptor = parked.descriptor;
  receive->buffers.assign(parked.buffer, parked.length);
  receive->tag = parked.tag;
  receive->ignore = queue.parked.ignore();
  queue.post(*receive);
  queue.parked.remove(parked);
  receives_.uncount_absent();
  return receive;
}

}  // namespace pinion
