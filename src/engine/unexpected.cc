#include "engine/posting.h"

namespace pinion {
namespace {

const Announcement& announcement_of(Arrival& arrival) noexcept {
  return *std::launder(reinterpret_cast<const Announcement*>(arrival.payload()));
}

size_t cost_of(const Arrival& arrival) noexcept {
  return arrival.form == Arrival::Form::announced ? wire::announce_cost
                                                  : wire::message_cost(arrival.stored_bytes);
}

// Whether the sender still has the bytes.
bool source_lives(Arrival& arrival) noexcept {
  return announcement_of(arrival).connection == arrival.peer->connections && arrival.peer->can_transmit();
}

}  // namespace

MessageHead head_of(Arrival& arrival) noexcept {
  const bool announced = arrival.form == Arrival::Form::announced;
  return {arrival.tag, arrival.data,
          announced ? announcement_of(arrival).stream.length : arrival.stored_bytes, arrival.flags};
}

Arrival* Protocol::store(Peer& peer, const MessageHead& head, size_t stored_bytes,
                         Arrival::Form form) noexcept {
  // It was condemned just now, and its message must not wait beside the receive that it could not have.
  if (!peer.can_transmit()) return nullptr;
  void* memory = heap_.allocate(sizeof(Arrival) + stored_bytes);
  if (memory == nullptr) {
    condemn(peer, FI_ENOMEM, "there is no memory for its unexpected message");
    return nullptr;
  }
  auto* arrival = new (memory) Arrival{.peer = &peer,
                                       .tag = head.tag,
                                       .data = head.data,
                                       .stored_bytes = static_cast<uint32_t>(stored_bytes),
                                       .flags = head.flags,
                                       .form = form};
  matcher((head.flags & wire::flag::tagged) != 0).arrivals.add(*arrival);
  const size_t cost = cost_of(*arrival);
  CreditLedger::hold(peer, cost);
  peer.peak_held = std::max(peer.peak_held, peer.held);
  stats_->unexpected_messages.add();
  stats_->unexpected_bytes.add(cost);
  stats_->unexpected_peak_bytes.raise_to(stats_->unexpected_bytes.get());
  watch(peer);
  return arrival;
}

[[gnu::flatten]] void Protocol::take_waiting(Arrival& arrival, Receive& receive) noexcept {
  matcher((arrival.flags & wire::flag::tagged) != 0).arrivals.remove(arrival);
  if (arrival.form == Arrival::Form::whole && receive.buffers.has_run_of(arrival.stored_bytes)) [[likely]] {
    // It is over in one step, so the receive need remember nothing of the message.
    std::byte* buffer = receive.buffers.start();
    copy_bytes(buffer, arrival.payload(), arrival.stored_bytes);
    succeed(receive, completion_of(head_of(arrival), receive.context, buffer, arrival.peer->index));
    release(arrival);
  } else {
    take(arrival, receive);
  }
  serve_now();
}

// The arrival has left the matcher. A message whose sender has gone fails its receive rather than vanish,
// since the next message would otherwise take its place.
[[gnu::noinline]] void Protocol::take(Arrival& arrival, Receive& receive) noexcept {
  constexpr Failure sender_gone{FI_ECONNRESET, "its connection ended before the message had arrived"};
  Peer& peer = *arrival.peer;
  bind(receive, peer, head_of(arrival));
  switch (arrival.form) {
    case Arrival::Form::whole:
      place(receive, 0, {arrival.payload(), arrival.stored_bytes});
      finish(receive, {});
      break;
    case Arrival::Form::assembling:
      place(receive, 0, {arrival.payload(), peer.assembly.received_bytes});
      peer.assembly.receive = &receive;
      step(receive, RequestState::assembling);
      break;
    case Arrival::Form::announced:
      if (source_lives(arrival)) {
        receive_stream(receive, announcement_of(arrival).stream);
        break;
      }
      [[fallthrough]];
    case Arrival::Form::cut_off:
      finish(receive, sender_gone);
      break;
  }
  release(arrival);
}

void Protocol::discard(Arrival& arrival) noexcept {
  if (arrival.form == Arrival::Form::announced && source_lives(arrival)) {
    send_status(*arrival.peer, wire::Kind::done, announcement_of(arrival).stream.source,
                wire::Outcome::success);
  }
  release(arrival);
}

void Protocol::release(Arrival& arrival) noexcept {
  Peer& peer = *arrival.peer;
  const size_t cost = cost_of(arrival);
  if (arrival.form == Arrival::Form::assembling) peer.assembly.arrival = nullptr;
  arrival.~Arrival();
  heap_.release(&arrival);
  stats_->unexpected_messages.sub();
  stats_->unexpected_bytes.sub(cost);
  ledger_.release(peer, cost);
}

ssize_t Protocol::peek(const ReceiveOperation& operation, const Peer* peer) noexcept {
  const bool tagged = (operation.flags & FI_TAGGED) != 0;
  const Selector selector = selector_of(operation, peer);
  Matcher& queue = matcher(tagged);
  Arrival* arrival = queue.arrivals.find(selector);
  if (arrival == nullptr) {
    // A loop of peeks always finds an entry to read, so its reads of the queue may never poll.
    progress();
    arrival = queue.arrivals.find(selector);
  }
  if (arrival == nullptr) {
    const Completion miss{
        operation.context, FI_RECV | (tagged ? FI_TAGGED : FI_MSG), 0, nullptr, 0, operation.tag,
        FI_ADDR_NOTAVAIL};
    report_error(bindings_.receive_queue, miss, nullptr, {FI_ENOMSG, ""});
    return 0;
  }
  if ((operation.flags & (FI_CLAIM | FI_DISCARD)) == FI_CLAIM) {
    try {
      if (!claims_.try_emplace(operation.context, arrival).second) return -FI_EINVAL;
    } catch (const std::bad_alloc&) {
      return -FI_ENOMEM;
    }
  }
  report_peek(operation, *arrival);
  if ((operation.flags & (FI_CLAIM | FI_DISCARD)) != 0) queue.arrivals.remove(*arrival);
  if ((operation.flags & FI_DISCARD) != 0) discard(*arrival);
  serve_now();
  return 0;
}

ssize_t Protocol::receive_claimed(const ReceiveOperation& operation) noexcept {
  const auto claim = claims_.find(operation.context);
  if (claim == claims_.end()) return -FI_EINVAL;
  Arrival& arrival = *claim->second;
  if ((operation.flags & FI_DISCARD) != 0) {
    report_peek(operation, arrival);
    discard(arrival);
  } else {
    Receive* receive = new_receive(operation, nullptr);
    if (receive == nullptr) return refuse_receive();
    take(arrival, *receive);
  }
  claims_.erase(claim);
  serve_now();
  return 0;
}

void Protocol::report_peek(const ReceiveOperation& operation, Arrival& arrival) const noexcept {
  if (bindings_.receive_queue == nullptr) return;
  bindings_.receive_queue->push(
      completion_of(head_of(arrival), operation.context, nullptr, arrival.peer->index));
}

}  // namespace pinion
