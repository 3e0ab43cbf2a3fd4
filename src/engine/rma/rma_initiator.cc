#include "engine/rma/rma_initiator.h"

#include <rdma/fi_errno.h>

#include "core/region_key.h"
#include "engine/rma/atomic_ops.h"

namespace pinion {
namespace {

// What the target must know of the operation beside its range.
uint8_t wire_flags(const Transmit& transmit) noexcept {
  const bool has_data = (transmit.flags & FI_REMOTE_CQ_DATA) != 0 && transmit.kind != RequestKind::read;
  return (has_data ? wire::flag::has_data : 0) | ((transmit.flags & FI_READ) != 0 ? wire::flag::fetch : 0);
}

bool has_data(const Rma& rma) noexcept { return (wire_flags(rma) & wire::flag::has_data) != 0; }

// Whether the target must be told of an access that the adapter has made.
bool needs_notice(const Rma& rma) noexcept {
  return has_data(rma) || RegionKey::decode(rma.key).counted ||
         rma.peer->outbox->channel->limits.peer_counts_rma;
}

// Its bytes alone take about as long as the waker waits.
bool is_large(const Request& rma) noexcept { return rma.length >= 256 * 1024; }

// The operation leaves the queue.
void started(Rma& rma, RequestState state) noexcept {
  TrafficStats& traffic = *rma.peer->outbox->traffic;
  (rma.kind == RequestKind::read ? traffic.reads : traffic.writes).add();
  traffic.rma_bytes.add(rma.length);
  rma.queue.unlink();
  step(rma, state);
}

}  // namespace

bool RmaInitiator::serve(Peer& peer) noexcept {
  InitiatorState& state = peer.initiator.edit();
  while (!state.queue.empty() && state.unanswered < wire::max_unanswered) {
    Transmit& next = state.queue.front();
    if (next.kind == RequestKind::atomic) {
      if (!start_atomic(static_cast<Atomic&>(next))) return false;
    } else if (auto& rma = static_cast<Rma&>(next);
               !(suits_adapter(rma) ? start_direct(rma) : start_by_packets(rma))) {
      return false;
    }
  }
  return true;
}

bool RmaInitiator::suits_adapter(const Rma& rma) const noexcept {
  const Peer& peer = *rma.peer;
  if (!peer.outbox->channel->limits.direct_rma || rma.by_packets || regions_.has_application_keys())
    return false;
  if (rma.length != 0 && RegionKey::decode(rma.key).software_only) return false;
  if (rma.kind == RequestKind::read || rma.length > peer.outbox->eager_bytes) return true;
  // The notice would follow at a later poll, which an inject may never get. One packet is quicker too.
  return !has_data(rma) && !((rma.flags & FI_INJECT) != 0 && needs_notice(rma));
}

bool RmaInitiator::start_direct(Rma& rma) noexcept {
  Channel& channel = *rma.peer->outbox->channel;
  const RegionKey key = RegionKey::decode(rma.key);
  while (rma.started_bytes < rma.length && rma.error == 0) {
    const Buffers rest = rma.buffers.slice(rma.started_bytes, rma.length - rma.started_bytes);
    const RemoteBuffer remote{rma.address + rma.started_bytes, key.rkey};
    const Pin* pin = pin_of(regions_, &rma);
    const bool first = rma.state == RequestState::queued;
    ssize_t taken = -FI_EMSGSIZE;
    if (rma.kind == RequestKind::write) {
      taken = channel.rma_write(rest.view(), remote, first, pin, token_of(rma));
    } else if (!first || rma.length <= rma.peer->outbox->eager_bytes) {
      taken = channel.rma_read(rest.view(), remote, pin, token_of(rma));
    }
    if (taken == -FI_EMSGSIZE && first) {
      // The adapter checks each piece alone, and an access that overruns its region must change nothing. So
      // the last byte is read first; where the key does not allow that, the target checks a write's range.
      rma.by_packets = rma.kind == RequestKind::write && !key.readable;
      if (rma.by_packets) return true;
      const iovec last_byte{&rma.last_byte, 1};
      taken =
          channel.rma_read({&last_byte, 1}, {rma.address + rma.length - 1, key.rkey}, nullptr, token_of(rma));
    } else if (taken > 0) {
      rma.started_bytes += static_cast<size_t>(taken);
    }
    if (taken == -FI_EAGAIN) return false;
    if (taken <= 0) {
      rma.error = taken < 0 ? static_cast<int>(-taken) : FI_EIO;
      break;
    }
    ++rma.in_flight;
    if (first) step(rma, RequestState::sending);
  }
  rma.peer->outbox->traffic->zero_copy_bytes.add(rma.started_bytes);
  started(rma, RequestState::awaiting_adapter);
  if (rma.in_flight == 0) finish_direct(rma);
  return true;
}

void RmaInitiator::on_direct_end(uint64_t token, int error) noexcept {
  auto* rma = static_cast<Rma*>(transmits_.find(token));
  if (rma == nullptr) return;
  if (rma->error == 0) rma->error = error;
  if (--rma->in_flight == 0 && rma->state == RequestState::awaiting_adapter) finish_direct(*rma);
}

void RmaInitiator::finish_direct(Rma& rma) noexcept {
  Failure failure{rma.error, "the adapter could not complete the RMA operation"};
  if (rma.error == FI_EACCES) failure = failure_of(wire::Outcome::denied);
  if (rma.error == FI_ECANCELED) failure.reason = "an earlier RMA operation to it failed";
  if (rma.error == 0 && needs_notice(rma)) {
    outbox_.send_control(*rma.peer, wire::Accessed{{wire::Kind::accessed, wire_flags(rma)},
                                                   rma.data,
                                                   {rma.address, rma.key, rma.length}});
    Transmits::note_unanswered_packet(*rma.peer);
  }
  transmits_.finish(rma, failure);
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
  if (!peer.initiator->queue.empty()) scheduler_.schedule(peer);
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
  if (!Outbox::try_fill(peer, header, arrays * bytes, {}, fill)) return false;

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
  if (!results.empty()) copy_out(atomic->results.view(), atomic->answered_bytes, results);
  if (!succeeded) atomic->outcome = header.outcome;
  atomic->answered_bytes += bytes;
  take_answer(peer);
  if (--atomic->in_flight == 0 && atomic->state == RequestState::awaiting_reply) {
    transmits_.finish(*atomic, failure_of(atomic->outcome));
  }
  return true;
}

}  // namespace pinion
