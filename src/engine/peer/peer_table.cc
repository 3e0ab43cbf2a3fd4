#include "engine/peer/peer_table.h"

#include <rdma/fi_errno.h>

namespace pinion {

PeerTable::~PeerTable() {
  if (sources_ != nullptr) for_each([this](Peer& peer) { leave_source(peer); });
}

void PeerTable::use_addresses(const AddressTable& addresses) noexcept {
  addresses_ = &addresses;
  by_index_.clear();
  for_each([this](Peer& peer) {
    peer.identity.edit().index = FI_ADDR_NOTAVAIL;
    if (const fi_addr_t index = addresses_->find(peer.identity->address); index != FI_ADDR_NOTAVAIL)
      bind(peer, index);
  });
}

Peer* PeerTable::find(const Address& address) noexcept {
  const auto entry = peers_.find(address.identity());
  return entry != peers_.end() ? &entry->second : nullptr;
}

void PeerTable::attach(Peer& peer, Member& member) noexcept {
  IdentityState& identity = peer.identity.edit();
  identity.member = &member;
  identity.index = 0;
  identity.removed = false;
}

void PeerTable::detach(Peer& peer) noexcept {
  IdentityState& identity = peer.identity.edit();
  identity.member = member_;
  identity.index = FI_ADDR_NOTAVAIL;
  identity.removed = true;
}

Peer* PeerTable::resolve(fi_addr_t index, int& error) noexcept {
  if (Peer* peer = known(index)) return peer;
  if (addresses_->split(index).context != 0) return resolve_context(index, error);
  const auto address = addresses_->at(index);
  Peer* peer = address ? find_or_add(*address) : nullptr;
  if (peer != nullptr && bind(*peer, index)) return peer;
  error = address ? FI_ENOMEM : FI_EINVAL;
  return nullptr;
}

Peer* PeerTable::find_or_add(const Address& address) noexcept {
  try {
    const auto [entry, added] = peers_.try_emplace(address.identity());
    Peer& peer = entry->second;
    if (!added) return &peer;
    peer.identity.edit().address = address;
    peer.identity.edit().member = member_;
    if (sources_ != nullptr) {
      Peer* source = sources_->find_or_add(address);
      if (source == nullptr) return peers_.erase(entry), nullptr;
      set_source(peer, *source);
    }
    count_.add();
    if (const fi_addr_t index = addresses_->find(address); index != FI_ADDR_NOTAVAIL) bind(peer, index);
    return &peer;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

Peer* PeerTable::resolve_context(fi_addr_t address, int& error) noexcept {
  if (Peer* peer = known_context(address)) return peer;
  const auto [index, context] = addresses_->split(address);
  const Peer* first = resolve(index, error);
  if (first == nullptr) return nullptr;
  Address own = first->identity->address;
  if (context >= max_contexts || own.port + context > UINT16_MAX) {
    error = FI_EINVAL;
    return nullptr;
  }
  own.port += context;
  Peer* peer = find_or_add(own, context);
  if (peer == nullptr) {
    error = FI_ENOMEM;
    return nullptr;
  }
  // Without memory, it is merely looked up again next time.
  std::vector<Peer*>& by_index = later_contexts_[context - 1]->by_index;
  const size_t needed = index + 1;
  if (needed <= by_index.size() || try_allocating([&] { by_index.resize(needed); })) by_index[index] = peer;
  return peer;
}

Peer* PeerTable::find_or_add(const Address& address, uint16_t context) noexcept {
  Address endpoint = address;
  endpoint.port -= context;
  Peer* first = find_or_add(endpoint);
  if (context == 0 || first == nullptr) return first;
  try {
    while (later_contexts_.size() < context) later_contexts_.push_back(std::make_unique<Context>());
    const auto [entry, added] = later_contexts_[context - 1]->peers.try_emplace(address.identity());
    Peer& peer = entry->second;
    if (!added) return &peer;
    peer.identity.edit().address = address;
    peer.identity.edit().member = member_;
    peer.identity.edit().first_context = first;
    ++first->identity.edit().followers;
    set_source(peer, *first);
    count_.add();
    return &peer;
  } catch (const std::bad_alloc&) {
    free_if_unused(*first);
    return nullptr;
  }
}

// After a failure, the first operation that names the index tries again.
bool PeerTable::bind(Peer& peer, fi_addr_t index) noexcept {
  if (index >= by_index_.size() && !try_allocating([&] { by_index_.resize(index + 1); })) return false;
  by_index_[index] = &peer;
  IdentityState& identity = peer.identity.edit();
  if (identity.index == FI_ADDR_NOTAVAIL) identity.index = index;
  identity.removed = false;
  return true;
}

Peer* PeerTable::address_inserted(fi_addr_t index) noexcept {
  const auto address = addresses_->at(index);
  Peer* peer = address ? find(*address) : nullptr;
  if (peer != nullptr) bind(*peer, index);
  return peer;
}

Peer* PeerTable::address_removed(fi_addr_t index) noexcept {
  Peer* peer = known(index);
  if (peer == nullptr) return nullptr;
  by_index_[index] = nullptr;
  for (const auto& context : later_contexts_) {
    if (index < context->by_index.size()) context->by_index[index] = nullptr;
  }
  IdentityState& identity = peer->identity.edit();
  if (identity.index != index) return nullptr;
  identity.index = FI_ADDR_NOTAVAIL;
  // The same address may have been inserted twice.
  const fi_addr_t twin = addresses_->find(identity.address);
  identity.removed = twin == FI_ADDR_NOTAVAIL || !bind(*peer, twin);
  return identity.removed ? peer : nullptr;
}

void PeerTable::leave_source(Peer& peer) noexcept {
  Peer& source = *peer.identity->source;
  if (&source == &peer) return;
  --source.identity.edit().followers;
  if (sources_ != nullptr) sources_->free_if_unused(source);
}

void PeerTable::free_if_unused(Peer& peer) noexcept {
  if (peer.connection->channel != nullptr ||
      peer.identity->first_context->identity->index != FI_ADDR_NOTAVAIL || peer.is_referenced())
    return;
  leave_source(peer);
  const uint16_t context = peer.context();
  if (context != 0) --peer.identity->first_context->identity.edit().followers;
  (context == 0 ? peers_ : later_contexts_[context - 1]->peers).erase(peer.identity->address.identity());
  count_.sub();
}

}  // namespace pinion
