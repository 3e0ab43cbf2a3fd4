#include <algorithm>

#include "engine/protocol.h"

namespace pinion {
namespace {

// Keeps one long copy from holding up the caller's poll and the other peers.
constexpr size_t packets_per_turn = 64;

bool is_free(const Source::Lane& lane) noexcept { return lane.exposure.length == 0; }

}  // namespace

Source* Protocol::new_source(Peer& peer, const Buffers& buffers, size_t length) noexcept {
  Source* source = new_request(sources_, RequestKind::source, RequestState::announced, &peer, length);
  if (source == nullptr) return nullptr;
  source->buffers = buffers;
  source->end = length;
  return source;
}

// Null means that the owner has failed.
Source* Protocol::open_stream(Operation& owner, bool with_key, wire::Stream& stream) noexcept {
  Source* source = new_source(*owner.peer, owner.buffers, owner.length);
  if (source == nullptr) {
    finish(owner, {FI_ENOMEM, "there is no memory for the transfer"});
    return nullptr;
  }
  source->owner = &owner;
  owner.transfer = source->id;
  stream = {source->id, owner.length};
  if (with_key && owner.length != 0) expose_next(*source, source->lane[0], true, stream.first);
  return source;
}

bool Protocol::expose_next(Source& source, Source::Lane& lane, bool speculative,
                           wire::Window& window) noexcept {
  const iovec run = source.buffers.run_at(source.cursor, source.end - source.cursor);
  Exposure exposure;
  if (!source.peer->channel->expose(run.iov_base, run.iov_len, speculative, pin_for(source), exposure))
    return false;
  lane = {source.cursor, exposure};
  window = {reinterpret_cast<uintptr_t>(run.iov_base), exposure.key, exposure.length};
  source.cursor += exposure.length;
  return true;
}

// When pinning fails, it waits only for its own chunks, which the sink is already reading; with none out,
// it copies. So nobody holds pins while waiting for another's.
void Protocol::offer_chunks(Source& source) noexcept {
  for (Source::Lane& lane : source.lane) {
    if (!is_free(lane) || source.cursor >= source.end) continue;
    wire::Offer offer{{wire::Kind::offer}, source.remote_id, source.id, source.cursor};
    if (!expose_next(source, lane, false, offer.window)) break;
    send_control(*source.peer, offer);
  }
  if (source.cursor >= source.end) {
    step(source, RequestState::awaiting_done);
  } else if (std::ranges::all_of(source.lane, is_free)) {
    start_copying(source);
  }
}

void Protocol::start_copying(Source& source) noexcept {
  if (source.state == RequestState::copying) return;
  step(source, RequestState::copying);
  source.peer->copying.push_back(source);
  attend(*source.peer);
}

bool Protocol::copy_chunks(Source& source) noexcept {
  Peer& peer = *source.peer;
  // An offer in the backlog must not be overtaken by the bytes that follow it.
  if (!peer.backlog.empty()) return false;
  const size_t room = peer.channel->limits.packet_bytes - wire::header_room;
  for (size_t packets = 0; source.cursor < source.end; ++packets) {
    if (packets == packets_per_turn) {
      attend(peer);
      return false;
    }
    const size_t bytes = std::min(room, source.end - source.cursor);
    const wire::Data header{{wire::Kind::data}, source.remote_id, source.id, source.cursor};
    if (!try_send(peer, header, source.buffers.pieces(), source.cursor, bytes)) return false;
    source.cursor += bytes;
  }
  source.queue.unlink();
  step(source, RequestState::awaiting_done);
  return true;
}

bool Protocol::pump_transfers(Peer& peer) noexcept {
  while (!peer.stalled_sinks.empty()) {
    auto& sink = static_cast<Sink&>(peer.stalled_sinks.front());
    if (!start_reads(sink)) break;
    sink.queue.unlink();
    advance(sink);
  }
  while (!peer.copying.empty() && copy_chunks(static_cast<Source&>(peer.copying.front()))) {
  }
  return peer.stalled_sinks.empty() && peer.copying.empty();
}

bool Protocol::on_pull(Peer& peer, const wire::Pull& header) noexcept {
  Source* source = find_request(sources_, peer, header.source);
  if (source == nullptr) return true;
  if (header.begin >= header.end || header.end > source->end || header.begin > source->cursor) return false;
  source->remote_id = header.sink;
  source->end = header.end;
  if ((header.prefix.flags & wire::flag::copy) != 0) {
    source->cursor = header.begin;
    start_copying(*source);
    return true;
  }
  if (source->state != RequestState::announced || header.begin != source->cursor) return false;
  step(*source, RequestState::offering);
  offer_chunks(*source);
  return true;
}

bool Protocol::on_release(Peer& peer, const wire::Release& header) noexcept {
  Source* source = find_request(sources_, peer, header.source);
  if (source == nullptr) return true;
  for (Source::Lane& lane : source->lane) {
    if (is_free(lane) || lane.offset != header.offset) continue;
    peer.channel->withdraw(std::exchange(lane.exposure, {}));
    if (source->state == RequestState::offering) offer_chunks(*source);
    return true;
  }
  return false;
}

bool Protocol::on_done(Peer& peer, const wire::Status& header) noexcept {
  if (Source* source = find_request(sources_, peer, header.request)) {
    // A sink cannot have all the bytes while some are still to be sent.
    const bool unsent = source->state == RequestState::copying || source->state == RequestState::offering;
    if (unsent && header.outcome == wire::Outcome::success) return false;
    finish(*source, failure_of(header.outcome));
  }
  return true;
}

void Protocol::finish(Source& source, Failure failure) noexcept {
  Peer& peer = *source.peer;
  auto* owner = static_cast<Operation*>(source.owner);
  step(source, failure.error != 0 ? RequestState::failed : RequestState::done);
  drop(source);
  if (owner == nullptr) {
    --peer.served;
    if (failure.error == 0) count_remote_read();
    return;
  }
  if (owner->kind == RequestKind::write) take_answer(peer);
  finish(*owner, failure);
}

void Protocol::drop(Source& source) noexcept {
  for (const Source::Lane& lane : source.lane) {
    if (!is_free(lane)) source.peer->channel->withdraw(lane.exposure);
  }
  sources_.release(source);
}

}  // namespace pinion
