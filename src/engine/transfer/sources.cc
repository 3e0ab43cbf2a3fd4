#include "engine/transfer/sources.h"

#include <algorithm>

#include "engine/request/device_transfer.h"
#include "memory/gpu/device_paths.h"

namespace pinion {
namespace {

// Keeps one long copy from holding up the caller's poll and the other peers.
constexpr size_t packets_per_turn = 64;

bool is_unused(const Source::Chunk& chunk) noexcept { return chunk.exposure.length == 0; }

}  // namespace

Source* Sources::open_stream(Transmit& owner, TransferClient& client, bool with_key,
                             wire::Stream& stream) noexcept {
  Source* source = make(*owner.peer, client, owner.buffers, owner.length);
  if (source == nullptr) return nullptr;
  source->owner = &owner;
  stream = {source->id, owner.length};
  if (with_key && owner.length != 0) expose_next(*source, source->chunks[0], true, stream.first);
  return source;
}

void Sources::answer(Source& source, uint64_t sink, bool copy) noexcept {
  trace_state(source);
  source.remote_id = sink;
  if (copy) return start_copying(source);
  step(source, RequestState::offering);
  offer_chunks(source);
}

bool Sources::expose_next(Source& source, Source::Chunk& chunk, bool speculative,
                          wire::Exposed& window) noexcept {
  const iovec run = source.buffers.run_at(source.cursor, source.end - source.cursor);
  Channel& channel = *source.peer->outbox->channel;
  const Pin* pin = pin_of(regions_, source.owner);
  if (source.device && (pin = pin_device(regions_, source, run)) == nullptr) return false;
  Exposure exposure;
  if (!channel.expose(run.iov_base, run.iov_len, speculative, pin, exposure)) return false;
  chunk = {source.cursor, exposure};
  window = {reinterpret_cast<uintptr_t>(run.iov_base), exposure.key, exposure.length, exposure.rail_keys};
  source.cursor += exposure.length;
  return true;
}

// Lets a sink on a GPU of this node copy all the bytes itself. The exposure tells it afterwards that they
// were still the message's.
bool Sources::share(Source& source) noexcept {
  Channel& channel = *source.peer->outbox->channel;
  if (!source.device || !source.sink_on_gpu || !channel.limits.shares_gpus || source.cursor != 0)
    return false;
  const iovec run = source.buffers.run_at(0, source.end);
  auto buffer = run.iov_len == source.end ? regions_.device_paths()->share(source.buffers.view().kind, run)
                                          : std::nullopt;
  Exposure& exposure = source.chunks[0].exposure;
  if (!buffer || !channel.expose(run.iov_base, run.iov_len, false, nullptr, exposure)) return false;
  const wire::Exposed window{reinterpret_cast<uintptr_t>(run.iov_base), exposure.key, run.iov_len};
  outbox_.send_control(*source.peer, wire::Offer{{wire::Kind::share}, source.remote_id, source.id, 0, window},
                       Buffers(&*buffer, sizeof *buffer).view(), sizeof *buffer);
  source.cursor = source.end;
  return true;
}

// When pinning fails, it waits only for its own chunks, which the sink is already reading; with none out,
// it copies. So nobody holds pins while waiting for another's.
void Sources::offer_chunks(Source& source) noexcept {
  if (share(source)) return step(source, RequestState::awaiting_done);
  for (Source::Chunk& chunk : source.chunks) {
    if (!is_unused(chunk) || source.cursor >= source.end) continue;
    wire::Offer offer{{wire::Kind::offer}, source.remote_id, source.id, source.cursor};
    if (!expose_next(source, chunk, false, offer.window)) break;
    outbox_.send_control(*source.peer, offer);
  }
  if (source.cursor >= source.end) {
    step(source, RequestState::awaiting_done);
  } else if (std::ranges::all_of(source.chunks, is_unused)) {
    start_copying(source);
  }
}

void Sources::start_copying(Source& source) noexcept {
  if (source.state == RequestState::copying) return;
  step(source, RequestState::copying);
  source.peer->copying.edit().push_back(source);
  scheduler_.schedule(*source.peer);
}

// Sends up to so many bytes of device memory. False if the GPU or the channel is not ready.
bool Sources::send_staged(Transfer& source, const wire::Data& header, size_t max_bytes) noexcept {
  const wire::Bytes staged = source.device->copies.fetch(source.cursor, source.end);
  if (staged.empty()) {
    scheduler_.schedule(*source.peer);  // no descriptor would wake a sleeper
    return false;
  }
  const wire::Bytes payload = staged.first(std::min(staged.size(), max_bytes));
  const auto fill = [payload](std::byte* packet) { std::memcpy(packet, payload.data(), payload.size()); };
  if (!Outbox::try_fill(*source.peer, header, payload.size(), {}, fill)) return false;
  source.cursor += payload.size();
  if (source.cursor == source.end) source.device->copies.finish();
  return true;
}

bool Sources::copy(Transfer& source) noexcept {
  Peer& peer = *source.peer;
  // An offer in the backlog must not be overtaken by the bytes that follow it.
  if (!peer.outbox->backlog.empty()) return false;
  const size_t room = peer.outbox->channel->limits.packet_bytes - wire::header_room;
  for (size_t packets = 0; source.cursor < source.end; ++packets) {
    if (packets == packets_per_turn) {
      scheduler_.schedule(peer);
      return false;
    }
    const size_t bytes = std::min(room, source.end - source.cursor);
    const wire::Data header{{wire::Kind::data}, source.remote_id, source.id, source.cursor};
    if (source.device) {
      if (send_staged(source, header, bytes)) continue;
      if (!source.device->copies.has_failed()) return false;
      abort(static_cast<Source&>(source), wire::Outcome::failed, device_copy_failed);
      return true;
    }
    bool faulted = false;
    if (!(may_fault(source.region)
              ? Outbox::try_send_guarded(peer, header, source.buffers.view(), bytes, faulted)
              : Outbox::try_send(peer, header, source.buffers.view(), source.cursor, bytes))) {
      return false;
    }
    if (faulted) {
      deny(static_cast<Source&>(source));
      return true;
    }
    source.cursor += bytes;
  }
  source.queue.unlink();
  step(source, RequestState::awaiting_done);
  return true;
}

bool Sources::serve(Peer& peer) noexcept {
  TransferQueue& copying = peer.copying.edit();
  while (!copying.empty()) {
    if (!copy(copying.front())) return false;
  }
  return true;
}

bool Sources::on_pull(Peer& peer, const wire::Pull& header) noexcept {
  Source* source = pool_.find_for(peer, header.source);
  if (source == nullptr) return true;
  if (source->error != 0) {
    outbox_.send_status(peer, wire::Kind::abort, header.sink, wire::Outcome::cancelled);
    return true;
  }
  if (header.begin >= header.end || header.end > source->end || header.begin > source->cursor) return false;
  source->remote_id = header.sink;
  source->end = header.end;
  source->sink_on_gpu = (header.prefix.flags & wire::flag::on_gpu) != 0;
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

bool Sources::on_release(Peer& peer, const wire::Release& header) noexcept {
  Source* source = pool_.find_for(peer, header.source);
  if (source == nullptr) return true;
  for (Source::Chunk& chunk : source->chunks) {
    if (is_unused(chunk) || chunk.offset != header.offset) continue;
    peer.outbox->channel->withdraw(std::exchange(chunk.exposure, {}));
    if (source->state == RequestState::offering && source->error == 0) offer_chunks(*source);
    return true;
  }
  return source->error != 0;
}

bool Sources::on_done(Peer& peer, const wire::Status& header) noexcept {
  Source* source = pool_.find_for(peer, header.request);
  if (source == nullptr) return true;
  // A sink cannot have all the bytes while some are still to be sent.
  const bool unsent = source->state == RequestState::copying || source->state == RequestState::offering;
  if (unsent && header.outcome == wire::Outcome::success) return false;
  finish(*source, failure_of(header.outcome));
  return true;
}

void Sources::region_closing(const Region& region) noexcept {
  pool_.for_each([&](Source& source) {
    if (source.region == &region) deny(source);
  });
}

void Sources::abort(Source& source, wire::Outcome outcome, Failure failure) noexcept {
  outbox_.send_status(*source.peer, wire::Kind::abort, source.remote_id, outcome);
  finish(source, failure);
}

void Sources::deny(Source& source) noexcept {
  abort(source, wire::Outcome::denied, failure_of(wire::Outcome::denied));
}

bool Sources::abandon(PoolId id) noexcept {
  Source& source = *pool_.find(id);
  if (std::exchange(source.error, ECANCELED) == 0 && source.remote_id != 0)
    outbox_.send_status(*source.peer, wire::Kind::abort, source.remote_id, wire::Outcome::cancelled);
  source.queue.unlink();
  if (source.device) source.device->copies.finish();
  if (source.peer->outbox->channel->limits.direct_rma) return std::ranges::all_of(source.chunks, is_unused);
  withdraw_chunks(source);
  source.chunks = {};
  return true;
}

void Sources::withdraw_chunks(Source& source) noexcept {
  for (const Source::Chunk& chunk : source.chunks) {
    if (!is_unused(chunk)) source.peer->outbox->channel->withdraw(chunk.exposure);
  }
  if (source.device && source.sink_on_gpu) DeviceCopies::await_borrowers();
}

void Sources::finish(Source& source, Failure failure) noexcept {
  withdraw_chunks(source);
  if (source.device && failure.error == 0 && source.device->pin)
    gpu_stats().direct_bytes.add_shared(source.end -
                                        std::min(source.end, source.device->copies.fetched_bytes()));
  source.device.reset();
  step_to_end(source, failure);
  source.client->on_transfer_end(source, failure);
  pool_.release(source);
}

}  // namespace pinion
