// The outcomes of lookups in the registration cache, and when they amount to thrashing.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <utility>

#include "observe/stats.h"

namespace pinion {

struct Lookups {
  uint64_t hits = 0;
  std::array<uint64_t, miss_reason_count> misses{};

  [[nodiscard]] uint64_t total_misses() const {
    return std::accumulate(misses.begin(), misses.end(), uint64_t{0});
  }
  [[nodiscard]] uint64_t misses_for(MissReason reason) const {
    return misses.at(static_cast<size_t>(reason));
  }
  [[nodiscard]] MissReason commonest_reason() const {
    return static_cast<MissReason>(std::ranges::max_element(misses) - misses.begin());
  }

  // Every buffer misses once, so first uses count only when they outnumber hits. Repeated misses count
  // much sooner, since the hits of well-behaved buffers would hide them.
  [[nodiscard]] std::optional<MissReason> thrash_reason(uint64_t least_misses) const {
    Lookups repeats = *this;
    const uint64_t first_uses = std::exchange(repeats.misses[static_cast<size_t>(MissReason::first_use)], 0);
    if (repeats.total_misses() >= std::max(least_misses, (hits + first_uses) / 10)) {
      return repeats.commonest_reason();
    }
    return first_uses >= least_misses && first_uses > hits ? std::optional(MissReason::first_use)
                                                           : std::nullopt;
  }
};

// Fewer than this are the ordinary life of a job.
inline constexpr uint64_t notable_misses = 16;

}  // namespace pinion
