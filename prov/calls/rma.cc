// The calls of fi_rma(3).
#include "prov/calls/call_buffers.h"
#include "prov/calls/transfer_shim.h"

namespace pinion {
namespace {

[[gnu::always_inline]] inline ssize_t post_rma(Endpoint& ep, const CallBuffers& local, fi_addr_t peer,
                                               uint64_t flags, uint64_t address, uint64_t key, uint64_t data,
                                               void* context) {
  if ((flags & FI_READ) != 0) flags &= ~(FI_INJECT | FI_REMOTE_CQ_DATA);
  if (const int error = local.check(flags)) return error;
  return post_on(ep, local,
                 RmaOperation{local.pieces, local.length, ep.destination(peer), flags, address, key, data,
                              context, local.descriptor});
}

template <uint64_t Kind, class Buffer>
ssize_t transfer(Endpoint& ep, Buffer* buffer, size_t length, void* descriptor, fi_addr_t peer,
                 uint64_t address, uint64_t key, void* context) {
  return post_rma(ep, {piece_of(buffer, length), descriptor}, peer, ep.transmit_flags() | Kind, address, key,
                  0, context);
}

template <uint64_t Kind>
ssize_t transfer_pieces(Endpoint& ep, const iovec* pieces, void** descriptors, size_t count, fi_addr_t peer,
                        uint64_t address, uint64_t key, void* context) {
  return post_rma(ep, {pieces, count, descriptors}, peer, ep.transmit_flags() | Kind, address, key, 0,
                  context);
}

template <uint64_t Kind>
ssize_t transfer_message(Endpoint& ep, const fi_msg_rma* message, uint64_t flags) {
  if (message == nullptr || message->rma_iov_count > 1) return -FI_EINVAL;
  if (message->rma_iov_count == 1 && message->rma_iov == nullptr) return -FI_EINVAL;
  if ((flags & unsupported_call_flags) != 0) return -FI_EBADFLAGS;
  const CallBuffers local(message->msg_iov, message->iov_count, message->desc);
  const fi_rma_iov remote = message->rma_iov_count == 1 ? *message->rma_iov : fi_rma_iov{};
  if (remote.len < local.length) return -FI_EINVAL;
  return post_rma(ep, local, message->addr, ep.transmit_flags(flags & transmit_call_flags) | Kind,
                  remote.addr, remote.key, message->data, message->context);
}

ssize_t write_data(Endpoint& ep, const void* buffer, size_t length, void* descriptor, uint64_t data,
                   fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
  return post_rma(ep, {piece_of(buffer, length), descriptor}, peer,
                  ep.transmit_flags() | FI_WRITE | FI_REMOTE_CQ_DATA, address, key, data, context);
}

// The default completion level still decides when the counter rises.
template <uint64_t Extra>
ssize_t inject_data(Endpoint& ep, const void* buffer, size_t length, uint64_t data, fi_addr_t peer,
                    uint64_t address, uint64_t key) {
  return post_rma(ep, {piece_of(buffer, length), nullptr}, peer,
                  (ep.transmit_flags() & completion_levels) | FI_WRITE | FI_INJECT | Extra, address, key,
                  data, nullptr);
}

ssize_t inject(Endpoint& ep, const void* buffer, size_t length, fi_addr_t peer, uint64_t address,
               uint64_t key) {
  return inject_data<0>(ep, buffer, length, 0, peer, address, key);
}

}  // namespace

fi_ops_rma rma_ops{.size = sizeof(fi_ops_rma),
                   .read = TransferShim<&transfer<FI_READ, void>>::call,
                   .readv = TransferShim<&transfer_pieces<FI_READ>>::call,
                   .readmsg = TransferShim<&transfer_message<FI_READ>>::call,
                   .write = TransferShim<&transfer<FI_WRITE, const void>>::call,
                   .writev = TransferShim<&transfer_pieces<FI_WRITE>>::call,
                   .writemsg = TransferShim<&transfer_message<FI_WRITE>>::call,
                   .inject = TransferShim<&inject>::call,
                   .writedata = TransferShim<&write_data>::call,
                   .injectdata = TransferShim<&inject_data<FI_REMOTE_CQ_DATA>>::call};

}  // namespace pinion
