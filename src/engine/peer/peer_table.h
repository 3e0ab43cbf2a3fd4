// An endpoint's peers, by address and by index in the address table.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/address_table.h"
#include "engine/peer/peer.h"

namespace pinion {

class PeerTable {
 public:
  // `count` follows the number of peers. They belong to `member` unless they are attached to another.
  PeerTable(const AddressTable& addresses, Stat& count, Member* member = nullptr) noexcept
      : addresses_(&addresses), count_(count), member_(member) {}
  PeerTable(const PeerTable&) = delete;
  PeerTable& operator=(const PeerTable&) = delete;
  ~PeerTable();

  // Before the first peer. The source of each is then the one with its address in `sources`, which is the
  // table of a shared receive context and outlives this one.
  void take_sources_from(PeerTable& sources) noexcept { sources_ = &sources; }
  // Every peer gets the index that it has in the new table.
  void use_addresses(const AddressTable& addresses) noexcept;

  // Null if the index has not been used yet.
  [[nodiscard]] Peer* known(fi_addr_t index) const noexcept {
    return index < by_index_.size() ? by_index_[index] : nullptr;
  }
  // The same for an address that names a later context of a scalable endpoint.
  [[nodiscard]] Peer* known_context(fi_addr_t address) const noexcept {
    const auto [index, context] = addresses_->split(address);
    if (context - 1 >= later_contexts_.size()) return nullptr;
    const std::vector<Peer*>& by_index = later_contexts_[context - 1]->by_index;
    return index < by_index.size() ? by_index[index] : nullptr;
  }
  // Makes the peer if need be. Null, with `error` set, for a bad index or for lack of memory.
  [[nodiscard]] Peer* resolve(fi_addr_t index, int& error) noexcept;
  // The same for what a receive names, which is all of an endpoint's contexts.
  [[nodiscard]] Peer* resolve_source(fi_addr_t address, int& error) noexcept {
    return resolve(addresses_->split(address).index, error);
  }
  // The same for a peer that has dialled us, and may have no index.
  [[nodiscard]] Peer* find_or_add(const Address& address) noexcept;
  [[nodiscard]] Peer* find_or_add(const Address& address, uint16_t context) noexcept;

  // After a change to the address table. The first returns the peer at that address, if there is one. The
  // second returns a peer that has lost its last index.
  Peer* address_inserted(fi_addr_t index) noexcept;
  Peer* address_removed(fi_addr_t index) noexcept;

  // Makes it the peer of a connected endpoint, which calls it 0, or gives it back.
  static void attach(Peer& peer, Member& member) noexcept;
  void detach(Peer& peer) noexcept;
  [[nodiscard]] Peer* find(const Address& address) noexcept;

  // From now on, the messages of `peer` match the receives that name `source`, and carry its index. Call it
  // before the first of them. The caller has the scheduler watch `source`, so that a tick frees it.
  static void set_source(Peer& peer, Peer& source) noexcept {
    Peer* root = source.identity->source;
    ++root->identity.edit().followers;
    if (Peer* earlier = std::exchange(peer.identity.edit().source, root); earlier != &peer)
      --earlier->identity.edit().followers;
  }

  // Frees a peer that has no index and no connection, unless something still refers to it.
  void free_if_unused(Peer& peer) noexcept;

  template <class Visit>
  void for_each(Visit visit) {
    for (auto& entry : peers_) visit(entry.second);
    for (const auto& context : later_contexts_) {
      for (auto& entry : context->peers) visit(entry.second);
    }
  }

 private:
  using PeerMap = std::unordered_map<Address, Peer, AddressHash>;  // by identity

  // The peers that are one particular context of their endpoints. They are kept apart because a port may be
  // context 1 of one endpoint now, and another endpoint later.
  struct Context {
    PeerMap peers;
    std::vector<Peer*> by_index;
  };

  Peer* resolve_context(fi_addr_t address, int& error) noexcept;
  bool bind(Peer& peer, fi_addr_t index) noexcept;
  void leave_source(Peer& peer) noexcept;

  std::vector<Peer*> by_index_;
  PeerMap peers_;
  std::vector<std::unique_ptr<Context>> later_contexts_;  // from context 1 on
  const AddressTable* addresses_;
  Stat& count_;
  Member* member_;
  PeerTable* sources_ = nullptr;
};

}  // namespace pinion
