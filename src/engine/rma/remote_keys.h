// What an initiator remembers of its peers' keys, where a key does not itself say how the adapter reaches its
// region. The table is bounded: a key that has been pushed out is asked for again.
#pragma once

#include <map>
#include <utility>

#include "engine/peer/peer.h"

namespace pinion {

class RemoteKeys {
 public:
  static constexpr size_t capacity = 32768;

  struct Entry {
    wire::KeyAnswer answer{};
    uint64_t answered_ns = 0;
    bool awaited = true;

    // Whether the adapter can make the whole access.
    [[nodiscard]] bool covers(const Rma& rma) const noexcept {
      const auto right =
          rma.kind == RequestKind::read ? wire::KeyAnswer::readable : wire::KeyAnswer::writable;
      const uint64_t offset = rma.address - answer.region.address;
      return !awaited && (answer.bits & right) != 0 && offset <= answer.region.length &&
             rma.length <= answer.region.length - offset;
    }
  };

  [[nodiscard]] Entry* find(const Peer& peer, uint64_t key) noexcept {
    const auto found = entries_.find(name_of(peer, key));
    return found != entries_.end() ? &found->second : nullptr;
  }

  // A new entry that awaits its answer, or null if there is no memory.
  [[nodiscard]] Entry* await(const Peer& peer, uint64_t key) noexcept try {
    if (entries_.size() >= capacity) evict();
    return &(entries_[name_of(peer, key)] = {});
  } catch (const std::bad_alloc&) {
    return nullptr;
  }

  void forget(const Peer& peer, uint64_t key) noexcept { entries_.erase(name_of(peer, key)); }
  void forget(const Peer& peer) noexcept {
    entries_.erase(entries_.lower_bound(name_of(peer, 0)), entries_.upper_bound(name_of(peer, UINT64_MAX)));
  }
  [[nodiscard]] size_t size() const noexcept { return entries_.size(); }

 private:
  using Name = std::pair<uintptr_t, uint64_t>;

  static Name name_of(const Peer& peer, uint64_t key) noexcept {
    return {reinterpret_cast<uintptr_t>(&peer), key};
  }

  // Each entry has its turn.
  void evict() noexcept {
    auto victim = entries_.upper_bound(last_evicted_);
    if (victim == entries_.end()) victim = entries_.begin();
    last_evicted_ = victim->first;
    entries_.erase(victim);
  }

  std::map<Name, Entry> entries_;
  Name last_evicted_;
};

}  // namespace pinion
