#include "engine/rma/rma_initiator.h"

#include <rdma/fi_errno.h>

#include "base/os/system.h"
#include "core/region_key.h"
#include "engine/rma/atomic_ops.h"
#include "memory/gpu/device_paths.h"

namespace pinion {
namespace {

// An answer that was of no use is trusted for this long: the key may since name a better region.
constexpr uint64_t ask_again_ns = 100 * millisecond_ns;

// Programs poll for writes of up to this size, and may have changed their bytes again before a repeat.
constexpr size_t short_write_bytes = 64;

// What the target must know of the operation beside its range.
uint8_t wire_flags(const Transmit& transmit) noexcept {
  const bool has_data = (transmit.flags & FI_REMOTE_CQ_DATA) != 0 && transmit.kind != RequestKind::read;
  return (has_data ? wire::flag::has_data : 0) | ((transmit.flags & FI_READ) != 0 ? wire::flag::fetch : 0);
}

bool has_data(const Rma& rma) noexcept { return (wire_flags(rma) & wire::flag::has_data) != 0; }

// Whether the target must be told of an access that the adapter has made.
bool needs_notice(const Rma& rma) noexcept {
  return has_data(rma) || rma.counted || rma.peer->outbox->channel->limits.peer_counts_rma;
}

// Its bytes alone take about as long as the waker waits.
bool is_large(const Request& rma) noexcept { return rma.length >= 256 * 1024; }

ssize_t read_last_byte(Rma& rma) noexcept {
  const iovec into{&rma.last_byte, 1};
  return rma.peer->outbox->channel->rma_read(
      {&into, 1}, {rma.direct.address + rma.length - 1, rma.direct.key}, nullptr, token_of(rma));
}

// The operation leaves the queue.
void started(Rma& rma, RequestState state) noexcept {
  TrafficStats& traffic = *rma.peer->outbox->traffic;
  if (!std::exchange(rma.in_statistics, true)) {
    (rma.kind == RequestKind::read ? traffic.reads : traffic.writes).add();
    traffic.rma_bytes.add(rma.length);
  }
  rma.queue.unlink();
  step(rma, state);
}

}  // namespace

[[gnu::flatten]] bool RmaInitiator::serve(Peer& peer) noexcept {
  InitiatorState& state = peer.initiator.edit();
  while (!state.queue.empty() && state.unanswered < wire::max_unanswered) {
    Transmit& next = state.queue.front();
    const bool is_atomic = next.kind == RequestKind::atomic;
    const bool is_short_write = next.kind == RequestKind::write && next.length <= peer.outbox->eager_bytes;
    if (next.buffers.is_on_device() && is_short_write && !transmits_.stage(next)) [[unlikely]]
      continue;
    const Route route = is_atomic ? Route::packets : choose_route(static_cast<Rma&>(next));
    if (route == Route::undecided || must_wait(next, route)) break;
    if (is_atomic) {
      if (!start_atomic(static_cast<Atomic&>(next))) return false;
    } else if (auto& rma = static_cast<Rma&>(next);
               !(route == Route::adapter ? start_direct(rma) : start_by_packets(rma))) {
      return false;
    }
  }
  return true;
}

// For the order that the endpoint asked for. Whatever it waits for schedules the peer when it ends.
bool RmaInitiator::must_wait(const Transmit& transmit, Route route) noexcept {
  if (!transmits_.ordering().is_wanted()) [[likely]]
    return false;
  Peer& peer = *transmit.peer;
  const size_t one_packet = transmit.kind == RequestKind::read
                                ? std::min<size_t>(peer.outbox->eager_bytes, wire::max_reply_bytes)
                                : peer.outbox->eager_bytes;
  Ordering::Way way = Ordering::adapter;
  if (route == Route::packets) {
    way = transmit.kind == RequestKind::atomic || transmit.length <= one_packet ? Ordering::packet
                                                                                : Ordering::transfer;
  }
  InitiatorState& state = peer.initiator.edit();
  if (state.unanswered == 0 && state.pieces == 0) state.under_way = 0;
  if (!transmit.has_started() && transmits_.ordering().would_pass(transmit, way)) return true;
  state.under_way |= way & Ordering::directions_of(transmit);
  return false;
}

RmaInitiator::Route RmaInitiator::choose_route(Rma& rma) noexcept {
  const Peer& peer = *rma.peer;
  if (!peer.outbox->channel->limits.direct_rma || rma.by_packets) return Route::packets;
  if (rma.has_started()) return Route::adapter;
  if (regions_.mode().is_basic()) {
    const RegionKey key = RegionKey::decode(rma.key);
    if (rma.length != 0 && key.software_only) return Route::packets;
    rma.direct = {rma.address, key.rkey};
    rma.counted = key.counted;
    rma.reads_back = key.on_device && rma.kind == RequestKind::write && rma.length != 0;
  } else if (const Route route = look_up_key(rma); route != Route::adapter) {
    return route;
  }
  if (rma.buffers.is_on_device()) return route_for_device(rma);
  if (rma.kind == RequestKind::read || rma.length > peer.outbox->eager_bytes) return Route::adapter;
  // The notice would follow at a later poll, which an inject may never get. One packet is quicker too.
  const bool is_inject = (rma.flags & FI_INJECT) != 0;
  if (has_data(rma) || (is_inject && (needs_notice(rma) || rma.reads_back))) return Route::packets;
  // A remembered key may have died, or the connection may break, and the bytes are then needed again.
  const bool needs_copy = is_inject && (!regions_.mode().is_basic() || may_land_twice(rma));
  return !needs_copy || transmits_.keep_copy(rma) ? Route::adapter : Route::packets;
}

// The adapter takes one piece of device memory, if it can be pinned.
RmaInitiator::Route RmaInitiator::route_for_device(Rma& rma) noexcept {
  const BufferView buffers = rma.buffers.view();
  if (!rma.device_pin && buffers.size() == 1)
    rma.device_pin = regions_.device_paths()->pin(buffers.kind, buffers[0]);
  rma.by_packets = !rma.device_pin;
  return rma.by_packets ? Route::packets : Route::adapter;
}

// Only the target refuses an access: whatever a remembered key does not cover goes to it as packets.
RmaInitiator::Route RmaInitiator::look_up_key(Rma& rma) noexcept {
  Peer& peer = *rma.peer;
  if (rma.length == 0) return Route::packets;
  const RemoteKeys::Entry* entry = keys_.find(peer, rma.key);
  if (entry != nullptr && entry->covers(rma)) {
    const wire::KeyAnswer& answer = entry->answer;
    rma.direct = {answer.base + (rma.address - answer.region.address), answer.rkey};
    rma.counted = (answer.bits & wire::KeyAnswer::counted) != 0;
    return Route::adapter;
  }
  const bool is_old =
      entry == nullptr || (!entry->awaited && scheduler_.clock_ns() >= entry->answered_ns + ask_again_ns);
  // It leaves room for the access itself.
  if (is_old && peer.initiator->unanswered + 1U < wire::max_unanswered &&
      !std::exchange(rma.has_asked, true)) {
    entry = keys_.await(peer, rma.key);
    outbox_.send_control(peer, wire::Amount{{wire::Kind::key_query}, rma.key});
    ++peer.initiator.edit().unanswered;
    ++peer.initiator.edit().queries;
    if (!peer.outbox->writable) return Route::undecided;
  }
  // A round trip costs less than copying a long access.
  const bool waits =
      entry != nullptr && entry->awaited && rma.length > peer.outbox->channel->limits.rendezvous_bytes;
  return waits ? Route::undecided : Route::packets;
}

bool RmaInitiator::on_key_answer(Peer& peer, const wire::KeyAnswer& header) noexcept {
  RemoteKeys::Entry* entry = keys_.find(peer, header.region.key);
  if (peer.initiator->queries == 0) return false;
  --peer.initiator.edit().queries;
  if ((header.bits & wire::KeyAnswer::exists) == 0) {
    keys_.forget(peer, header.region.key);
  } else if (entry != nullptr) {
    *entry = {header, scheduler_.clock_ns(), false};
  }
  take_answer(peer);
  return true;
}

bool RmaInitiator::start_direct(Rma& rma) noexcept {
  Channel& channel = *rma.peer->outbox->channel;
  InitiatorState& state = rma.peer->initiator.edit();
  const bool is_remembered = !regions_.mode().is_basic();
  if (rma.cancel != Transmit::Cancel::no && rma.error == 0) rma.error = FI_ECANCELED;
  while ((rma.started_bytes < rma.length || rma.reads_back) && rma.error == 0) {
    const Buffers rest = rma.buffers.slice(rma.started_bytes, rma.length - rma.started_bytes);
    const RemoteBuffer remote{rma.direct.address + rma.started_bytes, rma.direct.key};
    const Pin* pin = rma.device_pin ? &rma.device_pin : pin_of(regions_, &rma);
    const bool first = rma.state == RequestState::queued;
    const bool may_overrun = first && !is_remembered;
    ssize_t taken = -FI_EMSGSIZE;
    if (rma.started_bytes == rma.length) {
      taken = read_last_byte(rma);
      rma.reads_back = taken == -FI_EAGAIN;
    } else if (rma.kind == RequestKind::write) {
      taken = channel.rma_write(rest.view(), remote, may_overrun, pin, token_of(rma));
    } else if (!may_overrun || rma.length <= rma.peer->outbox->eager_bytes) {
      taken = channel.rma_read(rest.view(), remote, pin, token_of(rma));
    }
    if (taken == -FI_EMSGSIZE && may_overrun) {
      // The adapter checks each piece alone, and an access that overruns its region must change nothing. So
      // the last byte is read first; where the key does not allow that, the target checks a write's range.
      rma.by_packets = rma.kind == RequestKind::write && !RegionKey::decode(rma.key).readable;
      if (rma.by_packets) return true;
      taken = read_last_byte(rma);
    } else if (taken > 0 && rma.started_bytes < rma.length) {
      rma.started_bytes += static_cast<size_t>(taken);
    }
    if (taken == -FI_EAGAIN) return false;
    if (taken == -FI_ENETDOWN && first) return rma.by_packets = true;
    if (taken <= 0) {
      rma.error = taken < 0 ? static_cast<int>(-taken) : FI_EIO;
      rma.must_repeat = taken == -FI_ENETDOWN && may_land_twice(rma);
      break;
    }
    ++rma.in_flight;
    ++state.pieces;
    state.refused = false;
    if (!first) continue;
    if (rma.sequence == UINT64_MAX) rma.sequence = next_sequence_++;
    step(rma, RequestState::sending);
  }
  rma.peer->outbox->traffic->zero_copy_bytes.add(rma.started_bytes);
  started(rma, RequestState::awaiting_adapter);
  if (rma.in_flight != 0) return true;
  Peer& peer = *rma.peer;
  finish_direct(rma);
  note_progress(peer);
  return true;
}

void RmaInitiator::on_direct_end(uint64_t token, int error) noexcept {
  auto* rma = static_cast<Rma*>(transmits_.find(token));
  if (rma == nullptr) return;
  Peer& peer = *rma->peer;
  if (error == FI_ENETDOWN || (error != 0 && !regions_.mode().is_basic())) [[unlikely]]
    note_dropped(*rma, error);
  if (rma->error == 0) rma->error = error;
  --peer.initiator.edit().pieces;
  if (--rma->in_flight == 0 && rma->state == RequestState::awaiting_adapter) finish_direct(*rma);
  if (peer.initiator->under_way != 0 || error != 0) [[unlikely]]
    note_progress(peer);
}

// libfabric gives a target no right to look at a write before it has completed.
bool RmaInitiator::may_land_twice(const Rma& rma) const noexcept {
  return rma.kind == RequestKind::read || rma.length > short_write_bytes || repeats_short_writes_;
}

// Nothing behind a refused key has been executed. After any other failure a write may have been.
void RmaInitiator::note_dropped(Rma& rma, int error) noexcept {
  InitiatorState& state = rma.peer->initiator.edit();
  if (error == FI_EACCES) {
    state.refused = true;
    keys_.forget(*rma.peer, rma.key);
    rma.has_asked = false;
    ++rma.refusals;
  }
  const bool is_safe = error == FI_EACCES ||
                       (error == FI_ECANCELED && (state.refused || rma.kind == RequestKind::read)) ||
                       (error == FI_ENETDOWN && may_land_twice(rma));
  rma.must_repeat = is_safe && (rma.error == 0 || rma.must_repeat);
}

// It goes back ahead of everything that was posted after it.
void RmaInitiator::repeat(Rma& rma) noexcept {
  rma.must_repeat = false;
  rma.error = 0;
  rma.started_bytes = 0;
  // The lane may now leave by a rail that cannot reach device memory.
  rma.by_packets = rma.refusals > 1 || rma.device_pin;
  step(rma, RequestState::queued);
  TransmitQueue& queue = rma.peer->initiator.edit().queue;
  const auto is_later = [&rma](const Transmit& other) {
    return other.kind == RequestKind::atomic || static_cast<const Rma&>(other).sequence > rma.sequence;
  };
  queue.insert(std::find_if(queue.begin(), queue.end(), is_later), rma);
}

void RmaInitiator::finish_direct(Rma& rma) noexcept {
  if (rma.must_repeat && rma.cancel == Transmit::Cancel::no) [[unlikely]]
    return repeat(rma);
  Failure failure{rma.error, "the adapter could not complete the RMA operation"};
  if (rma.error == FI_EACCES) failure = failure_of(wire::Outcome::denied);
  if (rma.error == FI_ECANCELED) failure.reason = "an earlier RMA operation to it failed";
  if (rma.error == FI_ENETDOWN && rma.cancel == Transmit::Cancel::no) [[unlikely]] {
    Peer& peer = *rma.peer;
    transmits_.finish(rma, {FI_ENETDOWN,
                            "the connection broke, and this short write may or may not have landed "
                            "(see FI_PINION_REPEAT_WRITES)"});
    return transmits_.fail_waiting(peer, {FI_ECANCELED, "it is fenced behind a write whose fate is unknown"});
  }
  if (rma.error == 0 && rma.device_pin) [[unlikely]] {
    gpu_stats().direct_bytes.add_shared(rma.length);
    if (rma.kind == RequestKind::read &&
        !flush_adapter_writes(rma.device_pin, rma.buffers.start() + rma.length))
      failure = device_copy_failed;
  }
  if (rma.error == 0 && needs_notice(rma)) {
    outbox_.send_control(*rma.peer, wire::Accessed{{wire::Kind::accessed, wire_flags(rma)},
                                                   rma.data,
                                                   {rma.address, rma.key, rma.length}});
    Transmits::note_unanswered_packet(*rma.peer);
  }
  transmits_.finish(rma, failure);
}

bool RmaInitiator::abandon(Transmit& transmit) noexcept {
  if (transmit.kind != RequestKind::atomic) return transmit.state == RequestState::awaiting_reply;
  if (transmit.state != RequestState::sending) return true;
  scheduler_.schedule(*transmit.peer);
  transmit.queue.unlink();
  step(transmit, RequestState::awaiting_reply);
  if (transmit.in_flight == 0)
    transmits_.finish(transmit, transmit.error != 0 ? device_copy_failed : cancelled);
  return true;
}

bool RmaInitiator::start_by_packets(Rma& rma) noexcept {
  Peer& peer = *rma.peer;
  const bool one_packet = rma.kind == RequestKind::write && rma.length <= peer.outbox->eager_bytes;
  int error = 0;
  if (one_packet) {
    const wire::Write header{{wire::Kind::write, wire_flags(rma)}, rma.id, rma.address, rma.key, rma.data};
    if (!Outbox::try_send(peer, header, rma.buffers.view(), 0, rma.length)) return false;
  } else if (rma.kind == RequestKind::write) {
    const wire::WriteAnnounce header{
        {wire::Kind::write_announce, wire_flags(rma)}, rma.address, rma.key, rma.data};
    error = sources_.announce(rma, *this, header, !peer.outbox->channel->limits.direct_rma);
  } else {
    error = sinks_.request_read(rma, *this);
  }
  if (error == FI_ENOMEM) transmits_.finish(rma, no_memory_for_transfer);
  if (error != 0) return error == FI_ENOMEM;
  ++peer.initiator.edit().unanswered;
  if (is_large(rma)) ++peer.initiator.edit().large_transfers;
  started(rma, one_packet ? RequestState::awaiting_reply : RequestState::transferring);
  return true;
}

bool RmaInitiator::on_write_reply(Peer& peer, const wire::Status& header) noexcept {
  Rma* rma = transmits_.pools().writes.find_for(peer, header.request);
  if (rma == nullptr || rma->state != RequestState::awaiting_reply) return false;
  take_answer(peer);
  transmits_.finish(*rma, failure_of(header.outcome));
  return true;
}

void RmaInitiator::on_transfer_end(const Transfer& transfer, Failure failure) noexcept {
  take_answer(*transfer.peer);
  if (is_large(*transfer.owner)) --transfer.peer->initiator.edit().large_transfers;
  transmits_.finish(static_cast<Transmit&>(*transfer.owner), failure);
}

void RmaInitiator::take_answer(Peer& peer) noexcept {
  --peer.initiator.edit().unanswered;
  note_progress(peer);
}

// Something has ended that others may have waited for.
void RmaInitiator::note_progress(Peer& peer) noexcept {
  InitiatorState& state = peer.initiator.edit();
  const bool held_others = state.under_way != 0 && state.unanswered == 0 && state.pieces == 0;
  if (held_others) state.under_way = 0;
  if (!state.queue.empty() || (held_others && peer.transmits->fenced_count != 0)) scheduler_.schedule(peer);
}

// For operands in device memory. If they cannot be copied, it sets the atomic's error.
bool RmaInitiator::send_staged_run(Atomic& atomic, const wire::Atomic& header) noexcept {
  std::array<std::byte, wire::max_reply_bytes> staged;  // NOLINT(*-member-init): filled before it is read
  const size_t arrays = atomic_arrays(atomic.op);
  const size_t bytes = header.run_bytes;
  if (try_copy_in(staged.data(), atomic.buffers.view(), header.offset, bytes) &&
      (arrays < 2 || try_copy_in(&staged[bytes], atomic.compares.view(), header.offset, bytes))) {
    return Outbox::try_send(*atomic.peer, header, Buffers(staged.data(), staged.size()).view(), 0,
                            arrays * bytes);
  }
  atomic.error = device_copy_failed.error;
  if (atomic.state == RequestState::queued) step(atomic, RequestState::sending);
  return false;
}

// Sends the next run. Runs of all atomics to a peer leave, and are applied, in the order of posting.
bool RmaInitiator::start_atomic(Atomic& atomic) noexcept {
  Peer& peer = *atomic.peer;
  const size_t arrays = atomic_arrays(atomic.op);
  const size_t room =
      std::min(peer.outbox->channel->limits.packet_bytes - wire::header_room, wire::max_reply_bytes);
  const size_t element_bytes = atomic_element_bytes(atomic.datatype);
  atomic.run_bytes = room / std::max<size_t>(arrays, 1) / element_bytes * element_bytes;
  const size_t offset = atomic.started_bytes;
  const size_t bytes = std::min(atomic.run_bytes, atomic.length - offset);
  const wire::Atomic header{{wire::Kind::atomic, wire_flags(atomic)},
                            atomic.id,
                            atomic.address,
                            atomic.key,
                            atomic.data,
                            static_cast<uint32_t>(atomic.length),
                            static_cast<uint32_t>(offset),
                            static_cast<uint32_t>(bytes),
                            static_cast<uint16_t>(atomic.datatype),
                            static_cast<uint16_t>(atomic.op)};
  const auto fill = [&](std::byte* payload) {
    if (arrays > 0) copy_in(payload, atomic.buffers.view(), offset, bytes);
    if (arrays > 1) copy_in(payload + bytes, atomic.compares.view(), offset, bytes);
  };
  if (atomic.buffers.is_on_device() || atomic.compares.is_on_device()) [[unlikely]] {
    if (!send_staged_run(atomic, header)) return atomic.error != 0 && abandon(atomic);
  } else if (!Outbox::try_fill(peer, header, arrays * bytes, {}, fill)) {
    return false;
  }

  atomic.started_bytes += bytes;
  ++atomic.in_flight;
  ++peer.initiator.edit().unanswered;
  if (atomic.started_bytes == atomic.length) {
    peer.outbox->traffic->atomics.add();
    atomic.queue.unlink();
    step(atomic, RequestState::awaiting_reply);
  } else if (atomic.state == RequestState::queued) {
    step(atomic, RequestState::sending);
  }
  return true;
}

bool RmaInitiator::on_atomic_reply(Peer& peer, const wire::Status& header, wire::Bytes results) noexcept {
  Atomic* atomic = transmits_.pools().atomics.find_for(peer, header.request);
  if (atomic == nullptr || atomic->in_flight == 0) return false;
  const size_t bytes = std::min(atomic->run_bytes, atomic->length - atomic->answered_bytes);
  const bool succeeded = header.outcome == wire::Outcome::success;
  if (results.size() != (succeeded && (atomic->flags & FI_READ) != 0 ? bytes : 0)) return false;
  if (!results.empty() && atomic->cancel != Transmit::Cancel::reported &&
      !try_copy_out(atomic->results.view(), atomic->answered_bytes, results)) {
    atomic->error = device_copy_failed.error;
  }
  if (!succeeded) atomic->outcome = header.outcome;
  atomic->answered_bytes += bytes;
  take_answer(peer);
  if (--atomic->in_flight == 0 && atomic->state == RequestState::awaiting_reply) {
    transmits_.finish(*atomic, atomic->error != 0 ? device_copy_failed : failure_of(atomic->outcome));
  }
  return true;
}

}  // namespace pinion
