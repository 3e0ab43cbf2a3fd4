// The messages that wait for a receive, oldest first, with an index by tag and one by source and tag. An
// index is brought up to date only when a receive that needs it does not take the oldest message.
#pragma once

#include <cstddef>
#include <vector>

#include "base/containers/slab_heap.h"
#include "base/os/pages.h"
#include "engine/requests.h"
#include "engine/selector.h"

namespace pinion {

class ArrivalQueue {
 public:
  // Every arrival is a block of this heap.
  explicit ArrivalQueue(const SlabHeap& heap) noexcept : heap_(heap) {}
  ArrivalQueue(const ArrivalQueue&) = delete;
  ArrivalQueue& operator=(const ArrivalQueue&) = delete;

  [[nodiscard]] bool empty() const noexcept { return count_ == 0; }
  // An arrival joins once at most.
  void add(Arrival& arrival) noexcept;
  void remove(Arrival& arrival) noexcept;
  // The oldest message that the selector takes.
  [[nodiscard]] Arrival* find(const Selector& selector) noexcept {
    if (empty()) return nullptr;
    Arrival& oldest = at(oldest_);
    return selector.takes(oldest.peer, oldest.tag) ? &oldest : search(selector);
  }
  // Gives back the memory of indexes that have outgrown the queue.
  void trim() noexcept;

 private:
  using Hook = Arrival::Links Arrival::*;

  // A ring is known by the name of its oldest entry.
  struct Index {
    std::vector<BlockName, PageAllocator<BlockName>> rings;
    unsigned shift = 0;

    BlockName& ring(uint64_t hash) noexcept { return rings[hash >> shift]; }
  };

  [[nodiscard]] Arrival& at(BlockName name) const noexcept {
    return *static_cast<Arrival*>(heap_.named(name));
  }
  void append(BlockName& ring, Hook hook, BlockName name, Arrival& arrival) const noexcept;
  void unlink(BlockName& ring, Hook hook, BlockName name, Arrival& arrival) const noexcept;
  [[nodiscard]] Arrival* first_taken(BlockName ring, Hook hook, const Selector& selector) const noexcept;
  Arrival* search(const Selector& selector) noexcept;
  Arrival* search_index(Index& index, Hook hook, const Selector& selector) noexcept;
  void grow(Index& index, Hook hook) noexcept;
  void forget(Index& index, Hook hook) noexcept;

  size_t count_ = 0;
  BlockName oldest_ = no_block;
  const SlabHeap& heap_;
  MatchHash hash_;
  Index by_tag_;
  Index by_source_;
};

}  // namespace pinion
