// A connector's connections: by key, by peer, and by what they wait for. It belongs to the connector's lock.
#pragma once

#include <unordered_map>

#include "link/verbs/connect/connection.h"
#include "link/verbs/connect/stranded_ids.h"

namespace pinion::verbs {

class ConnectionTable {
 public:
  using PeerList = List<Connection, &Connection::peer_hook>;
  using PhaseList = List<Connection, &Connection::phase_hook>;

  // Throws bad_alloc.
  Connection& create(Purpose purpose, const Address& peer, bool dialled);
  void erase(Connection& connection) noexcept;
  void clear() noexcept {
    by_key_.clear();
    stranded_.clear();
  }
  void release_id(Connection& connection) noexcept { stranded_.release(connection); }
  void retry_releases() noexcept { stranded_.retry(); }
  // With `due_ns`, the connection is among timed() until its next phase.
  void set_phase(Connection& connection, Phase phase, uint64_t due_ns = 0) noexcept;

  // Null unless it has a queue pair that the peer knows of.
  [[nodiscard]] Connection* find_connected(uint32_t key) noexcept;
  // The connections that have begun sessions, or are to, oldest first.
  [[nodiscard]] PeerList& to_peer(const Address& peer) noexcept;
  // The oldest queued dial of a rail that has few enough handshakes in flight.
  [[nodiscard]] Connection* next_dial() noexcept;
  [[nodiscard]] PhaseList& timed() noexcept { return timed_; }
  [[nodiscard]] bool needs_tick() const noexcept { return !timed_.empty() || !stranded_.empty(); }
  // `visit` may erase the connection that it is given, if that serves a lane.
  void for_each(auto visit) noexcept {
    for (auto next = by_key_.begin(); next != by_key_.end();) visit((next++)->second);
  }

 private:
  static constexpr uint32_t max_handshakes = 64;

  // For each rail, so that dials into a dead one do not hold up the others. Knocks have their own, so that
  // dials to stopped processes do not hold up the proof that they live.
  struct DialQueue {
    PhaseList queued;
    uint32_t handshakes = 0;  // dials that are resolving, or await their reply
  };

  [[nodiscard]] DialQueue& queue_of(const Connection& dial) noexcept {
    return dials_[2 * dial.rail->index + (dial.purpose == Purpose::knock ? 1 : 0)];
  }

  std::unordered_map<Address, PeerList, AddressHash> by_peer_;
  PeerList none_;
  std::array<DialQueue, 2 * max_rails> dials_;
  PhaseList timed_;
  std::unordered_map<uint32_t, Connection> by_key_;
  uint32_t last_key_ = 0;
  StrandedIds stranded_;
};

}  // namespace pinion::verbs
