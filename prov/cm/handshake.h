// The notices that make and end FI_EP_MSG connections. Every endpoint, passive or not, is an engine with a
// port of its own. docs/protocol.md has the sequence and the format.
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

// Drives an engine. Its notices are queued and handled after its progress returns, since handlers call it.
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
  // Sends one notice to an address that is not our peer. A failure means that it has gone, and is ignored.
  void tell(const Address& client, const Notice& notice) noexcept;

  virtual void handle(const Address& from, const Notice& notice) = 0;
  virtual void handle_loss(const Address& peer, int error, const std::string& reason) = 0;

  AddressTable peers_;

 private:
  struct PeerEvent {
    Address peer;
    std::optional<int> loss;
    std::string bytes;  // the notice, or the reason for the loss
  };

  void on_notice(const Address& from, std::span<const std::byte> notice) noexcept override;
  void on_peer_gone(const Address& peer, int error, std::string_view reason) noexcept override;
  void deliver(const PeerEvent& event);

  Engine* engine_ = nullptr;
  std::deque<PeerEvent> inbox_;
};

}  // namespace pinion
