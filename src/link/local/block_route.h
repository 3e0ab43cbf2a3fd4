// Chooses how large packets reach a peer: through the writer's cache, or through memory. Between CPUs that
// share no cache, memory can be twice as quick, and between others it is slower. No table of processors tells
// which, and threads move, so the writer times both routes now and then.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace pinion::local {

enum class Route : uint8_t { cache, memory };

class RouteChoice {
 public:
  // A shorter packet always goes through the cache, and is not counted here.
  static constexpr size_t min_bytes = 6144;
  // Of so many packets, the last two try the two routes.
  static constexpr uint32_t round_packets = 128;
  // Memory is as far away wherever the threads are, so while it is not in use it is tried in few rounds.
  static constexpr uint32_t rounds_between_memory_trials = 8;

  // Both are about the next packet.
  [[nodiscard]] bool is_trial() const noexcept { return tries_cache() || tries_memory(); }
  [[nodiscard]] Route route() const noexcept {
    if (tries_cache()) return Route::cache;
    return tries_memory() ? Route::memory : chosen_;
  }

  // It has been written, and if it was a trial that took so long.
  void count(size_t bytes, uint64_t ns) noexcept {
    if (is_trial()) {
      Costs& costs = costs_[static_cast<size_t>(route())];
      costs = {costs[1], static_cast<float>(ns) / static_cast<float>(bytes)};
      // Memory must win clearly, since it may cost the reader more, and takes bandwidth from the program.
      chosen_ = cost_of(Route::memory) < 0.8F * cost_of(Route::cache) ? Route::memory : Route::cache;
    }
    packets_ = (packets_ + 1) % (round_packets * rounds_between_memory_trials);
  }

 private:
  using Costs = std::array<float, 2>;  // ns for each byte, in a route's last two trials
  static constexpr float unknown = std::numeric_limits<float>::infinity();

  [[nodiscard]] bool tries_cache() const noexcept { return packets_ % round_packets == round_packets - 2; }
  [[nodiscard]] bool tries_memory() const noexcept {
    return (chosen_ == Route::memory ? packets_ % round_packets : packets_) == round_packets - 1;
  }
  // The better one, as an interrupt or a page fault can only lengthen a trial.
  [[nodiscard]] float cost_of(Route route) const noexcept {
    return std::ranges::min(costs_[static_cast<size_t>(route)]);
  }

  std::array<Costs, 2> costs_{{{unknown, unknown}, {unknown, unknown}}};
  uint32_t packets_ = 0;
  Route chosen_ = Route::cache;
};

}  // namespace pinion::local
