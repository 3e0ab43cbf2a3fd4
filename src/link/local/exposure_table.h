// The buffers that an endpoint lets its peers read, published where they can check them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/error.h"
#include "link/link.h"
#include "link/local/fence.h"
#include "link/local/layout.h"

namespace pinion::local {

// Whether `from` lies in a live exposure for the connection in `reader_slot`. An answer counts for a copy
// only if it is given after the copy.
inline bool is_exposed(const EndpointMemory& owner, RemoteBuffer from, size_t length,
                       uint32_t reader_slot) noexcept {
  const ExposureEntry& entry = owner.exposures[from.key % max_exposures];
  const uint64_t offset = from.address - entry.address.load();
  const uint64_t exposed = entry.length.load();
  return from.key != 0 && entry.reader.load() == reader_slot && offset <= exposed &&
         length <= exposed - offset && entry.key.load() == from.key;
}

class ExposureTable {
 public:
  explicit ExposureTable(EndpointMemory& memory) noexcept : memory_(memory) {}

  // The key, or 0 if there is no room. Speculative exposures leave half the table to those with a reader.
  [[nodiscard]] uint64_t add(const void* address, size_t length, uint32_t reader_slot,
                             bool speculative) noexcept {
    if (used_ - free_.size() >= (speculative ? max_exposures / 2 : max_exposures)) return 0;
    if (free_.empty() && !use_another_entry()) return 0;
    const uint64_t key = (++generation_ * max_exposures) + free_.back();
    ExposureEntry& entry = memory_.exposures[free_.back()];
    free_.pop_back();
    entry.address.store(reinterpret_cast<uintptr_t>(address), std::memory_order_relaxed);
    entry.length.store(length, std::memory_order_relaxed);
    entry.reader.store(reader_slot, std::memory_order_relaxed);
    entry.key.store(key, std::memory_order_release);
    return key;
  }

  // The fence makes the key dead before the application reuses the buffer, or add() the entry.
  void remove(uint64_t key) noexcept {
    memory_.exposures[key % max_exposures].key.store(0, std::memory_order_release);
    full_fence();
    free_.push_back(key % max_exposures);
  }

  // Kills the keys of one reader, or of all. Their entries stay taken until remove().
  void revoke(std::optional<uint32_t> reader_slot = std::nullopt) noexcept {
    for (ExposureEntry& entry : std::span(memory_.exposures).first(used_)) {
      if (!reader_slot || entry.reader.load() == *reader_slot) entry.key.store(0, std::memory_order_release);
    }
    full_fence();
  }

 private:
  bool use_another_entry() noexcept {
    // So that remove() never allocates.
    if (free_.capacity() == used_ && !try_allocating([&] { free_.reserve((2 * size_t{used_}) + 16); }))
      return false;
    free_.push_back(used_++);
    return true;
  }

  EndpointMemory& memory_;
  std::vector<uint16_t> free_;
  uint32_t used_ = 0;        // entries ever used
  uint64_t generation_ = 0;  // exposures ever made, so that no key comes twice
};

}  // namespace pinion::local
