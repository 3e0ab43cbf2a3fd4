// The side that answers. A request proves little, since it may be a late copy of one that its sender has
// given up: it replaces nothing until it is confirmed.
#include <algorithm>

#include "base/os/system.h"
#include "link/verbs/connect/connector.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

// Longer than the kernel repeats its reply.
constexpr uint64_t confirmation_ns = 120 * second_ns;
// An endpoint that is polled has several ticks in this time.
constexpr uint64_t unpolled_ns = 500 * millisecond_ns;

std::string origin_of(rdma_cm_id& id) {
  const auto origin = Address::from_sockaddr(rdma_get_peer_addr(&id), sizeof(sockaddr_storage));
  return origin ? origin->text() : "an unknown address";
}

}  // namespace

void Connector::on_request(const CmEvent& event) noexcept {
  CmIdHandle id(event.id);
  std::optional<Refusal> refusal = Refusal::busy;
  if (!try_allocating([&] { refusal = answer_request(id, event); }))
    PINION_INFO("no memory to accept a connection");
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
  const Rail* rail = rail_of(event.listener);
  // Only the home rail has the endpoint's name, and its regions' keys.
  const bool needs_home = hello.purpose == Purpose::messages || hello.purpose == Purpose::rma;
  if (rail == nullptr || rail->failure() != nullptr) return Refusal::busy;
  if (needs_home && rail->index != 0) return Refusal::no_connection;
  if (hello.purpose != Purpose::messages) {
    Connection* first = find_session(hello);
    if (first == nullptr) return Refusal::no_connection;
    return hello.purpose <= Purpose::replace ? answer_redial(id, event, hello, *first)
                                             : answer_lane(id, event, hello, *first);
  }
  if (is_closing_) return Refusal::no_connection;
  if (is_crossed(hello)) return Refusal::crossed;
  const Connection* accepted = accept(id, event, hello, nullptr);
  if (accepted == nullptr) return Refusal::busy;
  suspend_dials_to(accepted->peer);
  return std::nullopt;
}

// While this endpoint is not polled, the peer's sends may merely be waiting for receive buffers.
std::optional<Refusal> Connector::answer_redial(CmIdHandle& id, const CmEvent& event, const Hello& hello,
                                                const Connection& first) {
  mailbox_.request_poll();
  on_redial_();
  if (hello.purpose == Purpose::replace && now_ns() > ticked_ns_ + unpolled_ns) return Refusal::not_polling;
  return accept(id, event, hello, &first) != nullptr ? std::nullopt : std::optional(Refusal::busy);
}

// The lane's earlier queue pair goes first, so that no late write can land after one on the new.
std::optional<Refusal> Connector::answer_lane(CmIdHandle& id, const CmEvent& event, const Hello& hello,
                                              Connection& first) {
  uint32_t& key = first.served_lanes[hello.purpose == Purpose::rma ? 0 : 1 + rail_of(event.listener)->index];
  if (Connection* previous = table_.find_connected(key)) {
    if (!is_later(hello.serial, previous->remote.serial)) return Refusal::crossed;
    table_.erase(*previous);
  }
  const Connection* accepted = accept(id, event, hello, &first);
  if (accepted == nullptr) return Refusal::busy;
  key = accepted->key;
  return std::nullopt;
}

bool Connector::is_crossed(const Hello& hello) noexcept {
  return std::ranges::any_of(table_.to_peer(hello.name), [&](const Connection& own) {
    if (own.phase == Phase::requested) return is_lower(hello_.name.facing(hello.name), hello.name);
    // It holds our connection already, and only our confirmation is missing.
    return own.was_established && !own.session_ended && own.dialled &&
           own.remote.incarnation == hello.incarnation && own.serial == hello.related;
  });
}

Connection* Connector::find_session(const Hello& hello) noexcept {
  Connection* found = nullptr;
  for (Connection& own : table_.to_peer(hello.name)) {
    const bool is_its = own.phase >= Phase::accepted && own.remote.incarnation == hello.incarnation &&
                        own.remote.serial == hello.related;
    if (is_its && !own.session_ended && (found == nullptr || !found->was_established)) found = &own;
  }
  return found;
}

Connection* Connector::accept(CmIdHandle& id, const CmEvent& event, const Hello& hello,
                              const Connection* first) {
  Connection& connection =
      table_.create(hello.purpose, first != nullptr ? first->peer : routes_.target_for(hello.name), false);
  connection.first_key = first != nullptr ? first->key : 0;
  connection.rail = rail_of(event.listener);
  connection.remote = hello;
  if (make_queue_pair(connection) != 0 ||
      send_acceptance(*id, *connection.qp.handle, agree_path(connection, event.offered),
                      make_hello(connection)) != 0) {
    table_.erase(connection);
    mailbox_.request_poll();  // an endpoint that sleeps would never give up its idle peers
    return nullptr;
  }
  id->context = &connection;
  connection.id = std::move(id);
  connection.began_ns = now_ns();
  table_.set_phase(connection, Phase::accepted,
                   connection.serves_lane() ? 0 : connection.began_ns + confirmation_ns);
  if (connection.carries_packets())
    connection.rail->receives.post_spares(*connection.qp.handle, connection.receives);
  announce(connection);
  return &connection;
}

}  // namespace pinion::verbs
