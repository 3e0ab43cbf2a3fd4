// How large a link's buffers and queues are, given the adapter and what may be pinned.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/device.h"

namespace pinion::verbs {

inline constexpr uint32_t packet_header_bytes = 64;
inline constexpr uint32_t max_pieces = 4;
// Without a shared receive queue, each peer gets this many buffers: the fewer, once they run short.
inline constexpr uint32_t min_peer_receives = 2;
inline constexpr uint32_t max_peer_receives = 6;
// A peer that sends bursts gets one for each send that it can have in flight. A send that finds none is
// repeated after a delay that irdma does not let us shorten.
inline constexpr uint32_t stream_receives = 48;

struct Sizing {
  bool shared_receives;
  uint32_t packet_bytes;
  uint32_t receive_buffers;  // without a shared queue, only the first of them
  uint32_t send_buffers;
  uint32_t send_depth;
  // The completion queue has an entry for each credit, and a posted request holds one, so it cannot overrun.
  uint32_t send_credits, receive_credits;
  bool signals_writes;  // so that a bad key is blamed on the right one
  bool posts_by_write;  // as in DeviceLimits

  [[nodiscard]] uint32_t cq_entries() const noexcept { return send_credits + receive_credits; }
  [[nodiscard]] size_t pinned_bytes() const noexcept;
};

// The largest plan that fits `allowance_bytes`, or the smallest that works if none does.
Sizing plan_sizes(const DeviceLimits& limits, size_t allowance_bytes) noexcept;

}  // namespace pinion::verbs
