// The calls of fi_msg(3) and fi_tagged(3).
#include "prov/calls/call_buffers.h"
#include "prov/calls/transfer_shim.h"

namespace pinion {
namespace {

[[gnu::always_inline]] inline ssize_t post_send(Endpoint& ep, const CallBuffers& from, fi_addr_t peer,
                                                uint64_t flags, uint64_t tag, uint64_t data, void* context) {
  if (const int error = from.check(flags)) return error;
  return post_on(ep, from,
                 SendOperation{from.pieces, from.length, ep.destination(peer), flags, tag, data, context,
                               from.descriptor});
}

// fabtests' test of shared contexts posts receives with a length and no address on its connections, and then
// sends empty messages. Such a receive has no room, so any other message gives FI_ETRUNC.
[[gnu::cold]] ssize_t post_receive_without_buffer(Endpoint& ep, uint64_t flags, uint64_t tag, uint64_t ignore,
                                                  void* context) {
  if (!ep.domain().is_for_connections() || (flags & FI_MULTI_RECV) != 0) return -FI_EINVAL;
  return ep.post(ReceiveOperation{{}, 0, FI_ADDR_UNSPEC, flags, tag, ignore, context, 0});
}

[[gnu::always_inline]] inline ssize_t post_receive(Endpoint& ep, const CallBuffers& into, fi_addr_t peer,
                                                   uint64_t flags, uint64_t tag, uint64_t ignore,
                                                   void* context) {
  if (!into.valid || (into.pieces.size() != 1 && (flags & FI_MULTI_RECV) != 0)) [[unlikely]]
    return into.pieces.size() == 1 ? post_receive_without_buffer(ep, flags, tag, ignore, context)
                                   : -FI_EINVAL;
  return post_on(ep, into,
                 ReceiveOperation{into.pieces, into.length, ep.source(peer), flags, tag, ignore, context,
                                  into.descriptor});
}

// An untagged call is its tagged twin without the tag, so each pair shares a template.

template <uint64_t Kind>
[[gnu::always_inline]] inline ssize_t send_one(Endpoint& ep, const void* buffer, size_t length,
                                               void* descriptor, uint64_t data, fi_addr_t peer, uint64_t tag,
                                               void* context) {
  return post_send(ep, {piece_of(buffer, length), descriptor}, peer, ep.transmit_flags() | Kind, tag, data,
                   context);
}

[[gnu::noinline]] ssize_t inject_to_level(Endpoint& ep, const void* buffer, size_t length, uint64_t data,
                                          fi_addr_t peer, uint64_t tag, uint64_t kind) {
  return post_send(ep, {piece_of(buffer, length), nullptr}, peer, ep.inject_flags() | FI_INJECT | kind, tag,
                   data, nullptr);
}

template <uint64_t Kind>
[[gnu::always_inline]] inline ssize_t inject_one(Endpoint& ep, const void* buffer, size_t length,
                                                 uint64_t data, fi_addr_t peer, uint64_t tag) {
  if (ep.inject_flags() != 0) [[unlikely]]
    return inject_to_level(ep, buffer, length, data, peer, tag, Kind);
  return post_send(ep, {piece_of(buffer, length), nullptr}, peer, FI_INJECT | Kind, tag, data, nullptr);
}

template <uint64_t Kind>
ssize_t send_vector(Endpoint& ep, const iovec* pieces, void** descriptors, size_t count, fi_addr_t peer,
                    uint64_t tag, void* context) {
  return post_send(ep, {pieces, count, descriptors}, peer, ep.transmit_flags() | Kind, tag, 0, context);
}

template <class Message>
ssize_t send_message(Endpoint& ep, const Message* message, uint64_t flags) {
  if (message == nullptr) return -FI_EINVAL;
  if ((flags & unsupported_call_flags) != 0) return -FI_EBADFLAGS;
  flags = ep.transmit_flags(flags & transmit_call_flags);
  const CallBuffers from(message->msg_iov, message->iov_count, message->desc);
  if constexpr (std::is_same_v<Message, fi_msg_tagged>) {
    return post_send(ep, from, message->addr, flags | FI_TAGGED, message->tag, message->data,
                     message->context);
  } else {
    return post_send(ep, from, message->addr, flags | FI_MSG, 0, message->data, message->context);
  }
}

ssize_t send(Endpoint& ep, const void* buffer, size_t length, void* descriptor, fi_addr_t peer,
             void* context) {
  return send_one<FI_MSG>(ep, buffer, length, descriptor, 0, peer, 0, context);
}

ssize_t send_data(Endpoint& ep, const void* buffer, size_t length, void* descriptor, uint64_t data,
                  fi_addr_t peer, void* context) {
  return send_one<FI_MSG | FI_REMOTE_CQ_DATA>(ep, buffer, length, descriptor, data, peer, 0, context);
}

ssize_t send_pieces(Endpoint& ep, const iovec* pieces, void** descriptors, size_t count, fi_addr_t peer,
                    void* context) {
  return send_vector<FI_MSG>(ep, pieces, descriptors, count, peer, 0, context);
}

ssize_t inject(Endpoint& ep, const void* buffer, size_t length, fi_addr_t peer) {
  return inject_one<FI_MSG>(ep, buffer, length, 0, peer, 0);
}

ssize_t inject_data(Endpoint& ep, const void* buffer, size_t length, uint64_t data, fi_addr_t peer) {
  return inject_one<FI_MSG | FI_REMOTE_CQ_DATA>(ep, buffer, length, data, peer, 0);
}

ssize_t send_tagged(Endpoint& ep, const void* buffer, size_t length, void* descriptor, fi_addr_t peer,
                    uint64_t tag, void* context) {
  return send_one<FI_TAGGED>(ep, buffer, length, descriptor, 0, peer, tag, context);
}

ssize_t inject_tagged(Endpoint& ep, const void* buffer, size_t length, fi_addr_t peer, uint64_t tag) {
  return inject_one<FI_TAGGED>(ep, buffer, length, 0, peer, tag);
}

ssize_t receive(Endpoint& ep, void* buffer, size_t length, void* descriptor, fi_addr_t peer, void* context) {
  return post_receive(ep, {piece_of(buffer, length), descriptor}, peer, ep.receive_flags() | FI_MSG, 0, 0,
                      context);
}

ssize_t receive_pieces(Endpoint& ep, const iovec* pieces, void** descriptors, size_t count, fi_addr_t peer,
                       void* context) {
  return post_receive(ep, {pieces, count, descriptors}, peer, ep.receive_flags() | FI_MSG, 0, 0, context);
}

ssize_t receive_message(Endpoint& ep, const fi_msg* message, uint64_t flags) {
  if (message == nullptr) return -FI_EINVAL;
  if ((flags & (unsupported_call_flags | FI_PEEK | FI_CLAIM | FI_DISCARD)) != 0) return -FI_EBADFLAGS;
  return post_receive(ep, {message->msg_iov, message->iov_count, message->desc}, message->addr,
                      ep.receive_flags(flags & receive_op_flags) | FI_MSG, 0, 0, message->context);
}

// A default of FI_MULTI_RECV is for untagged receives.
uint64_t tagged_receive_flags(const Endpoint& ep) noexcept {
  return (ep.receive_flags() & FI_COMPLETION) | FI_TAGGED;
}

ssize_t receive_tagged(Endpoint& ep, void* buffer, size_t length, void* descriptor, fi_addr_t peer,
                       uint64_t tag, uint64_t ignore, void* context) {
  return post_receive(ep, {piece_of(buffer, length), descriptor}, peer, tagged_receive_flags(ep), tag, ignore,
                      context);
}

ssize_t receive_tagged_pieces(Endpoint& ep, const iovec* pieces, void** descriptors, size_t count,
                              fi_addr_t peer, uint64_t tag, uint64_t ignore, void* context) {
  return post_receive(ep, {pieces, count, descriptors}, peer, tagged_receive_flags(ep), tag, ignore, context);
}

ssize_t receive_tagged_message(Endpoint& ep, const fi_msg_tagged* message, uint64_t flags) {
  constexpr uint64_t probing = FI_PEEK | FI_CLAIM | FI_DISCARD;
  if (message == nullptr) return -FI_EINVAL;
  if ((flags & (unsupported_call_flags | FI_MULTI_RECV)) != 0) return -FI_EBADFLAGS;
  if ((flags & probing) == FI_DISCARD || (flags & probing) == probing) return -FI_EBADFLAGS;
  if ((flags & FI_CLAIM) != 0 && message->context == nullptr) return -FI_EINVAL;
  // These place no data, and their buffers may be left unset.
  const size_t count = (flags & (FI_PEEK | FI_DISCARD)) != 0 ? 0 : message->iov_count;
  return post_receive(ep, {message->msg_iov, count, message->desc}, message->addr,
                      ep.receive_flags(flags & (FI_COMPLETION | probing)) | FI_TAGGED, message->tag,
                      message->ignore, message->context);
}

}  // namespace

fi_ops_msg message_ops{.size = sizeof(fi_ops_msg),
                       .recv = TransferShim<&receive>::call,
                       .recvv = TransferShim<&receive_pieces>::call,
                       .recvmsg = TransferShim<&receive_message>::call,
                       .send = TransferShim<&send>::call,
                       .sendv = TransferShim<&send_pieces>::call,
                       .sendmsg = TransferShim<&send_message<fi_msg>>::call,
                       .inject = TransferShim<&inject>::call,
                       .senddata = TransferShim<&send_data>::call,
                       .injectdata = TransferShim<&inject_data>::call};

fi_ops_tagged tagged_ops{.size = sizeof(fi_ops_tagged),
                         .recv = TransferShim<&receive_tagged>::call,
                         .recvv = TransferShim<&receive_tagged_pieces>::call,
                         .recvmsg = TransferShim<&receive_tagged_message>::call,
                         .send = TransferShim<&send_tagged>::call,
                         .sendv = TransferShim<&send_vector<FI_TAGGED>>::call,
                         .sendmsg = TransferShim<&send_message<fi_msg_tagged>>::call,
                         .inject = TransferShim<&inject_tagged>::call,
                         .senddata = TransferShim<&send_one<FI_TAGGED | FI_REMOTE_CQ_DATA>>::call,
                         .injectdata = TransferShim<&inject_one<FI_TAGGED | FI_REMOTE_CQ_DATA>>::call};

}  // namespace pinion
