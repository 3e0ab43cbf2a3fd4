#include "engine/protocol.h"

namespace pinion {

template <class Header>
bool Protocol::handle(bool (Protocol::*handler)(Peer&, const Header&, Bytes) noexcept, Peer& peer,
                      Bytes packet) noexcept {
  Header header{};
  return wire::take_header(packet, header) && (this->*handler)(peer, header, packet);
}

template <class Header>
bool Protocol::handle(bool (Protocol::*handler)(Peer&, const Header&) noexcept, Peer& peer,
                      Bytes packet) noexcept {
  Header header{};
  return wire::take_header(packet, header) && packet.empty() && (this->*handler)(peer, header);
}

bool Protocol::dispatch(Peer& peer, wire::Kind kind, Bytes packet) noexcept {
  using wire::Kind;
  switch (kind) {
    case Kind::first_segment:
      return handle(&Protocol::on_first_segment, peer, packet);
    case Kind::segment:
      return handle(&Protocol::on_segment, peer, packet);
    case Kind::announce:
      return handle(&Protocol::on_announce, peer, packet);
    case Kind::pull:
      return handle(&Protocol::on_pull, peer, packet);
    case Kind::offer:
      return handle(&Protocol::on_offer, peer, packet);
    case Kind::release:
      return handle(&Protocol::on_release, peer, packet);
    case Kind::data:
      return handle(&Protocol::on_data, peer, packet);
    case Kind::done:
      return handle(&Protocol::on_done, peer, packet);
    case Kind::abort:
      return handle(&Protocol::on_abort, peer, packet);
    case Kind::write:
      return handle(&Protocol::on_write, peer, packet);
    case Kind::write_reply:
      return handle(&Protocol::on_write_reply, peer, packet);
    case Kind::write_announce:
      return handle(&Protocol::on_write_announce, peer, packet);
    case Kind::read:
      return handle(&Protocol::on_read, peer, packet);
    case Kind::accessed:
      return handle(&Protocol::on_accessed, peer, packet);
    case Kind::atomic:
      return handle(&Protocol::on_atomic, peer, packet);
    case Kind::atomic_reply:
      return handle(&Protocol::on_atomic_reply, peer, packet);
    case Kind::credit:
      return packet.size() == sizeof(wire::Prefix);
    case Kind::credit_request:
      return handle(&Protocol::on_credit_request, peer, packet);
    case Kind::credit_recall:
      return handle(&Protocol::on_credit_recall, peer, packet);
    case Kind::credit_returned:
      return handle(&Protocol::on_credit_returned, peer, packet);
    case Kind::notice:
      return handle(&Protocol::on_notice, peer, packet);
    case Kind::retire:
      return handle(&Protocol::on_retire, peer, packet);
    case Kind::keep:
      return handle(&Protocol::on_keep, peer, packet);
    case Kind::goodbye:
      return handle(&Protocol::on_goodbye, peer, packet);
    case Kind::eager:
      break;  // on_packet takes every well-formed one itself
  }
  return false;
}

void Protocol::add_to_backlog(Peer& peer, Bytes header, Bytes payload) noexcept {
  if (!peer.backlog.push(header, payload))
    return condemn(peer, FI_ENOMEM, "too many replies to it are waiting");
  attend(peer);
}

bool Protocol::flush_backlog(Peer& peer) noexcept {
  while (!peer.backlog.empty()) {
    const Bytes waiting = peer.backlog.front();
    std::byte* packet = peer.channel->reserve(waiting.size());
    if (packet == nullptr) return false;
    std::memcpy(packet, waiting.data(), waiting.size());
    peer.channel->commit(waiting.size(), {});
    peer.backlog.pop();
  }
  return true;
}

}  // namespace pinion
