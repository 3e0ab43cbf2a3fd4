// The notices that make FI_EP_MSG connections. docs/protocol.md has the sequence and the format.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "engine/engine.h"

namespace pinion {

struct Notice {
  enum class Type : uint8_t { request = 1, reject, handover, hello, accept, ready };

  Type type;
  uint64_t token;           // chosen by the client; tells this connection from a stranger's
  std::string data;         // the application's, or the server's socket address in a handover
  bool counts_rma = false;  // the sender wants a notice of each RMA operation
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
  // Returns 0 or a positive FI_E code. Throws bad_alloc.
  int send(const Address& peer, const Notice& notice);

  virtual void handle(const Address& from, const Notice& notice) = 0;
  virtual void handle_loss(const Address& peer, int error, const std::string& reason) = 0;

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
