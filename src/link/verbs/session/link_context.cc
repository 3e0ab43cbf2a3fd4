// The tables of exposures and of queue pairs.
#include "link/verbs/session/link_context.h"

#include <bit>

namespace pinion::verbs {

uint64_t Exposures::add(Pin pin) {
  if (free_.empty()) {
    free_.reserve(std::bit_ceil(pins_.size() + 1));
    pins_.push_back(std::move(pin));
    return pins_.size() - 1;
  }
  const uint32_t slot = free_.back();
  free_.pop_back();
  pins_[slot] = std::move(pin);
  return slot;
}

void Exposures::remove(uint64_t handle) noexcept {
  if (handle >= pins_.size() || !pins_[handle]) return;
  pins_[handle].reset();
  free_.push_back(static_cast<uint32_t>(handle));
}

void QpTable::remove(uint32_t number) noexcept {
  by_number_.erase(number);
  recent_number_ = 0;
  recent_ = nullptr;
}

ConnectedQp* QpTable::look_up(uint32_t number) noexcept {
  const auto found = by_number_.find(number);
  if (found == by_number_.end()) return nullptr;
  recent_number_ = number;
  return recent_ = found->second;
}

}  // namespace pinion::verbs
