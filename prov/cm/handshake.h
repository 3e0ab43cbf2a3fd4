// How FI_EP_MSG connections are made. Every endpoint, passive or not, is an engine with a port of its own,
// and they exchange these notices:
//
//   client                  listener             server
//     | ------ request -------> |                   |    FI_CONNREQ
//     | <- handover or reject - |                   |    fi_accept or fi_reject
//     | <----- hello ------------------------------ |    so that the server sees the client die
//     | ------ ready -----------------------------> |    FI_CONNECTED at the server
//     | <----- accept ----------------------------- |    FI_CONNECTED at the client
//     | <----- shutdown --------------------------> |    FI_SHUTDOWN
//
// The server is connected first, so that it never hears of a client's next request before that.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "engine/engine.h"

namespace pinion {

struct Notice {
  enum class Type : uint8_t { request = 1, reject, handover, hello, accept, ready, shutdown };

  Type type;
  uint64_t token;    // chosen by the client; tells this connection from a stranger's
  std::string data;  // the application's, or the server's socket address in a handover
};

// Connection data is cut to the limit, as fi_cm(3) allows.
std::string connection_data(const void* data, size_t length);

// Drives an engine, and passes on its notices once it is safe to call it.
class Handshake : public ProgressSource, private PeerObserver {
 public:
  bool progress() noexcept override;
  int wait_fd() override { return engine_->wait_fd(); }
  bool prepare_sleep() noexcept override { return inbox_.empty() && engine_->prepare_sleep(); }

 protected:
  ~Handshake() = default;

  [[nodiscard]] PeerObserver* observer() noexcept { return this; }
  // Null when the engine is gone.
  void drive(Engine* engine) noexcept { engine_ = engine; }
  // Makes `peer` the one entry of `peers_`, at index 0; empty leaves none.
  void talk_to(const std::optional<Address>& peer);
  // Throws Refusal.
  void send(const Notice& notice, fi_addr_t peer = 0);
  // The last word to someone else, who needs none if it has gone.
  void tell(const Address& client, const Notice& notice) noexcept;

  virtual void handle(const Address& from, const Notice& notice) = 0;
  virtual void handle_loss(const Address& peer, int error, const std::string& reason) = 0;

  AddressTable peers_;

 private:
  struct Arrival {
    Address peer;
    std::optional<int> loss;
    std::string bytes;  // the notice, or the reason for the loss
  };

  void on_notice(const Address& from, std::span<const std::byte> notice) noexcept override;
  void on_peer_gone(const Address& peer, int error, std::string_view reason) noexcept override;
  void deliver(const Arrival& arrival);

  Engine* engine_ = nullptr;
  std::deque<Arrival> inbox_;
};

}  // namespace pinion
