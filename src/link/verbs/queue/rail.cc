#include "link/verbs/queue/rail.h"

#include <algorithm>

namespace pinion::verbs {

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

Rail::Rail(RailDevice& rail_device, uint8_t number, const Address& address, const Sizing& sizes,
           RailObserver& observer)
    : port(rail_device), index(number), name(address), sizing(sizes), observer_(observer) {}

bool Rail::mark_failed(const char* what) noexcept {
  const char* none = nullptr;
  return failure_.compare_exchange_strong(none, what);
}

bool Rail::reaches_directly(const Address& peer) const noexcept {
  return std::ranges::any_of(port.adapter.subnets, [&](const Subnet& own) { return own.contains(peer); });
}

void Rail::count_in(TrafficStats& traffic, RailStats& stats) noexcept {
  stats_ = &stats;
  port.label.copy(stats.name.data(), stats.name.size() - 1);
  sends.set_stats(traffic, stats.bytes);
  note_working();
}

void Rail::note_break() noexcept {
  stats_->breaks.add();
  set_state(RailState::broken);
}

void Rail::set_state(RailState state) noexcept {
  stats_->state.set(static_cast<uint64_t>(failure() != nullptr ? RailState::removed : state));
}

}  // namespace pinion::verbs
