// An endpoint's peers, by address and by index in the address table.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "core/address_table.h"
#include "engine/peer/peer.h"

namespace pinion {

class PeerTable {
 public:
  // `count` follows the number of peers.
  PeerTable(const AddressTable& addresses, Stat& count) noexcept : addresses_(addresses), count_(count) {}

  // Null if the index has not been used yet.
  [[nodiscard]] Peer* known(fi_addr_t index) const noexcept {
    return index < by_index_.size() ? by_index_[index] : nullptr;
  }
  // Makes the peer if need be. Null, with `error` set, for a bad index or for lack of memory.
  [[nodiscard]] Peer* resolve(fi_addr_t index, int& error) noexcept;
  // The same for a peer that has dialled us, and may have no index.
  [[nodiscard]] Peer* find_or_add(const Address& address) noexcept;

  // After a change to the address table. The first returns the peer at that address, if there is one. The
  // second returns a peer that has lost its last index.
  Peer* address_inserted(fi_addr_t index) noexcept;
  Peer* address_removed(fi_addr_t index) noexcept;

  // From now on, the messages of `peer` match the receives that name `source`, and carry its index. Call it
  // once, before the first of them. The caller has the scheduler watch `source`, so that a tick frees it.
  static void set_source(Peer& peer, Peer& source) noexcept {
    peer.identity.edit().source = &source;
    ++source.identity.edit().followers;
  }

  // Frees a peer that has no index and no connection, unless something still refers to it.
  void free_if_unused(Peer& peer) noexcept;

  template <class Visit>
  void for_each(Visit visit) {
    for (auto& entry : peers_) visit(entry.second);
  }

 private:
  bool bind(Peer& peer, fi_addr_t index) noexcept;

  std::vector<Peer*> by_index_;
  std::unordered_map<Address, Peer, AddressHash> peers_;  // by identity
  const AddressTable& addresses_;
  Stat& count_;
};

}  // namespace pinion
