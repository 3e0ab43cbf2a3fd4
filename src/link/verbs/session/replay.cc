#include "link/verbs/session/replay.h"

#include <algorithm>

namespace pinion::verbs {

void Replay::take_from(const SendQueue& sends) {
  first_ += static_cast<uint32_t>(sends.packets());
  sends.for_each_kept([this](const SendQueue::KeptPacket& kept) {
    packets_.push_front({{kept.bytes.begin(), kept.bytes.end()}, kept.wants_confirmation, kept.acknowledged});
    --first_;
  });
}

std::optional<uint32_t> Replay::skip_to(uint32_t received) noexcept {
  if (received - first_ > packets_.size()) return std::nullopt;
  uint32_t confirmed = 0;
  for (; first_ != received; ++first_, packets_.pop_front()) {
    if (packets_.front().wants_confirmation) ++confirmed;
  }
  for (Packet& packet : packets_) packet.acknowledged = false;
  return confirmed;
}

bool Replay::resend(SendQueue& sends) noexcept {
  for (; !packets_.empty(); packets_.pop_front()) {
    const Packet& packet = packets_.front();
    std::byte* room = sends.reserve(packet.bytes.size());
    if (room == nullptr) return false;
    std::ranges::copy(packet.bytes, room);
    sends.commit(packet.bytes.size(), {.confirm = packet.wants_confirmation});
  }
  return true;
}

size_t Replay::unacknowledged() const noexcept {
  return static_cast<size_t>(std::ranges::count(packets_, false, &Packet::acknowledged));
}

}  // namespace pinion::verbs
