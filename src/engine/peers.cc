#include <string>

#include "engine/protocol.h"

namespace pinion {

Peer* Protocol::resolve(fi_addr_t index, int& error) noexcept {
  if (Peer* peer = known_peer(index)) return peer;
  const Address* address = addresses_.at(index);
  if (address == nullptr) {
    error = FI_EINVAL;
    return nullptr;
  }
  try {
    Peer& peer = find_or_add_peer(*address);
    bind_index(peer, index);
    return &peer;
  } catch (const std::bad_alloc&) {
    error = FI_ENOMEM;
    return nullptr;
  }
}

Peer& Protocol::find_or_add_peer(const Address& address) {
  const auto [entry, added] = peers_.try_emplace(address.identity());
  Peer& peer = entry->second;
  if (added) {
    peer.address = address;
    stats_->peers.set(peers_.size());
    if (const fi_addr_t index = addresses_.find(address); index != FI_ADDR_NOTAVAIL) bind_index(peer, index);
  }
  return peer;
}

void Protocol::bind_index(Peer& peer, fi_addr_t index) {
  if (index >= by_index_.size()) by_index_.resize(index + 1);
  by_index_[index] = &peer;
  if (peer.index == FI_ADDR_NOTAVAIL) peer.index = index;
  peer.removed = false;
}

void Protocol::address_inserted(fi_addr_t index) noexcept {
  const Address* address = addresses_.at(index);
  if (address == nullptr) return;
  const auto entry = peers_.find(address->identity());
  if (entry == peers_.end()) return;
  entry->second.dead = false;
  try {
    bind_index(entry->second, index);
  } catch (const std::bad_alloc&) {
    // The first operation that names the peer binds it, or reports the lack of memory.
  }
}

void Protocol::address_removed(fi_addr_t index) noexcept {
  Peer* peer = known_peer(index);
  if (peer == nullptr) return;
  by_index_[index] = nullptr;
  if (peer->index != index) return;
  peer->index = FI_ADDR_NOTAVAIL;
  if (const fi_addr_t twin = addresses_.find(peer->address); twin != FI_ADDR_NOTAVAIL) {
    const bool dead = peer->dead;
    address_inserted(twin);
    peer->dead = dead;
    return;
  }
  peer->removed = true;
  watch(*peer);
  retire_if_idle(*peer);
  attend(*peer);
  serve_now();
}

void Protocol::dispose_if_unused(Peer& peer) noexcept {
  if (peer.index != FI_ADDR_NOTAVAIL || peer.is_awaited() || peer.held != 0) return;
  peers_.erase(peer.address.identity());
  stats_->peers.set(peers_.size());
}

std::string Protocol::describe(const Peer& peer) {
  std::string text = "peer " + peer.address.text();
  if (peer.index != FI_ADDR_NOTAVAIL) text += " (fi_addr " + std::to_string(peer.index) + ")";
  return text;
}

}  // namespace pinion
