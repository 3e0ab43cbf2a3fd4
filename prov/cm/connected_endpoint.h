// An FI_EP_MSG endpoint: a handshake and a single peer, on a port that it shares with others.
#pragma once

#include "prov/cm/connection_port.h"
#include "prov/cm/passive_endpoint.h"
#include "prov/objects/endpoint.h"

namespace pinion {

class ConnectedEndpoint final : public Endpoint, private ConnectionPort::Client {
 public:
  ConnectedEndpoint(Domain& domain, const fi_info& info, void* context);

  int control(int command, void* argument) override;

 private:
  enum class State : uint8_t {
    idle,
    requesting,   // a client that waits for the listener
    handed_over,  // a client that waits for the server
    accepting,    // a server that waits for the client
    connected,
    ended,
  };

  int connect(const void* address, const void* data, size_t length);
  int accept(const void* data, size_t length);
  int shutdown(uint64_t flags);
  int get_peer(void* address, size_t* length);
  int rename(void* address, size_t length);

  [[nodiscard]] ConnectionPort& port() const noexcept { return static_cast<ConnectionPort&>(*shared_port_); }
  void take_name(const Address& wanted) override;
  void enable_with_events();
  ProgressSource& start_engine(Bindings bindings) override;
  void on_stop() noexcept override;
  void release() override;
  void begin(State state, const Address& peer);
  void turn_to(const Address& peer);
  void send(Notice::Type type, const std::string& data = "");
  bool handle(const Address& from, const Notice& notice) override;
  void handle_loss(const Address& peer, int error, const std::string& reason) override;
  [[nodiscard]] bool is_peer(const Address& address) const noexcept;
  void establish(const Notice& last);
  void end();
  void fail(int error, int provider_error, const std::string& data);

  State state_ = State::idle;
  uint64_t token_ = 0;
  Address peer_name_;  // as fi_getpeer gives it, and with the connection's number
  std::string accept_data_;
  std::optional<Notice> early_notice_;  // from the client, before fi_accept
  bool attached_ = false;
  std::shared_ptr<ConnectionRequest> request_;
};

}  // namespace pinion
