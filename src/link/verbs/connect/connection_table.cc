// Keeps the indexes and the count of handshakes in step with the connections.
#include "link/verbs/connect/connection_table.h"

namespace pinion::verbs {

Connection& ConnectionTable::create(Purpose purpose, const Address& peer, bool dialled) {
  PeerList* siblings = purpose == Purpose::messages ? &by_peer_[peer.identity()] : nullptr;
  while (++last_key_ == 0 || by_key_.contains(last_key_)) {
  }
  Connection& connection = by_key_[last_key_];
  connection.key = last_key_;
  connection.purpose = purpose;
  connection.dialled = dialled;
  connection.peer = peer;
  if (siblings != nullptr) siblings->push_back(connection);
  return connection;
}

void ConnectionTable::erase(Connection& connection) noexcept {
  // The queue pair goes first, so that nothing lands after the peer has heard of the end.
  connection.qp = {};
  release_id(connection);
  set_phase(connection, Phase::ended);
  const auto siblings = by_peer_.find(connection.peer.identity());
  by_key_.erase(uint32_t{connection.key});
  if (siblings != by_peer_.end() && siblings->second.empty()) by_peer_.erase(siblings);
}

Connection* ConnectionTable::find_connected(uint32_t key) noexcept {
  const auto found = by_key_.find(key);
  return found == by_key_.end() || found->second.phase < Phase::accepted || !found->second.qp.handle
             ? nullptr
             : &found->second;
}

Connection* ConnectionTable::next_dial() noexcept {
  for (DialQueue& rail : dials_) {
    if (rail.handshakes < max_handshakes && !rail.queued.empty()) return &rail.queued.front();
  }
  return nullptr;
}

ConnectionTable::PeerList& ConnectionTable::to_peer(const Address& peer) noexcept {
  const auto found = by_peer_.find(peer.identity());
  return found == by_peer_.end() ? none_ : found->second;
}

void ConnectionTable::set_phase(Connection& connection, Phase phase, uint64_t due_ns) noexcept {
  if (connection.has_turn) --queue_of(connection).handshakes;
  connection.phase = phase;
  // Dials to stopped processes must not hold up the others.
  connection.has_turn = connection.is_handshaking() && !connection.node_answers;
  if (connection.has_turn) ++queue_of(connection).handshakes;
  connection.due_ns = due_ns;
  connection.phase_hook.unlink();
  if (phase == Phase::queued) queue_of(connection).queued.push_back(connection);
  if (due_ns != 0) timed_.push_back(connection);
}

}  // namespace pinion::verbs
