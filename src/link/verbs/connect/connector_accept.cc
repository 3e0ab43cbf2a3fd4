// The side that answers. A request proves little, since it may be a late copy of one that its sender has
// given up: it replaces nothing until it is confirmed.
#include <algorithm>

#include "base/os/system.h"
#include "link/verbs/connect/connector.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

std::string origin_of(rdma_cm_id& id) {
  const auto origin = Address::from_sockaddr(rdma_get_peer_addr(&id), sizeof(sockaddr_storage));
  return origin ? origin->text() : "an unknown address";
}

}  // namespace

void Connector::on_request(const CmEvent& event) noexcept {
  CmIdHandle id(event.id);
  std::optional<Refusal> refusal = Refusal::busy;
  try {
    refusal = answer_request(id, event);
  } catch (const std::bad_alloc&) {
    PINION_INFO("no memory to accept a connection");
  }
  if (refusal && id) send_rejection(*id, encode(*refusal));
}

std::optional<Refusal> Connector::answer_request(CmIdHandle& id, const CmEvent& event) {
  Hello hello;
  std::optional<Refusal> fault = decode_hello(event.private_data(), hello);
  if (!fault && hello.name.identity() == hello_.name.identity()) fault = Refusal::malformed;
  if (fault) {
    PINION_WARN("{} refused a connection from {}: {}", hello_.name.text(), origin_of(*id), describe(*fault));
    return fault;
  }
  if (!listener_) return Refusal::no_connection;
  if (hello.purpose == Purpose::messages) {
    return is_crossed(hello) ? Refusal::crossed : accept(id, hello, event.offered, nullptr);
  }
  Connection* parent = find_parent(hello);
  if (parent == nullptr) return Refusal::no_connection;
  if (Connection* previous = parent->partner) {
    if (static_cast<int32_t>(hello.serial - previous->remote.serial) <= 0) return Refusal::crossed;
    table_.erase(*previous);
  }
  return accept(id, hello, event.offered, parent);
}

bool Connector::is_crossed(const Hello& hello) noexcept {
  return std::ranges::any_of(table_.to_peer(hello.name), [&](const Connection& own) {
    if (own.phase == Phase::requested) return is_lower(hello_.name.facing(hello.name), hello.name);
    // It holds our connection already, and only our confirmation is missing.
    return own.phase == Phase::established && own.dialled && own.remote.incarnation == hello.incarnation &&
           own.serial == hello.related;
  });
}

Connection* Connector::find_parent(const Hello& hello) noexcept {
  ConnectionTable::PeerList& connections = table_.to_peer(hello.name);
  const auto found = std::ranges::find_if(connections, [&](const Connection& own) {
    return (own.phase == Phase::accepted || own.phase == Phase::established) &&
           own.remote.incarnation == hello.incarnation && own.remote.serial == hello.related;
  });
  return found == connections.end() ? nullptr : &*found;
}

std::optional<Refusal> Connector::accept(CmIdHandle& id, const Hello& hello, ReadDepths offered,
                                         Connection* parent) {
  Connection& connection = table_.create(hello.purpose, routes_.target_for(hello.name), false);
  connection.remote = hello;
  if (make_queue_pair(connection) != 0 ||
      send_acceptance(*id, *connection.qp.handle, agree_path(connection, offered), make_hello(connection)) !=
          0) {
    table_.erase(connection);
    return Refusal::busy;
  }
  id->context = &connection;
  connection.id = std::move(id);
  connection.began_ns = now_ns();
  if (parent != nullptr) {
    connection.partner = parent;
    parent->partner = &connection;
    table_.set_phase(connection, Phase::accepted);
    return std::nullopt;
  }
  receives_->post_spares(*connection.qp.handle, connection.receives);
  table_.set_phase(connection, Phase::accepted, connection.began_ns + retry_limit_ns());
  suspend_dials_to(connection.peer);
  announce(connection);
  return std::nullopt;
}

}  // namespace pinion::verbs
