// Hands each packet, and each other report of a link, to the component that it is for.
#include "engine/engine.h"

namespace pinion {
namespace {

// Calls a component's handler with the packet's header and, if the handler takes one, its payload.
template <class Component, class Header, class... Payload>
bool handle(Component& component, bool (Component::*handler)(Peer&, const Header&, Payload...) noexcept,
            Peer& peer, wire::Bytes packet) noexcept {
  Header header{};
  return wire::take_header(packet, header) && (sizeof...(Payload) != 0 || packet.empty()) &&
         (component.*handler)(peer, header, Payload(packet)...);
}

bool begins_transfer(wire::Kind kind) noexcept {
  using enum wire::Kind;
  return kind == announce || kind == pull || kind == write_announce || kind == read || kind == credit_request;
}

}  // namespace

[[gnu::flatten]] void Engine::on_packet(Channel& channel, const std::byte* packet, size_t bytes) noexcept {
  auto* peer = static_cast<Peer*>(channel.owner);
  if (peer == nullptr || !peer->outbox->writable || closing_) [[unlikely]]
    return;
  wire::Bytes payload{packet, bytes};
  wire::Envelope header;  // NOLINT(*-member-init): filled next
  const bool eager = wire::take_header(payload, header) && header.prefix.kind == wire::Kind::eager;
  const bool valid = eager ? take_prefix(*peer, header.prefix) && receiver_.on_eager(*peer, header, payload)
                           : dispatch(*peer, {packet, bytes});
  if (!valid) [[unlikely]]
    connections_.fail_connection(*peer, {EPROTO, "it sent a packet that breaks the protocol"});
}

inline bool Engine::take_prefix(Peer& peer, const wire::Prefix& prefix) noexcept {
  if (prefix.credit != 0) flow_.on_credit(peer, prefix.credit);
  if (prefix.acks == 0) return true;
  Waker::note_answer(peer);
  return sender_.on_acks(peer, prefix.acks);
}

// False for a packet that breaks the protocol.
[[gnu::noinline]] bool Engine::dispatch(Peer& peer, wire::Bytes packet) noexcept {
  wire::Bytes rest = packet;
  wire::Prefix prefix{};
  if (!wire::take_header(rest, prefix) || !take_prefix(peer, prefix)) return false;
  const auto to = [&](auto& component, auto handler) { return handle(component, handler, peer, packet); };
  using enum wire::Kind;
  Waker::note_answer(peer);
  scheduler_.note_waiting(peer);
  if (helper_sees_ != nullptr && begins_transfer(prefix.kind))
    std::ignore = Outbox::try_send(peer, wire::Prefix{helped});
  // clang-format off
  switch (prefix.kind) {
    case eager:           return false;  // on_packet takes every well-formed one itself
    case first_segment:   return to(receiver_, &Receiver::on_first_segment);
    case segment:         return to(receiver_, &Receiver::on_segment);
    case announce:        return to(receiver_, &Receiver::on_announce);
    case matched:         return to(sender_, &Sender::on_matched);
    case recall:          return to(receiver_, &Receiver::on_recall);
    case pull:            return to(sources_, &Sources::on_pull);
    case release:         return to(sources_, &Sources::on_release);
    case done:            return to(sources_, &Sources::on_done);
    case offer:           return to(sinks_, &Sinks::on_offer);
    case share:           return to(sinks_, &Sinks::on_share);
    case data:            return to(sinks_, &Sinks::on_data);
    case abort:           return to(sinks_, &Sinks::on_abort);
    case write:           return to(target_, &RmaTarget::on_write);
    case write_announce:  return to(target_, &RmaTarget::on_write_announce);
    case read:            return to(target_, &RmaTarget::on_read);
    case accessed:        return to(target_, &RmaTarget::on_accessed);
    case atomic:          return to(target_, &RmaTarget::on_atomic);
    case flush:           return to(target_, &RmaTarget::on_flush);
    case key_query:       return to(target_, &RmaTarget::on_key_query);
    case key_answer:      return to(initiator_, &RmaInitiator::on_key_answer);
    case flushed:         return to(transmits_, &Transmits::on_flushed);
    case write_reply:     return to(initiator_, &RmaInitiator::on_write_reply);
    case atomic_reply:    return to(initiator_, &RmaInitiator::on_atomic_reply);
    case credit:          return rest.empty();
    case credit_request:  return to(flow_, &FlowControl::on_credit_request);
    case credit_recall:   return to(flow_, &FlowControl::on_credit_recall);
    case credit_returned: return to(flow_, &FlowControl::on_credit_returned);
    case notice:          return to(connections_, &Connections::on_notice);
    case retire:          return to(connections_, &Connections::on_retire);
    case keep:            return to(connections_, &Connections::on_keep);
    case helped:          return to(waker_, &Waker::on_helped);
    case goodbye:         return to(*this, &Engine::on_goodbye);
  }
  // clang-format on
  return false;
}

bool Engine::on_goodbye(Peer& peer, const wire::Amount& header) noexcept {
  // The peer may have taken a message and left before our adapter reported it sent.
  sender_.on_confirmed(peer, header.value - std::min(header.value, peer.sender->confirmed));
  connections_.on_goodbye(peer);
  return true;
}

void Engine::on_confirmed(Channel& channel, uint32_t packets) noexcept {
  auto* peer = static_cast<Peer*>(channel.owner);
  if (peer == nullptr) return;
  Waker::note_answer(*peer);
  sender_.on_confirmed(*peer, packets);
}

void Engine::on_transfer(Channel& channel, uint64_t token, int error) noexcept {
  if (closing_) return;
  if (channel.owner != nullptr) Waker::note_answer(*static_cast<Peer*>(channel.owner));
  if (token_kind(token) == RequestKind::sink) return sinks_.on_read_end(token, error);
  initiator_.on_direct_end(token, error);
}

}  // namespace pinion
