// The calls of fi_atomic(3).
#include "engine/rma/atomic_ops.h"
#include "prov/calls/call_buffers.h"
#include "prov/calls/transfer_shim.h"

namespace pinion {
namespace {

struct Elements {
  const fi_ioc* pieces = nullptr;
  size_t count = 0;
  void** descriptors = nullptr;
};

// What every form of the call has.
struct Target {
  fi_addr_t peer;
  uint64_t address;
  uint64_t key;
  fi_datatype datatype;
  fi_op op;
  void* context;
  uint64_t data = 0;
  size_t count = SIZE_MAX;
};

struct AtomicCall {
  AtomicForm form;
  Target target;
  Elements operands;
  Elements compares;
  Elements results;
};

using Pieces = std::array<iovec, max_iov_count>;

// Elements, measured in bytes as the engine wants them. The result points into `room`.
CallBuffers in_bytes(Elements elements, size_t element_bytes, Pieces& room) noexcept {
  if (elements.pieces == nullptr) return {nullptr, elements.count, nullptr};
  for (size_t i = 0; i < std::min(elements.count, room.size()); ++i) {
    const fi_ioc& piece = elements.pieces[i];
    // Enough to be refused as too long, and too little to overflow.
    room[i] = {piece.addr, std::min(piece.count, max_atomic_bytes + 1) * element_bytes};
  }
  return {room.data(), elements.count, elements.descriptors};
}

ssize_t post_atomic(Endpoint& ep, const AtomicCall& call, uint64_t flags) {
  const Target& target = call.target;
  if (!atomic_supported(target.datatype, target.op, call.form)) return -FI_EOPNOTSUPP;
  const size_t element_bytes = atomic_element_bytes(target.datatype);
  const bool reads_only = target.op == FI_ATOMIC_READ;
  const bool fetches = call.form != AtomicForm::base;
  std::array<Pieces, 3> room;
  const CallBuffers operands = in_bytes(reads_only ? Elements{} : call.operands, element_bytes, room[0]);
  const CallBuffers compares = in_bytes(call.compares, element_bytes, room[1]);
  const CallBuffers results = in_bytes(call.results, element_bytes, room[2]);
  const size_t length = reads_only ? results.length : operands.length;
  if (!operands.valid || !compares.valid || !results.valid) return -FI_EINVAL;
  if (length > ((flags & FI_INJECT) != 0 && !reads_only ? max_inject_bytes : max_atomic_bytes))
    return -FI_EMSGSIZE;
  if ((fetches && results.length != length) ||
      (call.form == AtomicForm::compare && compares.length != length) ||
      target.count < length / element_bytes) {
    return -FI_EINVAL;
  }
  if (reads_only) flags &= ~FI_INJECT;
  AtomicOperation operation{operands.pieces,
                            compares.pieces,
                            results.pieces,
                            length,
                            ep.destination(target.peer),
                            flags | (fetches ? FI_READ : FI_WRITE),
                            target.address,
                            target.key,
                            target.datatype,
                            target.op,
                            target.data,
                            target.context};
  const DeviceMemory& memory = ep.domain().device_memory();
  if (memory.may_hold(operands.any_descriptor | compares.any_descriptor | results.any_descriptor))
      [[unlikely]] {
    const RegionTable& regions = ep.domain().regions();
    int error = memory.classify(regions, operation.operands, call.operands.descriptors);
    if (error == 0) error = memory.classify(regions, operation.compares, call.compares.descriptors);
    if (error == 0) error = memory.classify(regions, operation.results, call.results.descriptors);
    if (error != 0) return error;
  }
  return ep.post(operation);
}

ssize_t post_message(Endpoint& ep, AtomicForm form, const fi_msg_atomic* message, Elements compares,
                     Elements results, uint64_t flags) {
  if (message == nullptr || message->rma_iov == nullptr || message->rma_iov_count != 1) return -FI_EINVAL;
  if ((flags & unsupported_call_flags) != 0) return -FI_EBADFLAGS;
  const fi_rma_ioc& remote = *message->rma_iov;
  const Target target{message->addr, remote.addr,      remote.key,    message->datatype,
                      message->op,   message->context, message->data, remote.count};
  const Elements operands{message->msg_iov, message->iov_count, message->desc};
  return post_atomic(ep, {form, target, operands, compares, results},
                     ep.transmit_flags(flags & transmit_call_flags));
}

fi_ioc elements_at(const void* buffer, size_t count) noexcept { return {const_cast<void*>(buffer), count}; }

ssize_t update_pieces(Endpoint& ep, const fi_ioc* operands, void** operand_descriptors, size_t count,
                      fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype datatype, fi_op op,
                      void* context) {
  const AtomicCall call{
      AtomicForm::base, {peer, address, key, datatype, op, context}, {operands, count, operand_descriptors}};
  return post_atomic(ep, call, ep.transmit_flags());
}

ssize_t update(Endpoint& ep, const void* buffer, size_t count, void* descriptor, fi_addr_t peer,
               uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
  const fi_ioc operands = elements_at(buffer, count);
  return update_pieces(ep, &operands, &descriptor, 1, peer, address, key, datatype, op, context);
}

ssize_t update_message(Endpoint& ep, const fi_msg_atomic* message, uint64_t flags) {
  return post_message(ep, AtomicForm::base, message, {}, {}, flags);
}

ssize_t inject(Endpoint& ep, const void* buffer, size_t count, fi_addr_t peer, uint64_t address, uint64_t key,
               fi_datatype datatype, fi_op op) {
  const fi_ioc operands = elements_at(buffer, count);
  const AtomicCall call{AtomicForm::base, {peer, address, key, datatype, op, nullptr}, {&operands, 1}};
  return post_atomic(ep, call, (ep.transmit_flags() & completion_levels) | FI_INJECT);
}

ssize_t fetch_pieces(Endpoint& ep, const fi_ioc* operands, void** operand_descriptors, size_t count,
                     fi_ioc* results, void** result_descriptors, size_t result_count, fi_addr_t peer,
                     uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
  const AtomicCall call{AtomicForm::fetch,
                        {peer, address, key, datatype, op, context},
                        {operands, count, operand_descriptors},
                        {},
                        {results, result_count, result_descriptors}};
  return post_atomic(ep, call, ep.transmit_flags());
}

ssize_t fetch(Endpoint& ep, const void* buffer, size_t count, void* descriptor, void* result,
              void* result_descriptor, fi_addr_t peer, uint64_t address, uint64_t key, fi_datatype datatype,
              fi_op op, void* context) {
  const fi_ioc operands = elements_at(buffer, count);
  fi_ioc results = elements_at(result, count);
  return fetch_pieces(ep, &operands, &descriptor, 1, &results, &result_descriptor, 1, peer, address, key,
                      datatype, op, context);
}

ssize_t fetch_message(Endpoint& ep, const fi_msg_atomic* message, fi_ioc* results, void** result_descriptors,
                      size_t result_count, uint64_t flags) {
  return post_message(ep, AtomicForm::fetch, message, {}, {results, result_count, result_descriptors}, flags);
}

ssize_t compare_pieces(Endpoint& ep, const fi_ioc* operands, void** operand_descriptors, size_t count,
                       const fi_ioc* compares, void** compare_descriptors, size_t compare_count,
                       fi_ioc* results, void** result_descriptors, size_t result_count, fi_addr_t peer,
                       uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
  const AtomicCall call{AtomicForm::compare,
                        {peer, address, key, datatype, op, context},
                        {operands, count, operand_descriptors},
                        {compares, compare_count, compare_descriptors},
                        {results, result_count, result_descriptors}};
  return post_atomic(ep, call, ep.transmit_flags());
}

ssize_t compare(Endpoint& ep, const void* buffer, size_t count, void* descriptor, const void* compared,
                void* compare_descriptor, void* result, void* result_descriptor, fi_addr_t peer,
                uint64_t address, uint64_t key, fi_datatype datatype, fi_op op, void* context) {
  const fi_ioc operands = elements_at(buffer, count);
  const fi_ioc compares = elements_at(compared, count);
  fi_ioc results = elements_at(result, count);
  return compare_pieces(ep, &operands, &descriptor, 1, &compares, &compare_descriptor, 1, &results,
                        &result_descriptor, 1, peer, address, key, datatype, op, context);
}

ssize_t compare_message(Endpoint& ep, const fi_msg_atomic* message, const fi_ioc* compares,
                        void** compare_descriptors, size_t compare_count, fi_ioc* results,
                        void** result_descriptors, size_t result_count, uint64_t flags) {
  return post_message(ep, AtomicForm::compare, message, {compares, compare_count, compare_descriptors},
                      {results, result_count, result_descriptors}, flags);
}

int count_limit(AtomicForm form, fi_datatype datatype, fi_op op, size_t* count) noexcept {
  if (!atomic_supported(datatype, op, form)) return -FI_EOPNOTSUPP;
  if (count != nullptr) *count = max_atomic_bytes / atomic_element_bytes(datatype);
  return 0;
}

template <AtomicForm Form>
int valid(fid_ep* /*ep*/, fi_datatype datatype, fi_op op, size_t* count) noexcept {
  return count_limit(Form, datatype, op, count);
}

}  // namespace

int query_atomic(Domain& /*domain*/, fi_datatype datatype, fi_op op, fi_atomic_attr* attributes,
                 uint64_t flags) {
  if ((flags & FI_TAGGED) != 0) return -FI_EOPNOTSUPP;
  if (flags != 0 && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC) return -FI_EBADFLAGS;
  AtomicForm form = AtomicForm::base;
  if (flags != 0) form = flags == FI_FETCH_ATOMIC ? AtomicForm::fetch : AtomicForm::compare;
  size_t count = 0;
  if (const int error = count_limit(form, datatype, op, &count)) return error;
  if (attributes != nullptr) *attributes = {.count = count, .size = atomic_element_bytes(datatype)};
  return 0;
}

fi_ops_atomic atomic_ops{.size = sizeof(fi_ops_atomic),
                         .write = TransferShim<&update>::call,
                         .writev = TransferShim<&update_pieces>::call,
                         .writemsg = TransferShim<&update_message>::call,
                         .inject = TransferShim<&inject>::call,
                         .readwrite = TransferShim<&fetch>::call,
                         .readwritev = TransferShim<&fetch_pieces>::call,
                         .readwritemsg = TransferShim<&fetch_message>::call,
                         .compwrite = TransferShim<&compare>::call,
                         .compwritev = TransferShim<&compare_pieces>::call,
                         .compwritemsg = TransferShim<&compare_message>::call,
                         .writevalid = valid<AtomicForm::base>,
                         .readwritevalid = valid<AtomicForm::fetch>,
                         .compwritevalid = valid<AtomicForm::compare>};

}  // namespace pinion
