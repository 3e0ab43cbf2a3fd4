// The open memory regions of a domain, by key. One thread at a time may change it, while any others look up.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <unordered_map>

#include "core/counter.h"
#include "core/mr_mode.h"
#include "core/region_key.h"
#include "memory/cache/registration_cache.h"
#include "memory/gpu/device_memory.h"

namespace pinion {

class DevicePaths;

// What stands behind a region's addresses.
enum class Backing : uint8_t {
  fixed,        // the same pages for as long as it is open
  replaceable,  // usable memory when it was registered, which the program may change
  sparse,       // anything, or nothing
};

// What a region has beyond the usual, for device memory or a mode that is not basic.
struct RegionTerms {
  Backing backing = Backing::fixed;
  std::unique_ptr<Lease> lease;        // null if peers must send packets
  std::optional<uint64_t> chosen_key;  // the application's
  MemoryKind kind = MemoryKind::host;
  std::unique_ptr<AdapterMemory> adapter_memory;  // which `kind` names, if any
};

struct Region : RegionTerms {
  uint64_t address = 0;
  uint64_t remote_address = 0;  // what peers call its first byte
  size_t length = 0;
  Access access = Access::local_read;
  uint64_t key = 0;
  Pin pin;                     // empty without an adapter, with a lease, or if pinning failed
  Counter* counter = nullptr;  // counts remote writes

  // Where in this process a peer's address is.
  [[nodiscard]] uint64_t locate(uint64_t remote) const noexcept { return remote - remote_address + address; }
};

class RegionTable {
 public:
  explicit RegionTable(MrMode mode = {}, DevicePaths* paths = nullptr) noexcept
      : mode_(mode), device_paths_(paths) {}

  // Gives the region a slot and its key; `counted` is RegionKey's. Throws Error or bad_alloc.
  Region& insert(uint64_t address, size_t length, Access access, Pin pin, bool counted,
                 RegionTerms terms = {});
  // No later lookup finds the region. Those who found it earlier may go on using it until remove().
  void hide(const Region& region) noexcept;
  void remove(Region& region) noexcept;
  // Null unless all 64 bits name an open region.
  [[nodiscard]] Region* find(uint64_t key) const noexcept {
    const size_t index = RegionKey::decode(key).slot;
    if (index >= slot_count_.load(std::memory_order_acquire) || key == 0) return nullptr;
    Slot& slot = slot_at(index);
    return slot.open_key.load(std::memory_order_acquire) == key ? &slot.region : nullptr;
  }
  // The same, by the key that the application chose. It takes a lock.
  [[nodiscard]] Region* find_published(uint64_t chosen_key) const noexcept;
  [[nodiscard]] const MrMode& mode() const noexcept { return mode_; }
  // The domain's. It is not null wherever a buffer can be device memory.
  [[nodiscard]] DevicePaths* device_paths() const noexcept { return device_paths_; }

 private:
  static constexpr uint32_t none = UINT32_MAX;
  struct Slot {
    std::atomic<uint64_t> open_key{0};  // 0, which no region has, while it is hidden or free
    Region region;
    uint32_t generation = 0;
    uint32_t next_free = none;
  };

  // Slots never move, so that lookups need no lock.
  static constexpr size_t max_slots = size_t{1} << RegionKey::slot_bits;
  static constexpr size_t chunk_slots = 512;
  using Chunk = std::array<Slot, chunk_slots>;

  [[nodiscard]] Slot& slot_at(size_t index) const noexcept {
    return (*chunks_[index / chunk_slots])[index % chunk_slots];
  }
  uint32_t take_slot();

  MrMode mode_;
  DevicePaths* device_paths_;
  std::atomic<size_t> slot_count_{0};
  std::array<std::unique_ptr<Chunk>, max_slots / chunk_slots> chunks_;
  mutable std::shared_mutex published_mutex_;
  std::unordered_map<uint64_t, Region*> published_;
  uint32_t oldest_free_ = none;
  uint32_t newest_free_ = none;
  size_t free_count_ = 0;
  uint32_t serial_ = 0;
};

}  // namespace pinion
