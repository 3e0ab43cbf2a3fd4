// Gives up the connections of idle peers when a link is short of them. The next operation connects again.
#pragma once

#include "engine/connection/connections.h"

namespace pinion {

class IdlePeers {
 public:
  IdlePeers(PeerTable& peers, Connections& connections) noexcept : peers_(peers), connections_(connections) {}

  void tick(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;
  // Call at each tick while a receive waits for a peer whose connection was given up. Only a connection can
  // show that the peer has died, so this makes one after a while.
  void await(Peer& peer, uint64_t now) noexcept;

 private:
  void retire(const Link& link, Surplus surplus, uint64_t now) noexcept;

  PeerTable& peers_;
  Connections& connections_;
  uint64_t next_look_ns_ = 0;
};

}  // namespace pinion
