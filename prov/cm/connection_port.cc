#include "prov/cm/connection_port.h"

#include "base/os/system.h"
#include "prov/objects/domain.h"

namespace pinion {
namespace {

// A number that we chose is unique, and stays while the listener hands the connection over to its server.
Address key_of(const Address& peer) noexcept {
  return peer.connection % 2 == 0 ? Address{.connection = peer.connection} : peer.identity();
}

}  // namespace

std::shared_ptr<SharedPort> ConnectionPort::find(Domain& domain, const Address& wanted) {
  const auto open = [&] { return std::make_shared<ConnectionPort>(domain, wanted); };
  if (wanted.port != 0) return open();
  return domain.shared_ports().find({domain.nic().source_for(wanted)}, open);
}

// The numbers start at random, since a server may still hold endpoints of an earlier process on this port.
ConnectionPort::ConnectionPort(Domain& domain, const Address& wanted)
    : SharedPort(domain), last_number_(static_cast<uint32_t>(random_u64()) * 2) {
  try {
    open(domain.nic().open_links(wanted), observer());
    drive(&engine());
    start(*this);
  } catch (...) {
    stop();
    throw;
  }
}

uint32_t ConnectionPort::new_connection_number() noexcept {
  do {
    last_number_ += 2;
  } while (last_number_ == 0 || clients_.contains({.connection = last_number_}));
  return last_number_;
}

void ConnectionPort::add(const Address& peer, Client& client) {
  require(clients_.try_emplace(key_of(peer), &client).second, FI_EADDRINUSE,
          "another endpoint has that connection");
}

void ConnectionPort::remove(const Address& peer) noexcept { clients_.erase(key_of(peer)); }

void ConnectionPort::handle(const Address& from, const Notice& notice) {
  const auto client = clients_.find(key_of(from));
  if (client == clients_.end() || !client->second->handle(from, notice)) engine().hang_up(from);
}

void ConnectionPort::handle_loss(const Address& peer, int error, const std::string& reason) {
  if (const auto client = clients_.find(key_of(peer)); client != clients_.end())
    client->second->handle_loss(peer, error, reason);
}

}  // namespace pinion
