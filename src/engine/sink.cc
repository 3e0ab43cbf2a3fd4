#include <algorithm>

#include "engine/protocol.h"

namespace pinion {
namespace {

bool is_free(const Sink::Lane& lane) noexcept { return lane.window.length == 0; }

// The lane with the earliest bytes that no read has started on.
Sink::Lane* next_to_read(Sink& sink) noexcept {
  Sink::Lane* next = nullptr;
  for (Sink::Lane& lane : sink.lane) {
    if (lane.started_bytes < lane.window.length && (next == nullptr || lane.offset < next->offset))
      next = &lane;
  }
  return next;
}

void abandon_unread(Sink& sink) noexcept {
  for (Sink::Lane& lane : sink.lane) lane.window.length = lane.started_bytes;
}

void accept(Sink& sink, Sink::Lane& lane, wire::Window window) noexcept {
  window.length = std::min(window.length, sink.end - sink.cursor);
  lane = {sink.cursor, window};
  sink.cursor += window.length;
}

}  // namespace

const Pin* Protocol::pin_of(uint64_t descriptor) const noexcept {
  const Region* region = descriptor != 0 ? regions_.find(descriptor) : nullptr;
  return region != nullptr && region->pin ? &region->pin : nullptr;
}

const Pin* Protocol::pin_for(const Transfer& transfer) const noexcept {
  return transfer.owner != nullptr ? pin_of(transfer.owner->descriptor) : nullptr;
}

Sink* Protocol::new_sink(Peer& peer, const Buffers& buffers, size_t length) noexcept {
  Sink* sink = new_request(sinks_, RequestKind::sink, RequestState::reading, &peer, length);
  if (sink == nullptr) return nullptr;
  sink->buffers = buffers;
  sink->end = length;
  watch(peer);
  return sink;
}

void Protocol::receive_stream(Receive& receive, const wire::Stream& stream) noexcept {
  Sink* sink = new_sink(*receive.peer, receive.buffers, std::min<size_t>(receive.length, stream.length));
  if (sink == nullptr) {
    send_status(*receive.peer, wire::Kind::done, stream.source, wire::Outcome::failed);
    return finish(receive, {FI_ENOMEM, "there is no memory for the transfer"});
  }
  sink->owner = &receive;
  receive.transfer = sink->id;
  step(receive, RequestState::transferring);
  pull_stream(*sink, stream, false);
}

void Protocol::pull_stream(Sink& sink, const wire::Stream& stream, bool copy) noexcept {
  sink.remote_id = stream.source;
  if (copy && sink.end != 0) {
    ask_for_copy(sink, 0);
  } else {
    accept(sink, sink.lane[0], stream.first);
    if (sink.cursor < sink.end) {
      send_control(*sink.peer,
                   wire::Pull{{wire::Kind::pull}, sink.remote_id, sink.id, sink.cursor, sink.end});
    }
  }
  advance(sink);
}

// False if the link wants to be asked again.
bool Protocol::start_reads(Sink& sink) noexcept {
  Peer& peer = *sink.peer;
  while (Sink::Lane* lane = next_to_read(sink)) {
    const size_t offset = lane->offset + lane->started_bytes;
    const iovec run = sink.buffers.run_at(offset, lane->window.length - lane->started_bytes);
    const ssize_t taken = peer.channel->read(
        run.iov_base, run.iov_len, {lane->window.address + lane->started_bytes, lane->window.key},
        pin_for(sink), token_of(sink, static_cast<unsigned>(lane - sink.lane.data())));
    if (taken == -FI_EAGAIN) return false;
    if (taken <= 0) {
      // Our own reads will free their pins; with none in flight there is nothing to wait for.
      if (std::ranges::none_of(sink.lane, &Sink::Lane::in_flight)) ask_for_copy(sink, offset);
      return true;
    }
    lane->started_bytes += static_cast<size_t>(taken);
    ++lane->in_flight;
    peer.traffic->zero_copy_bytes.add(static_cast<size_t>(taken));
  }
  return true;
}

// From here on, only data at the cursor counts: the rest was sent before the source heard of this.
void Protocol::ask_for_copy(Sink& sink, size_t offset) noexcept {
  abandon_unread(sink);
  sink.cursor = offset;
  step(sink, RequestState::copying);
  send_control(*sink.peer,
               wire::Pull{{wire::Kind::pull, wire::flag::copy}, sink.remote_id, sink.id, offset, sink.end});
}

// Does whatever the sink can do next, which may be to finish.
void Protocol::advance(Sink& sink) noexcept {
  Peer& peer = *sink.peer;
  if (!peer.can_transmit()) return;  // the end of the connection fails it
  if (sink.error != 0) abandon_unread(sink);
  if (!sink.queue.is_linked() && !start_reads(sink)) {
    peer.stalled_sinks.push_back(sink);
    attend(peer);
  }
  const auto is_read = [](const Sink::Lane& lane) {
    return lane.in_flight == 0 && lane.started_bytes == lane.window.length;
  };
  if ((sink.cursor == sink.end || sink.error != 0) && std::ranges::all_of(sink.lane, is_read)) {
    if (sink.error == 0) return finish(sink, {});
    if (sink.error == FI_EACCES) return finish(sink, failure_of(wire::Outcome::denied));
    return finish(sink, {sink.error, "its memory could not be read into the buffer"});
  }
  for (Sink::Lane& lane : sink.lane) {
    if (is_free(lane) || !is_read(lane)) continue;
    send_control(peer, wire::Release{{wire::Kind::release}, sink.remote_id, lane.offset});
    lane = {};
  }
}

void Protocol::on_transfer(Channel& /*channel*/, uint64_t token, int error) noexcept {
  if (leaving_) return;
  if (Operation* operation = find_operation(token))
    return direct_transfer_ended(static_cast<Rma&>(*operation), error);
  Sink* sink = token_kind(token) == RequestKind::sink ? sinks_.find(token_id(token)) : nullptr;
  if (sink == nullptr) return;
  --sink->lane[token_lane(token)].in_flight;
  if (sink->error == 0 && error != 0) {
    // The link cannot tell a closed region from a closed endpoint; we know which was being read.
    const bool of_region = sink->owner != nullptr && sink->owner->kind == RequestKind::read;
    sink->error = error == FI_EACCES && !of_region ? FI_ECONNRESET : error;
  }
  advance(*sink);
}

bool Protocol::on_offer(Peer& peer, const wire::Offer& header) noexcept {
  Sink* sink = find_request(sinks_, peer, header.sink);
  if (sink == nullptr || sink->state == RequestState::copying) return true;
  sink->remote_id = header.source;
  if (sink->error != 0) return true;
  auto* lane = std::ranges::find_if(sink->lane, is_free);
  if (lane == sink->lane.end() || header.offset != sink->cursor || header.window.length == 0 ||
      header.window.length > sink->end - sink->cursor) {
    return false;
  }
  accept(*sink, *lane, header.window);
  advance(*sink);
  return true;
}

bool Protocol::on_data(Peer& peer, const wire::Data& header, Bytes payload) noexcept {
  Sink* sink = find_request(sinks_, peer, header.sink);
  if (sink == nullptr || sink->error != 0) return true;
  if (header.offset != sink->cursor) return sink->state == RequestState::copying;
  if (payload.size() > sink->end - sink->cursor) return false;
  sink->remote_id = header.source;
  scatter(sink->buffers.pieces(), sink->cursor, payload.data(), payload.size());
  sink->cursor += payload.size();
  peer.traffic->copied_bytes.add(payload.size());
  advance(*sink);
  return true;
}

bool Protocol::on_abort(Peer& peer, const wire::Status& header) noexcept {
  if (header.outcome == wire::Outcome::success) return false;
  if (Sink* sink = find_request(sinks_, peer, header.request)) {
    sink->error = failure_of(header.outcome).error;
    sink->remote_id = 0;
    advance(*sink);
  }
  return true;
}

void Protocol::finish(Sink& sink, Failure failure) noexcept {
  Peer& peer = *sink.peer;
  Posted* owner = sink.owner;
  wire::Outcome outcome = wire::Outcome::success;
  if (failure.error != 0)
    outcome = failure.error == FI_EACCES ? wire::Outcome::denied : wire::Outcome::failed;
  if (sink.remote_id != 0) send_status(peer, wire::Kind::done, sink.remote_id, outcome);
  if (owner == nullptr) {
    --peer.served;
    const wire::Window written{reinterpret_cast<uintptr_t>(sink.buffers.start()), 0, sink.length};
    if (failure.error == 0) report_write(peer, sink.region, sink.wire_flags, written, sink.data);
  }
  step(sink, failure.error != 0 ? RequestState::failed : RequestState::done);
  sinks_.release(sink);
  if (owner == nullptr) return;
  if (owner->kind == RequestKind::receive) return finish(static_cast<Receive&>(*owner), failure);
  take_answer(peer);
  finish(static_cast<Operation&>(*owner), failure);
}

}  // namespace pinion
