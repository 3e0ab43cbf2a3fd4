#include "engine/transfer/sinks.h"

#include <rdma/fi_errno.h>

#include <algorithm>

#include "engine/request/device_transfer.h"
#include "memory/gpu/device_paths.h"

namespace pinion {
namespace {

// A network that keeps losing a sink's reads may yet carry packets, and if not, the connection will fail.
constexpr uint8_t max_losses = 4;

bool is_unused(const Sink::Chunk& chunk) noexcept { return chunk.window.length == 0; }

bool is_read(const Sink::Chunk& chunk) noexcept {
  return chunk.in_flight == 0 && chunk.started_bytes == chunk.window.length;
}

// The chunk with the earliest bytes that no read has started on.
Sink::Chunk* next_to_read(Sink& sink) noexcept {
  Sink::Chunk* next = nullptr;
  for (Sink::Chunk& chunk : sink.chunks) {
    if (chunk.started_bytes < chunk.window.length && !chunk.has_gap &&
        (next == nullptr || chunk.offset < next->offset))
      next = &chunk;
  }
  return next;
}

void abandon_unread(Sink& sink) noexcept {
  for (Sink::Chunk& chunk : sink.chunks) chunk.window.length = chunk.started_bytes;
}

void accept(Sink& sink, Sink::Chunk& chunk, wire::Exposed window) noexcept {
  window.length = std::min(window.length, sink.end - sink.cursor);
  chunk = {sink.cursor, window};
  sink.cursor += window.length;
}

uint8_t gpu_flag(const Sink& sink) noexcept {
  return sink.buffers.view().kind == MemoryKind::gpu ? wire::flag::on_gpu : 0;
}

bool has_ended(const Sink& sink) noexcept {
  return (sink.cursor == sink.end || sink.error != 0) && std::ranges::all_of(sink.chunks, is_read);
}

// For a sink in device memory that has all its bytes.
Failure device_outcome(const Sink& sink) noexcept {
  const DeviceTransfer& device = *sink.device;
  if (device.copies.has_failed() ||
      (device.written_pin && !flush_adapter_writes(device.written_pin, device.written_end))) {
    return device_copy_failed;
  }
  const wire::Exposed& shared = device.shared;
  if (shared.length == 0 ||
      sink.peer->outbox->channel->is_exposed({shared.address, shared.key}, shared.length))
    return {};
  if (sink.owner != nullptr && sink.owner->kind == RequestKind::read)
    return failure_of(wire::Outcome::denied);
  return {FI_ECONNRESET, "it took its buffer back during the transfer"};
}

}  // namespace

void Sinks::pull(Sink& sink, const wire::Stream& stream, bool copy) noexcept {
  trace_state(sink);
  sink.remote_id = stream.source;
  scheduler_.note_waiting(*sink.peer);
  if (copy && sink.end != 0) {
    ask_for_copy(sink, 0);
  } else {
    accept(sink, sink.chunks[0], stream.first);
    if (sink.cursor < sink.end) {
      outbox_.send_control(
          *sink.peer,
          wire::Pull{{wire::Kind::pull, gpu_flag(sink)}, sink.remote_id, sink.id, sink.cursor, sink.end});
    }
  }
  advance(sink);
}

int Sinks::request_read(Rma& owner, TransferClient& client) noexcept {
  Sink* sink = make(*owner.peer, client, owner.buffers, owner.length);
  if (sink == nullptr) return FI_ENOMEM;
  const wire::Access header{
      {wire::Kind::read, gpu_flag(*sink)}, sink->id, {owner.address, owner.key, owner.length}};
  if (!Outbox::try_send(*owner.peer, header)) {
    pool_.release(*sink);
    return FI_EAGAIN;
  }
  sink->owner = &owner;
  owner.transfer = sink->id;
  trace_state(*sink);
  return 0;
}

// False if the link wants to be asked again.
bool Sinks::start_reads(Sink& sink) noexcept {
  Peer& peer = *sink.peer;
  while (Sink::Chunk* chunk = next_to_read(sink)) {
    const size_t offset = chunk->offset + chunk->started_bytes;
    const iovec run = sink.buffers.run_at(offset, chunk->window.length - chunk->started_bytes);
    const RemoteBuffer from{chunk->window.address + chunk->started_bytes, chunk->window.key,
                            chunk->window.rail_keys};
    const uint64_t token = token_of(sink, static_cast<unsigned>(chunk - sink.chunks.data()));
    const Pin* pin = sink.device ? pin_device(regions_, sink, run) : pin_of(regions_, sink.owner);
    const bool can_read = sink.losses < max_losses && (pin != nullptr || !sink.device);
    const ssize_t taken =
        can_read ? peer.outbox->channel->read(run.iov_base, run.iov_len, from, pin, token) : -FI_ENETDOWN;
    if (taken == -FI_EAGAIN) return false;
    if (taken <= 0) {
      // Our own reads will free their pins; with none in flight there is nothing to wait for.
      if (std::ranges::none_of(sink.chunks, &Sink::Chunk::in_flight)) ask_for_copy(sink, offset);
      return true;
    }
    chunk->started_bytes += static_cast<size_t>(taken);
    ++chunk->in_flight;
    if (sink.device) {
      sink.device->written_end = static_cast<std::byte*>(run.iov_base) + taken;
      sink.device->written_pin = *pin;
      gpu_stats().direct_bytes.add_shared(static_cast<size_t>(taken));
    }
    peer.outbox->traffic->zero_copy_bytes.add(static_cast<size_t>(taken));
  }
  return true;
}

// From here on, only data at the cursor counts: the rest was sent before the source heard of this.
void Sinks::ask_for_copy(Sink& sink, size_t offset) noexcept {
  abandon_unread(sink);
  // What the adapter has written counts only once it has been read back, and its rail may have failed.
  if (gpu_flag(sink) != 0 && sink.device->written_pin) {
    sink.device->written_pin.reset();
    offset = 0;
  }
  sink.cursor = offset;
  step(sink, RequestState::copying);
  outbox_.send_control(
      *sink.peer,
      wire::Pull{{wire::Kind::pull, wire::flag::copy}, sink.remote_id, sink.id, offset, sink.end});
}

void Sinks::defer(Sink& sink) noexcept {
  if (!sink.queue.is_linked()) sink.peer->deferred_sinks.edit().push_back(sink);
  scheduler_.schedule(*sink.peer);
}

// Whether only the GPU's copies are left. The peer then stays scheduled, as no descriptor would wake a
// sleeper.
bool Sinks::awaits_device(Sink& sink) noexcept {
  if (!sink.device || sink.error != 0 || !has_ended(sink) || sink.device->copies.settle()) return false;
  scheduler_.schedule(*sink.peer);
  return true;
}

// Does whatever the sink can do next, which may be to finish.
void Sinks::advance(Sink& sink) noexcept {
  Peer& peer = *sink.peer;
  if (!peer.outbox->writable) return;  // the end of the connection fails it
  if (sink.error != 0) abandon_unread(sink);
  if (!sink.queue.is_linked() && !start_reads(sink)) defer(sink);
  if (awaits_device(sink)) return defer(sink);
  if (has_ended(sink)) {
    if (sink.error == 0) return finish(sink, sink.device ? device_outcome(sink) : Failure{});
    if (sink.error == FI_EACCES) return finish(sink, failure_of(wire::Outcome::denied));
    if (sink.error == FI_ECONNABORTED) return finish(sink, failure_of(wire::Outcome::cancelled));
    return finish(sink, {sink.error, "its memory could not be read into the buffer"});
  }
  for (Sink::Chunk& chunk : sink.chunks) {
    if (is_unused(chunk) || !is_read(chunk)) continue;
    outbox_.send_control(peer, wire::Release{{wire::Kind::release}, sink.remote_id, chunk.offset});
    chunk = {};
  }
}

bool Sinks::serve(Peer& peer) noexcept {
  TransferQueue& deferred = peer.deferred_sinks.edit();
  while (!deferred.empty()) {
    auto& sink = static_cast<Sink&>(deferred.front());
    if (!start_reads(sink) || awaits_device(sink)) return false;
    deferred.pop_front();
    advance(sink);
  }
  return true;
}

void Sinks::on_read_end(uint64_t token, int error) noexcept {
  Sink* sink = pool_.find(token_id(token));
  if (sink == nullptr) return;
  Sink::Chunk& chunk = sink->chunks[token_chunk(token)];
  --chunk.in_flight;
  if (error == FI_ENETDOWN) {
    chunk.has_gap = true;
  } else if (sink->error == 0 && error != 0) {
    // The link cannot tell a closed region from a closed endpoint; we know which was being read.
    const bool of_region = sink->owner != nullptr && sink->owner->kind == RequestKind::read;
    sink->error = error == FI_EACCES && !of_region ? FI_ECONNRESET : error;
    // Nor can it tell whose address was bad.
    const bool may_lack_pages = of_region ? regions_.mode().unallocated : may_fault(sink->region);
    if (may_lack_pages && (error == FI_EIO || error == FI_EACCES)) sink->error = FI_EACCES;
  }
  if (chunk.has_gap && chunk.in_flight == 0) {
    chunk = {chunk.offset, chunk.window};
    sink->losses = std::min<uint8_t>(sink->losses + 1, max_losses);
  }
  advance(*sink);
}

bool Sinks::on_offer(Peer& peer, const wire::Offer& header) noexcept {
  Sink* sink = pool_.find_for(peer, header.sink);
  if (sink == nullptr || sink->state == RequestState::copying) return true;
  sink->remote_id = header.source;
  if (sink->error != 0) return advance(*sink), true;
  auto* chunk = std::ranges::find_if(sink->chunks, is_unused);
  if (chunk == sink->chunks.end() || header.offset != sink->cursor || header.window.length == 0 ||
      header.window.length > sink->end - sink->cursor) {
    return false;
  }
  accept(*sink, *chunk, header.window);
  advance(*sink);
  return true;
}

bool Sinks::on_share(Peer& peer, const wire::Offer& header, wire::Bytes payload) noexcept {
  SharedBuffer buffer{};
  if (!peer.outbox->channel->limits.shares_gpus || !wire::take_header(payload, buffer)) return false;
  Sink* sink = pool_.find_for(peer, header.sink);
  if (sink == nullptr || sink->state == RequestState::copying) return true;
  sink->remote_id = header.source;
  if (sink->error != 0) return advance(*sink), true;
  if (!sink->device || sink->cursor != 0 || sink->end == 0 || header.window.length != sink->end) return false;
  const wire::Exposed& window = header.window;
  const auto import_window = [&] {
    const auto borrowed = DeviceCopies::borrow(buffer);
    return peer.outbox->channel->is_exposed({window.address, window.key}, window.length) &&
           sink->device->copies.import(buffer, window.address, window.length,
                                       regions_.device_paths()->settings().gpu_cache_max_bytes);
  };
  if (import_window()) {
    sink->device->shared = window;
    sink->cursor = sink->end;
    peer.outbox->traffic->zero_copy_bytes.add(window.length);
  } else {
    ask_for_copy(*sink, 0);
  }
  advance(*sink);
  return true;
}

bool Sinks::on_data(Peer& peer, const wire::Data& header, wire::Bytes payload) noexcept {
  Sink* sink = pool_.find_for(peer, header.sink);
  if (sink == nullptr) return true;
  if (sink->error != 0) {
    sink->remote_id = header.source;
    return advance(*sink), true;
  }
  if (header.offset != sink->cursor) return sink->state == RequestState::copying;
  if (payload.size() > sink->end - sink->cursor) return false;
  sink->remote_id = header.source;
  if (sink->device) {
    sink->device->copies.place(sink->cursor, sink->end, payload);
  } else if (!touch(sink->region, [&] { copy_out(sink->buffers.view(), sink->cursor, payload); })) {
    sink->error = FI_EACCES;
  }
  sink->cursor += payload.size();
  peer.outbox->traffic->copied_bytes.add(payload.size());
  // A short read is answered by one packet, and has no chunks to look after. A device's copy may yet fail.
  if (payload.size() == sink->end && sink->error == 0 && !sink->device &&
      std::ranges::all_of(sink->chunks, is_unused)) {
    finish(*sink, {});
  } else {
    advance(*sink);
  }
  return true;
}

bool Sinks::on_abort(Peer& peer, const wire::Status& header) noexcept {
  if (header.outcome == wire::Outcome::success) return false;
  if (Sink* sink = pool_.find_for(peer, header.request)) {
    sink->error = failure_of(header.outcome).error;
    // A source that was cancelled waits to hear that its buffers are free.
    if (header.outcome != wire::Outcome::cancelled) sink->remote_id = 0;
    advance(*sink);
  }
  return true;
}

void Sinks::cancel_reads(Sink& sink) noexcept {
  for (unsigned chunk = 0; chunk < Transfer::max_chunks; ++chunk) {
    if (std::exchange(sink.chunks[chunk].in_flight, 0) != 0)
      sink.peer->outbox->channel->cancel_read(token_of(sink, chunk));
  }
}

bool Sinks::abandon(PoolId id) noexcept {
  Sink& sink = *pool_.find(id);
  sink.error = FI_ECANCELED;
  abandon_unread(sink);
  if (sink.device) sink.device->copies.finish();
  if (!sink.peer->outbox->channel->limits.direct_rma) cancel_reads(sink);
  const bool is_idle = std::ranges::none_of(sink.chunks, &Sink::Chunk::in_flight);
  if (sink.remote_id != 0) advance(sink);
  return is_idle;
}

void Sinks::region_closing(const Region& region) noexcept {
  pool_.for_each([&](Sink& sink) {
    if (sink.region != &region) return;
    cancel_reads(sink);
    finish(sink, failure_of(wire::Outcome::denied));
  });
}

void Sinks::finish(Sink& sink, Failure failure) noexcept {
  sink.device.reset();
  wire::Outcome outcome = wire::Outcome::success;
  if (failure.error != 0)
    outcome = failure.error == FI_EACCES ? wire::Outcome::denied : wire::Outcome::failed;
  if (sink.remote_id != 0) outbox_.send_status(*sink.peer, wire::Kind::done, sink.remote_id, outcome);
  step_to_end(sink, failure);
  sink.client->on_transfer_end(sink, failure);
  pool_.release(sink);
}

}  // namespace pinion
