#include "engine/atomic_ops.h"
#include "engine/protocol.h"

namespace pinion {
namespace {

AtomicForm form_of(fi_op op, bool fetches) noexcept {
  if (is_comparison(op)) return AtomicForm::compare;
  return fetches ? AtomicForm::fetch : AtomicForm::base;
}

// How many arrays travel with a run: operands, then compares.
size_t arrays_of(fi_op op) noexcept {
  if (op == FI_ATOMIC_READ) return 0;
  return is_comparison(op) ? 2 : 1;
}

bool is_valid(const wire::Atomic& header, size_t payload_bytes) noexcept {
  if (header.datatype > FI_UINT128 || header.op > FI_MSWAP) return false;
  const auto datatype = static_cast<fi_datatype>(header.datatype);
  const auto op = static_cast<fi_op>(header.op);
  if (!atomic_supported(datatype, op, form_of(op, (header.prefix.flags & wire::flag::fetch) != 0)))
    return false;
  return header.run_bytes <= wire::max_reply_bytes &&
         header.run_bytes % atomic_element_bytes(datatype) == 0 && header.offset <= header.length &&
         header.run_bytes <= header.length - header.offset &&
         payload_bytes == arrays_of(op) * header.run_bytes;
}

}  // namespace

ssize_t Protocol::atomic(const AtomicOperation& operation) noexcept {
  int error = 0;
  Peer* peer = admit(operation.peer, operation.flags, error);
  if (peer == nullptr) return -error;
  Atomic* atomic = new_operation(atomics_, RequestKind::atomic, *peer, operation);
  if (atomic == nullptr) return -FI_ENOMEM;
  const size_t arrays = arrays_of(operation.op);
  if (arrays > 0) atomic->buffers.assign(operation.operands);
  if (arrays > 1) atomic->compares.assign(operation.compares);
  atomic->results.assign(operation.results);
  atomic->descriptor = 0;
  atomic->address = operation.address;
  atomic->key = operation.key;
  atomic->datatype = operation.datatype;
  atomic->op = operation.op;
  return submit(*atomic);
}

// Sends the next run. Runs of all atomics to a peer leave, and are applied, in the order of posting.
bool Protocol::start_atomic(Atomic& atomic) noexcept {
  Peer& peer = *atomic.peer;
  const size_t arrays = arrays_of(atomic.op);
  const size_t room = std::min(peer.channel->limits.packet_bytes - wire::header_room, wire::max_reply_bytes);
  const size_t element_bytes = atomic_element_bytes(atomic.datatype);
  atomic.run_bytes = room / std::max<size_t>(arrays, 1) / element_bytes * element_bytes;
  const size_t offset = atomic.started_bytes;
  const size_t bytes = std::min(atomic.run_bytes, atomic.length - offset);

  const size_t packet_bytes = sizeof(wire::Atomic) + arrays * bytes;
  std::byte* packet = peer.channel->reserve(packet_bytes);
  if (packet == nullptr) return false;
  const uint8_t flags = ((atomic.flags & FI_READ) != 0 ? wire::flag::fetch : 0) |
                        ((atomic.flags & FI_REMOTE_CQ_DATA) != 0 ? wire::flag::has_data : 0);
  std::byte* payload = put_header(peer, packet,
                                  wire::Atomic{{wire::Kind::atomic, flags},
                                               atomic.id,
                                               atomic.address,
                                               atomic.key,
                                               atomic.data,
                                               static_cast<uint32_t>(atomic.length),
                                               static_cast<uint32_t>(offset),
                                               static_cast<uint32_t>(bytes),
                                               static_cast<uint16_t>(atomic.datatype),
                                               static_cast<uint16_t>(atomic.op)});
  if (arrays > 0) gather(atomic.buffers.pieces(), offset, payload, bytes);
  if (arrays > 1) gather(atomic.compares.pieces(), offset, payload + bytes, bytes);
  peer.channel->commit(packet_bytes, {});

  atomic.started_bytes += bytes;
  ++atomic.in_flight;
  ++peer.unanswered;
  if (atomic.started_bytes == atomic.length) {
    peer.traffic->atomics.add();
    atomic.queue.unlink();
    step(atomic, RequestState::awaiting_reply);
  } else if (atomic.state == RequestState::queued) {
    step(atomic, RequestState::sending);
  }
  return true;
}

bool Protocol::on_atomic(Peer& peer, const wire::Atomic& header, Bytes payload) noexcept {
  if (!is_valid(header, payload.size())) return false;
  const auto datatype = static_cast<fi_datatype>(header.datatype);
  const auto op = static_cast<fi_op>(header.op);
  const bool fetches = (header.prefix.flags & wire::flag::fetch) != 0;
  const bool modifies = op != FI_ATOMIC_READ;
  if (fetches && header.run_bytes + wire::header_room > peer.channel->limits.packet_bytes) return false;
  wire::Window window{header.address, header.key, header.length};
  const Region* region = authorise(window, (fetches ? Access::remote_read : Access::local_read) |
                                               (modifies ? Access::remote_write : Access::local_read));
  if (region == nullptr && header.length != 0) {
    send_status(peer, wire::Kind::atomic_reply, header.request, wire::Outcome::denied);
    return true;
  }

  if (region != nullptr) window.address = region->locate(window.address);
  std::array<std::byte, wire::max_reply_bytes> results;  // NOLINT(*-member-init): filled before it is read
  apply_atomic(datatype, op, header.run_bytes / atomic_element_bytes(datatype),
               memory_at(window.address + header.offset), payload.data(),
               is_comparison(op) ? payload.data() + header.run_bytes : nullptr,
               fetches ? results.data() : nullptr);
  if (header.offset + header.run_bytes == header.length) {
    if ((header.prefix.flags & wire::flag::has_data) != 0)
      report_remote_data(peer, FI_ATOMIC, window, header.data);
    Counter* counter = fetches ? bindings_.remote_reads : bindings_.remote_writes;
    if (counter != nullptr) counter->add(1);
    if (modifies && region != nullptr && region->counter != nullptr) region->counter->add(1);
  }
  send_control(peer, wire::Status{{wire::Kind::atomic_reply}, header.request, wire::Outcome::success},
               {results.data(), fetches ? header.run_bytes : 0});
  return true;
}

bool Protocol::on_atomic_reply(Peer& peer, const wire::Status& header, Bytes results) noexcept {
  Atomic* atomic = find_request(atomics_, peer, header.request);
  if (atomic == nullptr || atomic->in_flight == 0) return false;
  const size_t bytes = std::min(atomic->run_bytes, atomic->length - atomic->answered_bytes);
  const bool succeeded = header.outcome == wire::Outcome::success;
  if (results.size() != (succeeded && (atomic->flags & FI_READ) != 0 ? bytes : 0)) return false;
  if (!results.empty()) scatter(atomic->results.pieces(), atomic->answered_bytes, results.data(), bytes);
  if (!succeeded) atomic->outcome = header.outcome;
  atomic->answered_bytes += bytes;
  take_answer(peer);
  if (--atomic->in_flight == 0 && atomic->state == RequestState::awaiting_reply) {
    finish(*atomic, failure_of(atomic->outcome));
  }
  return true;
}

}  // namespace pinion
