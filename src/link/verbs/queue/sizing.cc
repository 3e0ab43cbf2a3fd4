// The table of sizes, from the largest to the smallest that works.
#include "link/verbs/queue/sizing.h"

#include <algorithm>
#include <array>

namespace pinion::verbs {
namespace {

constexpr size_t cq_entry_bytes = 64;
constexpr size_t rounding_bytes = 3 * size_t{4096};

struct Step {
  uint32_t payload_bytes, receive_buffers, send_buffers, send_depth;
  // Drivers add one entry and round up to a power of two. Per-peer receive queues need many more entries.
  uint32_t cq_entries, cq_entries_unshared;
};

// Counts shrink before packets do, since a small packet costs every message and a short queue only bursts.
constexpr std::array<Step, 9> steps{{
    {8192, 511, 128, 48, 4095, 65535},
    {8192, 255, 64, 48, 2047, 16383},
    {8192, 127, 64, 48, 2047, 8191},
    {8192, 63, 32, 48, 1023, 4095},
    {4096, 63, 32, 48, 1023, 2047},
    {4096, 31, 16, 48, 511, 1023},
    {2048, 31, 16, 24, 255, 511},
    {1024, 15, 8, 12, 127, 127},
    {1024, 7, 4, 12, 63, 63},
}};

Sizing fit_to_device(const Step& step, const DeviceLimits& limits) noexcept {
  const bool shared = limits.shared_receives != 0;
  const uint32_t entries = std::min(shared ? step.cq_entries : step.cq_entries_unshared, limits.cq_entries);
  const uint32_t receives =
      std::min({step.receive_buffers, entries / 2, shared ? limits.shared_receives : 96});
  const uint32_t send_credits = shared ? entries - receives : std::min(entries / 2, step.cq_entries);
  // Six buffers of a peer's own must fit in 32 KiB.
  const uint32_t payload_bytes = shared ? step.payload_bytes : std::min(step.payload_bytes, 4096U);
  return {
      .shared_receives = shared,
      .packet_bytes = payload_bytes + packet_header_bytes,
      .receive_buffers = receives,
      .send_buffers = step.send_buffers,
      .send_depth = std::min(step.send_depth, limits.queue_depth),
      .send_credits = send_credits,
      .receive_credits = entries - send_credits,
      .signals_writes = limits.blames_oldest,
      .posts_by_write = limits.posts_by_write,
  };
}

}  // namespace

size_t Sizing::pinned_bytes() const noexcept {
  return size_t{receive_buffers + send_buffers} * packet_bytes + cq_entries() * cq_entry_bytes +
         rounding_bytes;
}

Sizing plan_sizes(const DeviceLimits& limits, size_t allowance_bytes) noexcept {
  for (const Step& step : steps) {
    const Sizing sizing = fit_to_device(step, limits);
    if (sizing.pinned_bytes() <= allowance_bytes) return sizing;
  }
  return fit_to_device(steps.back(), limits);
}

}  // namespace pinion::verbs
