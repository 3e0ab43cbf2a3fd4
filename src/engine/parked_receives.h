// Holds the plain receives of a deep queue in one cache line each, inside a hash table. Ten thousand requests
// of four lines each, with their links, overflow the processor's cache; these fit.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "observe/stats.h"

namespace pinion {

struct Peer;

// A waiting receive with one buffer.
struct alignas(64) ParkedReceive {
  Peer* peer;  // null for any
  uint64_t tag;
  uint64_t sequence;
  void* context;
  std::byte* buffer;
  uint64_t descriptor;
  uint64_t born_ns;
  uint32_t length;
  uint32_t flags;
};

static_assert(sizeof(ParkedReceive) == 64);

class ParkedReceives {
 public:
  explicit ParkedReceives(PoolStats& memory) noexcept : memory_(memory) {}
  ParkedReceives(const ParkedReceives&) = delete;
  ParkedReceives& operator=(const ParkedReceives&) = delete;
  ~ParkedReceives() { unmap(table_); }

  [[nodiscard]] bool empty() const noexcept { return count_ == 0; }
  [[nodiscard]] size_t size() const noexcept { return count_; }
  [[nodiscard]] size_t capacity() const noexcept { return table_.capacity; }
  // All parked receives ignore the same bits.
  [[nodiscard]] uint64_t ignore() const noexcept { return ignore_; }

  // A place with its peer and tag set, valid until the next add or trim. Null if the receive must wait
  // elsewhere: it has another mask, one like it is here already, or there is no room.
  [[nodiscard, gnu::always_inline]] ParkedReceive* add(Peer* peer, uint64_t tag, uint64_t ignore) noexcept {
    if ((count_ == 0 || pause_ != 0) && !open(ignore)) [[unlikely]]
      return nullptr;
    if (ignore != ignore_) return nullptr;
    const uint64_t hash = hash_of(peer, tag & ~ignore);
    if (search_group(table_.key_of(hash), peer, tag) != nullptr) return nullptr;
    if (count_ >= table_.capacity / 2) [[unlikely]]
      resize(2 * table_.capacity);
    ParkedReceive* receive = table_.occupy(hash);
    if (receive == nullptr) [[unlikely]]
      return nullptr;
    receive->peer = peer;
    receive->tag = tag;
    (peer != nullptr ? has_directed_ : has_undirected_) = true;
    ++count_;
    return receive;
  }

  // Saves growing step by step.
  void reserve(size_t count) noexcept;

  void remove(const ParkedReceive& receive) noexcept {
    table_.marks[&receive - table_.slots] = Mark::free;
    --count_;
  }

  // The oldest that takes the message.
  [[nodiscard, gnu::always_inline]] ParkedReceive* find(const Peer* from, uint64_t tag) const noexcept {
    ParkedReceive* directed = has_directed_ ? look_up(from, tag) : nullptr;
    if (!has_undirected_) return directed;
    ParkedReceive* other = look_up(nullptr, tag);
    return other != nullptr && (directed == nullptr || other->sequence < directed->sequence) ? other
                                                                                             : directed;
  }

  // The caller removes what this finds.
  [[nodiscard]] ParkedReceive* find_to_cancel(const void* context) noexcept;

  // `visit` may remove receives.
  template <class Visit>
  void for_each(Visit visit) const {
    for (size_t slot = 0; slot < table_.capacity && count_ != 0; ++slot) {
      if (table_.marks[slot] != Mark::free) visit(table_.slots[slot]);
    }
  }

  // Gives back the memory of a table that has outgrown its receives.
  void trim() noexcept;

  // Its top bits name the home slot, and spread a run of tags so evenly that it does not collide. The
  // matcher's own hash mixes more, and so catches what this one bunches.
  static uint64_t hash_of(const Peer* peer, uint64_t tag) noexcept {
    constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    return tag * golden_ratio + reinterpret_cast<uintptr_t>(peer) * 0xff51afd7ed558ccd;
  }

 private:
  static constexpr size_t group_slots = 16;
  // For each slot, the byte of its receive's hash that follows the home slot's bits.
  enum class Mark : uint8_t { free };

  struct Key {
    size_t home;
    Mark mark;
  };

  // A receive lives in its home slot or in the group around it, so a search is bounded and removal moves
  // nothing.
  struct Table {
    ParkedReceive* slots = nullptr;
    Mark* marks = nullptr;
    size_t capacity = 0;
    unsigned shift = 0;

    [[nodiscard]] size_t bytes() const noexcept { return capacity * (sizeof(ParkedReceive) + sizeof(Mark)); }
    [[nodiscard]] Key key_of(uint64_t hash) const noexcept {
      const uint64_t top = hash >> shift;
      return {top >> 8, static_cast<Mark>(std::max<uint8_t>(static_cast<uint8_t>(top), 1))};
    }
    // A bit for each slot of the home's group that has the mark.
    [[nodiscard]] unsigned marked(size_t home, Mark mark) const noexcept {
      const Mark* group = marks + group_of(home);
#ifdef __SSE2__
      const __m128i held = _mm_load_si128(reinterpret_cast<const __m128i*>(group));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(held, _mm_set1_epi8(static_cast<char>(mark))));
#else
      unsigned set = 0;
      for (unsigned slot = 0; slot < group_slots; ++slot) set |= (group[slot] == mark ? 1U : 0U) << slot;
      return set;
#endif
    }
    // Null if the group is full.
    [[nodiscard, gnu::always_inline]] ParkedReceive* occupy(uint64_t hash) const noexcept {
      auto [slot, mark] = key_of(hash);
      if (marks[slot] != Mark::free) [[unlikely]] {
        const unsigned free = marked(slot, Mark::free);
        if (free == 0) return nullptr;
        slot = group_of(slot) + std::countr_zero(free);
      }
      marks[slot] = mark;
      return &slots[slot];
    }
  };

  static size_t group_of(size_t slot) noexcept { return slot & ~(group_slots - 1); }
  [[nodiscard]] bool is_for(const ParkedReceive& receive, const Peer* peer, uint64_t tag) const noexcept {
    return receive.peer == peer && ((receive.tag ^ tag) & ~ignore_) == 0;
  }
  // The home slot is tried by itself, so that the processor fetches it without waiting for the marks.
  [[nodiscard, gnu::always_inline]] ParkedReceive* look_up(const Peer* peer, uint64_t tag) const noexcept {
    const Key key = table_.key_of(hash_of(peer, tag & ~ignore_));
    if (table_.marks[key.home] == key.mark && is_for(table_.slots[key.home], peer, tag)) [[likely]]
      return &table_.slots[key.home];
    return search_group(key, peer, tag);
  }
  [[nodiscard, gnu::always_inline]] ParkedReceive* search_group(Key key, const Peer* peer,
                                                                uint64_t tag) const noexcept {
    for (unsigned alike = table_.marked(key.home, key.mark); alike != 0; alike &= alike - 1) {
      ParkedReceive& receive = table_.slots[group_of(key.home) + std::countr_zero(alike)];
      if (is_for(receive, peer, tag)) return &receive;
    }
    return nullptr;
  }

  bool open(uint64_t ignore) noexcept;
  bool resize(size_t capacity) noexcept;
  void unmap(Table& table) noexcept;
  bool index_contexts() noexcept;
  void forget_contexts() noexcept;

  size_t count_ = 0;
  uint64_t ignore_ = 0;
  Table table_;
  // Which kinds of key have been added since the table was last empty.
  bool has_directed_ = false;
  bool has_undirected_ = false;
  size_t trim_below_ = 0;

  // Cancels scan the table until they prove frequent. Then they get an index, and so that it stays complete
  // at no cost to other programs, the next `pause_` receives are turned away.
  size_t pause_ = 0;
  unsigned scans_ = 0;
  std::unordered_multimap<const void*, ParkedReceive*> by_context_;

  PoolStats& memory_;
};

}  // namespace pinion
