// The port that a domain's FI_EP_MSG endpoints share. It passes each handshake message, and each report of a
// lost connection, to the endpoint that it is for.
#pragma once

#include <unordered_map>

#include "prov/cm/handshake.h"
#include "prov/objects/shared_port.h"

namespace pinion {

class ConnectionPort final : public SharedPort, private Handshake {
 public:
  class Client {
   public:
    // False if it has no use for that peer.
    virtual bool handle(const Address& from, const Notice& notice) = 0;
    virtual void handle_loss(const Address& peer, int error, const std::string& reason) = 0;

   protected:
    ~Client() = default;
  };

  // Under the domain's lock: the port that the domain has on that IP, or a new one if `wanted` has a port
  // number. Throws Error.
  static std::shared_ptr<SharedPort> find(Domain& domain, const Address& wanted);
  ConnectionPort(Domain& domain, const Address& wanted);
  ~ConnectionPort() override { stop(); }

  // The rest needs the port's lock.
  // For an Address::connection that we dial. Those of the connections that we accept are odd.
  [[nodiscard]] uint32_t new_connection_number() noexcept;
  // From now on `client` hears of the connection of `peer`. Throws Refusal if another does.
  void add(const Address& peer, Client& client);
  void remove(const Address& peer) noexcept;
  using Handshake::send;

 private:
  void handle(const Address& from, const Notice& notice) override;
  void handle_loss(const Address& peer, int error, const std::string& reason) override;

  std::unordered_map<Address, Client*, AddressHash> clients_;
  uint32_t last_number_;
};

}  // namespace pinion
