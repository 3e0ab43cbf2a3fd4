#include "core/address_table.h"

#include <algorithm>
#include <functional>
#include <mutex>

namespace pinion {

fi_addr_t AddressTable::insert(const Address& address) {
  const std::lock_guard guard(mutex_);
  if (free_.empty()) {
    if (free_.capacity() <= addresses_.size()) free_.reserve(2 * addresses_.size() + 1);
    addresses_.emplace_back();
    free_.push_back(addresses_.size() - 1);
  }
  const fi_addr_t index = free_.front();
  by_identity_.emplace(address.identity(), index);
  std::ranges::pop_heap(free_, std::greater{});
  free_.pop_back();
  addresses_[index] = address;
  return index;
}

bool AddressTable::remove(fi_addr_t index) noexcept {
  const std::lock_guard guard(mutex_);
  if (!is_in_use(index)) return false;
  const auto [first, last] = by_identity_.equal_range(addresses_[index].identity());
  const auto entry = std::find_if(first, last, [index](const auto& same) { return same.second == index; });
  if (entry != last) by_identity_.erase(entry);
  addresses_[index] = {};
  free_.push_back(index);
  std::ranges::push_heap(free_, std::greater{});
  return true;
}

std::optional<Address> AddressTable::at(fi_addr_t index) const noexcept {
  const std::shared_lock guard(mutex_);
  return is_in_use(index) ? std::optional(addresses_[index]) : std::nullopt;
}

fi_addr_t AddressTable::find(const Address& address) const noexcept {
  const std::shared_lock guard(mutex_);
  const auto entry = by_identity_.find(address.identity());
  return entry == by_identity_.end() ? FI_ADDR_NOTAVAIL : entry->second;
}

}  // namespace pinion
