// The table of exposures.
#include "link/verbs/session/link_context.h"

#include <bit>

namespace pinion::verbs {

uint64_t Exposures::add(Pins pins) {
  if (free_.empty()) {
    free_.reserve(std::bit_ceil(pins_.size() + 1));
    pins_.push_back(std::move(pins));
    return pins_.size() - 1;
  }
  const uint32_t slot = free_.back();
  free_.pop_back();
  pins_[slot] = std::move(pins);
  return slot;
}

void Exposures::remove(uint64_t handle) noexcept {
  if (handle >= pins_.size() || pins_[handle].empty()) return;
  pins_[handle].clear();
  free_.push_back(static_cast<uint32_t>(handle));
}

}  // namespace pinion::verbs
