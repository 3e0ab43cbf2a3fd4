// A queue, oldest first, with hash indexes that are built only when a search needs them. So a queue that is
// served in order costs no hashing, and a search costs the same at any depth.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

#include "base/containers/list.h"
#include "base/containers/slab_heap.h"
#include "base/os/pages.h"

namespace pinion {

// The base of an item.
struct Indexed {
  struct Entry {
    ListHook chain;
    Indexed* item;
    Entry* next;  // the same item's, in another index
  };

  [[nodiscard]] bool is_queued() const noexcept { return position.is_linked(); }

  ListHook position;
  Entry* entries = nullptr;
};

template <class T, size_t IndexCount>
class IndexedQueue {
 public:
  // The entries of the indexes come from `heap`.
  explicit IndexedQueue(SlabHeap& heap) noexcept : heap_(heap) {}

  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] T& front() noexcept { return static_cast<T&>(items_.front()); }
  void push_back(T& item) noexcept {
    items_.push_back(item);
    ++size_;
  }
  void remove(T& item) noexcept {
    if (item.entries != nullptr) [[unlikely]]
      unindex(item);
    item.position.unlink();
    --size_;
  }

  void remove_if(auto unwanted, auto dispose) noexcept {
    for (auto next = items_.begin(); next != items_.end();) {
      T& item = static_cast<T&>(*next++);
      if (!unwanted(item)) continue;
      remove(item);
      dispose(item);
    }
  }

  // The oldest item that `wanted` accepts, by looking at each.
  template <class Wanted>
  [[nodiscard]] T* scan(Wanted wanted) noexcept {
    for (Indexed& item : items_) {
      if (wanted(static_cast<T&>(item))) return static_cast<T*>(&item);
    }
    return nullptr;
  }

  // Adds the items that an index lacks. It must get the same `hash_of` each time, until clear_indexes.
  // False if the caller should scan instead: the queue is short, or there is no memory.
  template <class HashOf>
  [[nodiscard]] bool update(size_t number, HashOf hash_of) noexcept {
    Index& index = indexes_[number];
    if (size_ <= longest_scan || (size_ > index.chains.size() && !grow(index, hash_of))) return false;
    auto next = index.newest != nullptr ? std::next(items_.iterator_to(*index.newest)) : items_.begin();
    for (; next != items_.end(); ++next) {
      void* memory = heap_.allocate(sizeof(Entry));
      if (memory == nullptr) return false;
      next->entries = new (memory) Entry{.item = &*next, .next = next->entries};
      index.chain(hash_of(static_cast<T&>(*next))).push_back(*next->entries);
      index.newest = &*next;
    }
    return true;
  }

  // As scan, among the items that have this hash in an index that is up to date.
  template <class Wanted>
  [[nodiscard]] T* find(size_t number, uint64_t hash, Wanted wanted) noexcept {
    for (Entry& entry : indexes_[number].chain(hash)) {
      if (wanted(static_cast<T&>(*entry.item))) return static_cast<T*>(entry.item);
    }
    return nullptr;
  }

  // As find where the index can be brought up to date, and otherwise as scan.
  [[nodiscard]] T* search(size_t number, auto hash_of, uint64_t hash, auto wanted) noexcept {
    return update(number, hash_of) ? find(number, hash, wanted) : scan(wanted);
  }

  // The oldest item whose `key_of` is `key`.
  template <class KeyOf>
  [[nodiscard]] T* find_key(size_t number, uint64_t key, KeyOf key_of) noexcept {
    return search(number, key_of, key, [&](const T& item) { return key_of(item) == key; });
  }

  void clear_indexes() noexcept {
    for (auto item = items_.begin(); item != items_.end() && item->entries != nullptr; ++item) {
      free_entries(*item);
    }
    for (Index& index : indexes_) index = {};
    most_chains_ = 0;
  }

  // Gives back the memory of indexes that have outgrown the queue.
  void trim() noexcept {
    if (most_chains_ > std::max(kept_chains, 64 * size_)) clear_indexes();
  }

 private:
  using Entry = Indexed::Entry;
  using Chain = List<Entry, &Entry::chain>;

  static constexpr size_t longest_scan = 8;
  static constexpr size_t min_chains = 256;
  static constexpr size_t kept_chains = 4096;

  struct Index {
    std::vector<Chain, PageAllocator<Chain>> chains;  // a power of two
    Indexed* newest = nullptr;                        // this item and all older ones are in the index

    Chain& chain(uint64_t hash) noexcept {
      constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
      return chains[(hash ^ hash >> 32) * golden_ratio >> (64 - std::countr_zero(chains.size()))];
    }
  };

  // Items with the same hash share a chain before and after, and so keep their order.
  template <class HashOf>
  bool grow(Index& index, HashOf hash_of) noexcept {
    try {
      auto old = std::exchange(index.chains, decltype(index.chains)(std::bit_ceil(size_ + min_chains)));
      for (Chain& chain : old) {
        chain.clear_and_dispose(
            [&](Entry* entry) { index.chain(hash_of(static_cast<T&>(*entry->item))).push_back(*entry); });
      }
      most_chains_ = std::max(most_chains_, index.chains.size());
    } catch (const std::bad_alloc&) {
      // Longer chains are slower, and give the same answer.
    }
    return !index.chains.empty();
  }

  void free_entries(Indexed& item) noexcept {
    while (Entry* entry = item.entries) {
      item.entries = entry->next;
      entry->~Entry();
      heap_.release(entry);
    }
  }

  [[gnu::noinline]] void unindex(Indexed& item) noexcept {
    // Here too, since a program that has drained its queue may not poll again for a long time.
    trim();
    free_entries(item);
    for (Index& index : indexes_) {
      if (index.newest != &item) continue;
      index.newest = &item == &items_.front() ? nullptr : &*std::prev(items_.iterator_to(item));
    }
  }

  size_t size_ = 0;
  List<Indexed, &Indexed::position> items_;
  SlabHeap& heap_;
  size_t most_chains_ = 0;
  std::array<Index, IndexCount> indexes_;
};

}  // namespace pinion
