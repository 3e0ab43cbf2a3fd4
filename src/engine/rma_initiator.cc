#include "core/region_key.h"
#include "engine/protocol.h"

namespace pinion {
namespace {

uint8_t data_flag(const Rma& rma) noexcept {
  return rma.kind == RequestKind::write && (rma.flags & FI_REMOTE_CQ_DATA) != 0 ? wire::flag::has_data : 0;
}

bool target_wants_word(const Rma& rma) noexcept {
  return data_flag(rma) != 0 || RegionKey::decode(rma.key).counted ||
         (rma.peer->channel != nullptr && rma.peer->channel->limits.peer_counts_rma);
}

bool suits_adapter(const Rma& rma) noexcept {
  const Peer& peer = *rma.peer;
  if (!peer.channel->limits.direct_rma || rma.by_packets) return false;
  if (rma.length != 0 && RegionKey::decode(rma.key).software_only) return false;
  if (rma.kind == RequestKind::read || rma.length > peer.eager_bytes) return true;
  // The word to the target would follow at a later poll, which an inject may never get. One packet is
  // quicker too.
  return data_flag(rma) == 0 && !((rma.flags & FI_INJECT) != 0 && target_wants_word(rma));
}

void count_rma(const Rma& rma) noexcept {
  TrafficStats& traffic = *rma.peer->traffic;
  (rma.kind == RequestKind::read ? traffic.reads : traffic.writes).add();
  traffic.rma_bytes.add(rma.length);
}

// The operation has gone to the target as a packet, and counts against the window until it is answered.
void await_target(Rma& rma, RequestState state) noexcept {
  count_rma(rma);
  rma.queue.unlink();
  ++rma.peer->unanswered;
  step(rma, state);
}

}  // namespace

ssize_t Protocol::rma(const RmaOperation& operation) noexcept {
  int error = 0;
  Peer* peer = admit(operation.peer, operation.flags, error);
  if (peer == nullptr) return -error;
  Rma* rma = (operation.flags & FI_READ) != 0 ? new_operation(reads_, RequestKind::read, *peer, operation)
                                              : new_operation(writes_, RequestKind::write, *peer, operation);
  if (rma == nullptr) return -FI_ENOMEM;
  rma->buffers.assign(operation.buffers);
  rma->descriptor = operation.descriptor;
  rma->address = operation.address;
  rma->key = operation.key;
  rma->by_packets = regions_.has_application_keys();
  return submit(*rma);
}

// As with each start below, false means that the link must be asked again.
bool Protocol::start_rma(Rma& rma) noexcept {
  if (suits_adapter(rma)) return start_direct(rma);
  return rma.kind == RequestKind::read ? start_packet_read(rma) : start_packet_write(rma);
}

bool Protocol::start_direct(Rma& rma) noexcept {
  Channel& channel = *rma.peer->channel;
  const RegionKey key = RegionKey::decode(rma.key);
  while (rma.started_bytes < rma.length && rma.error == 0) {
    const Buffers rest = rma.buffers.slice(rma.started_bytes, rma.length - rma.started_bytes);
    const RemoteBuffer remote{rma.address + rma.started_bytes, key.rkey};
    const Pin* pin = pin_of(rma.descriptor);
    const bool first = rma.state == RequestState::queued;
    ssize_t taken = -FI_EMSGSIZE;
    if (rma.kind == RequestKind::write) {
      taken = channel.rma_write(rest.pieces(), remote, first, pin, token_of(rma));
    } else if (!first || rma.length <= rma.peer->eager_bytes) {
      taken = channel.rma_read(rest.pieces(), remote, pin, token_of(rma));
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
  count_rma(rma);
  rma.peer->traffic->zero_copy_bytes.add(rma.started_bytes);
  rma.queue.unlink();
  step(rma, RequestState::awaiting_adapter);
  if (rma.in_flight == 0) finish_direct(rma);
  return true;
}

void Protocol::direct_transfer_ended(Rma& rma, int error) noexcept {
  if (rma.error == 0) rma.error = error;
  if (--rma.in_flight == 0 && rma.state == RequestState::awaiting_adapter) finish_direct(rma);
}

void Protocol::finish_direct(Rma& rma) noexcept {
  if (rma.error == FI_EACCES) return finish(rma, failure_of(wire::Outcome::denied));
  if (rma.error == FI_ECANCELED) return finish(rma, {rma.error, "an earlier RMA operation to it failed"});
  if (rma.error != 0) return finish(rma, {rma.error, "the adapter could not complete the RMA operation"});
  if (target_wants_word(rma)) {
    const uint8_t flags = rma.kind == RequestKind::read ? wire::flag::fetch : data_flag(rma);
    send_control(*rma.peer,
                 wire::Accessed{{wire::Kind::accessed, flags}, rma.data, {rma.address, rma.key, rma.length}});
  }
  finish(rma, {});
}

bool Protocol::start_packet_write(Rma& rma) noexcept {
  Peer& peer = *rma.peer;
  if (rma.length <= peer.eager_bytes) {
    const wire::Write header{{wire::Kind::write, data_flag(rma)}, rma.id, rma.address, rma.key, rma.data};
    if (!try_send(peer, header, rma.buffers.pieces(), 0, rma.length)) return false;
    await_target(rma, RequestState::awaiting_reply);
    return true;
  }
  wire::WriteAnnounce header{{wire::Kind::write_announce, data_flag(rma)}, rma.address, rma.key, rma.data};
  Source* source = open_stream(rma, !peer.channel->limits.direct_rma, header.stream);
  if (source == nullptr) return true;
  if (!try_send(peer, header)) {
    drop(*source);
    return false;
  }
  await_target(rma, RequestState::transferring);
  return true;
}

bool Protocol::start_packet_read(Rma& rma) noexcept {
  Sink* sink = new_sink(*rma.peer, rma.buffers, rma.length);
  if (sink == nullptr) {
    finish(rma, {FI_ENOMEM, "there is no memory for the transfer"});
    return true;
  }
  if (!try_send(*rma.peer, wire::Access{{wire::Kind::read}, sink->id, {rma.address, rma.key, rma.length}})) {
    step(*sink, RequestState::failed);
    sinks_.release(*sink);
    return false;
  }
  sink->owner = &rma;
  rma.transfer = sink->id;
  await_target(rma, RequestState::transferring);
  return true;
}

bool Protocol::on_write_reply(Peer& peer, const wire::Status& header) noexcept {
  Rma* rma = find_request(writes_, peer, header.request);
  if (rma == nullptr || rma->state != RequestState::awaiting_reply) return false;
  take_answer(peer);
  finish(*rma, failure_of(header.outcome));
  return true;
}

void Protocol::take_answer(Peer& peer) noexcept {
  --peer.unanswered;
  if (!peer.one_sided.empty()) attend(peer);
}

}  // namespace pinion
