#include "core/region_table.h"

#include <string>
#include <utility>

#include "base/error.h"
#include "base/os/system.h"

namespace pinion {
namespace {

constexpr size_t max_slots = size_t{1} << RegionKey::slot_bits;
constexpr uint32_t max_generation = (1U << RegionKey::generation_bits) - 1;
// A freed slot is reused only after this many others, so that the same key comes back rarely.
constexpr size_t min_free_slots = 256;

}  // namespace

uint32_t RegionTable::take_slot() {
  if (free_count_ < min_free_slots && slots_.size() < max_slots) {
    slots_.push_back(std::make_unique<Slot>());
    return static_cast<uint32_t>(slots_.size() - 1);
  }
  if (free_count_ == 0) {
    throw Error(FI_ENOSPC, "a domain holds at most " + std::to_string(max_slots) + " memory regions");
  }
  --free_count_;
  return std::exchange(oldest_free_, slots_[oldest_free_]->next_free);
}

Region& RegionTable::insert(uint64_t address, size_t length, Access access, Pin pin, bool counted) {
  // A key of another domain, or of an earlier process, should not open a region here.
  if (slots_.empty()) serial_ = static_cast<uint32_t>(random_u64());
  const uint32_t index = take_slot();
  Slot& slot = *slots_[index];
  slot.generation = slot.generation % max_generation + 1;
  const bool readable = allows(access, Access::remote_read);
  // The pin of a local region comes from the cache, and its rkey may grant what the region does not.
  const bool direct = pin && (readable || allows(access, Access::remote_write));
  const RegionKey key{.rkey = direct ? pin.keys().rkey : ++serial_,
                      .slot = index,
                      .generation = slot.generation,
                      .software_only = !direct,
                      .readable = readable,
                      .counted = counted};
  slot.region = {address, length, access, key.encode(), std::move(pin)};
  return slot.region;
}

bool RegionTable::publish(Region& region, uint64_t chosen_key) {
  if (!published_.emplace(chosen_key, &region).second) return false;
  region.chosen_key = chosen_key;
  return true;
}

Region* RegionTable::find_published(uint64_t chosen_key) const noexcept {
  const auto entry = published_.find(chosen_key);
  return entry != published_.end() ? entry->second : nullptr;
}

void RegionTable::remove(Region& region) noexcept {
  if (region.chosen_key) published_.erase(*region.chosen_key);
  const uint32_t index = RegionKey::decode(region.key).slot;
  region = {};
  (free_count_++ == 0 ? oldest_free_ : slots_[newest_free_]->next_free) = index;
  newest_free_ = index;
}

}  // namespace pinion
