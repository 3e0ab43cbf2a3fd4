#include "core/region_table.h"

#include <mutex>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/os/system.h"

namespace pinion {
namespace {

constexpr uint32_t max_generation = (1U << RegionKey::generation_bits) - 1;
// A freed slot is reused only after this many others, so that the same key comes back rarely.
constexpr size_t min_free_slots = 256;

}  // namespace

uint32_t RegionTable::take_slot() {
  if (free_count_ < min_free_slots && slot_count_ < max_slots) {
    if (slot_count_ % chunk_slots == 0) chunks_[slot_count_ / chunk_slots] = std::make_unique<Chunk>();
    return static_cast<uint32_t>(slot_count_++);
  }
  if (free_count_ == 0) {
    throw Error(FI_ENOSPC, "a domain holds at most " + std::to_string(max_slots) + " memory regions");
  }
  --free_count_;
  return std::exchange(oldest_free_, slot_at(oldest_free_).next_free);
}

Region& RegionTable::insert(uint64_t address, size_t length, Access access, Pin pin, bool counted,
                            RegionTerms terms) {
  // A key of another domain, or of an earlier process, should not open a region here.
  if (slot_count_ == 0) serial_ = static_cast<uint32_t>(random_u64());
  const uint32_t index = take_slot();
  Slot& slot = slot_at(index);
  slot.generation = slot.generation % max_generation + 1;
  const bool readable = allows(access, Access::remote_read);
  // The pin of a local region comes from the cache, and its rkey may grant what the region does not.
  const bool direct = pin && (readable || allows(access, Access::remote_write));
  const RegionKey key{.rkey = direct ? pin.keys().rkey : ++serial_,
                      .slot = index,
                      .generation = slot.generation,
                      .software_only = !direct,
                      .readable = readable,
                      .on_device = terms.kind != MemoryKind::host,
                      .counted = counted};
  Region& region = slot.region;
  region = {std::move(terms), address,       mode_.offsets ? 0 : address, length, access,
            key.encode(),     std::move(pin)};
  if (region.chosen_key) {
    try {
      const std::lock_guard guard(published_mutex_);
      published_.emplace(*region.chosen_key, &region);
    } catch (...) {
      remove(region);
      throw;
    }
  }
  slot.open_key.store(region.key, std::memory_order_release);
  return region;
}

Region* RegionTable::find_published(uint64_t chosen_key) const noexcept {
  const std::shared_lock guard(published_mutex_);
  const auto entry = published_.find(chosen_key);
  return entry != published_.end() ? entry->second : nullptr;
}

void RegionTable::hide(const Region& region) noexcept {
  if (slot_at(RegionKey::decode(region.key).slot).open_key.exchange(0) == 0 || !region.chosen_key) return;
  const std::lock_guard guard(published_mutex_);
  published_.erase(*region.chosen_key);
}

void RegionTable::remove(Region& region) noexcept {
  hide(region);
  const uint32_t index = RegionKey::decode(region.key).slot;
  region = {};
  (free_count_++ == 0 ? oldest_free_ : slot_at(newest_free_).next_free) = index;
  newest_free_ = index;
}

}  // namespace pinion
