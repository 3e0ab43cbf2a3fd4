// A pool of objects that are named by slot and generation, so that a stale name finds nothing.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

#include "base/error.h"
#include "base/os/pages.h"
#include "base/stat.h"

namespace pinion {

// The generation is in the upper half and never 0. The slot is in the lowest 24 bits; the eight bits
// between are 0, for users to borrow.
using PoolId = uint64_t;
inline constexpr unsigned pool_slot_bits = 24;

// T has a member `PoolId id`.
template <class T>
class Pool {
 public:
  Pool(Stat& live, PoolStats& memory) noexcept : live_(live), memory_(memory) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for_each([this](T& object) { release(object); });
    for (Chunk*& chunk : chunks_) {
      if (chunk != nullptr) unmap(chunk);
    }
  }

  // Default-initialised, or null when memory runs out.
  [[nodiscard, gnu::always_inline]] T* acquire() noexcept {
    if (free_ == nullptr && !grow()) [[unlikely]]
      return nullptr;
    Slot* slot = free_;
    free_ = slot->next_free;
    if (++generation_ == 0) [[unlikely]]
      generation_ = 1;
    slot->generation = generation_;
    live_.add();
    unpoison(slot->storage, sizeof(T));
    T* object = new (slot->storage) T;
    object->id = uint64_t{generation_} << 32 | slot->index;
    return object;
  }

  void release(T& object) noexcept {
    auto* slot = reinterpret_cast<Slot*>(&object);
    object.~T();
    poison(slot->storage, sizeof(T));
    slot->generation = 0;
    slot->next_free = free_;
    free_ = slot;
    live_.sub();
  }

  // Safe for any value, a peer's included.
  [[nodiscard]] T* find(PoolId id) const noexcept {
    const auto index = static_cast<uint32_t>(id);
    const size_t chunk = index / chunk_slots;
    if (chunk >= chunks_.size() || chunks_[chunk] == nullptr) return nullptr;
    Slot& slot = (*chunks_[chunk])[index % chunk_slots];
    return slot.generation != 0 && slot.generation == id >> 32 ? slot.object() : nullptr;
  }

  // `visit` may acquire and release objects.
  template <class Visit>
  void for_each(Visit visit) const {
    for (size_t chunk = 0; chunk < chunks_.size() && live() != 0; ++chunk) {
      if (chunks_[chunk] == nullptr) continue;
      for (Slot& slot : *chunks_[chunk]) {
        if (slot.generation != 0) visit(*slot.object());
      }
    }
  }

  // Gives empty chunks back once the pool has been mostly empty for several calls in a row.
  void trim() noexcept {
    const bool oversized = capacity_ > kept_chunks * chunk_slots && live() < capacity_ / 4;
    oversized_calls_ = oversized ? oversized_calls_ + 1 : 0;
    if (oversized_calls_ < calls_before_trim) return;
    oversized_calls_ = 0;
    free_ = nullptr;
    for (size_t index = chunks_.size(); index-- > 0;) {
      Chunk*& chunk = chunks_[index];
      if (chunk == nullptr) continue;
      if (index >= kept_chunks && std::ranges::none_of(*chunk, &Slot::generation)) {
        unmap(chunk);
        first_gap_ = std::min(first_gap_, index);
      } else {
        add_free_slots(*chunk);
      }
    }
  }

  [[nodiscard]] size_t live() const noexcept { return live_.get(); }
  [[nodiscard]] size_t live_bytes() const noexcept { return live() * sizeof(Slot); }
  [[nodiscard]] size_t capacity() const noexcept { return capacity_; }
  [[nodiscard]] bool wants_trim() const noexcept { return oversized_calls_ != 0; }

 private:
  struct Slot {
    alignas(T) std::byte storage[sizeof(T)];
    uint32_t generation;  // 0 while free
    uint32_t index;
    Slot* next_free;

    T* object() noexcept { return std::launder(reinterpret_cast<T*>(storage)); }
  };

  static constexpr size_t chunk_bytes = 32768;
  static constexpr size_t chunk_slots = chunk_bytes / sizeof(Slot);
  static constexpr size_t kept_chunks = 4;
  static constexpr unsigned calls_before_trim = 5;
  using Chunk = std::array<Slot, chunk_slots>;

  [[gnu::noinline]] bool grow() noexcept {
    while (first_gap_ < chunks_.size() && chunks_[first_gap_] != nullptr) ++first_gap_;
    if (first_gap_ == (size_t{1} << pool_slot_bits) / chunk_slots) return false;
    if (first_gap_ == chunks_.size() && !try_allocating([&] { chunks_.push_back(nullptr); })) return false;
    auto* chunk = static_cast<Chunk*>(map_pages(chunk_bytes));
    if (chunk == nullptr) return false;
    chunks_[first_gap_] = chunk;
    auto index = static_cast<uint32_t>(first_gap_ * chunk_slots);
    for (Slot& slot : *chunk) slot.index = index++;
    add_free_slots(*chunk);
    capacity_ += chunk_slots;
    memory_.add_mapped(chunk_bytes);
    return true;
  }

  void add_free_slots(Chunk& chunk) noexcept {
    for (auto slot = chunk.rbegin(); slot != chunk.rend(); ++slot) {
      if (slot->generation != 0) continue;
      slot->next_free = free_;
      free_ = &*slot;
    }
  }

  void unmap(Chunk*& chunk) noexcept {
    unmap_pages(chunk, chunk_bytes);
    chunk = nullptr;
    capacity_ -= chunk_slots;
    memory_.mapped_bytes.sub(chunk_bytes);
  }

  Slot* free_ = nullptr;
  uint32_t generation_ = 0;  // of the pool rather than the slot, so that it survives a trim
  unsigned oversized_calls_ = 0;
  Stat& live_;
  PoolStats& memory_;
  std::vector<Chunk*> chunks_;
  size_t first_gap_ = 0;
  size_t capacity_ = 0;
};

}  // namespace pinion
