// How many of an adapter's queue pairs a domain holds, against how many it should. Any thread may call it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/os/system.h"
#include "memory/budget/free_ram.h"

namespace pinion {

class QueuePairShare {
 public:
  struct GiveBack {
    void operator()(QueuePairShare* share) const noexcept { --share->held_; }
  };
  using Claim = std::unique_ptr<QueuePairShare, GiveBack>;

  // Before any other call. The node may run a rank on each core, and a quarter stays free for new peers.
  void set_adapter_limit(size_t queue_pairs) noexcept { aim_ = queue_pairs * 3 / 4 / online_cores(); }

  // For as long as one queue pair lives.
  [[nodiscard]] Claim claim() noexcept {
    ++held_;
    return Claim(this);
  }
  // The adapter had none left, whatever the share says: other processes may hold more than theirs.
  void note_refusal() noexcept {
    aim_in_shortage_ = std::min(aim_, held_ / 2);
    shortage_ends_ns_ = now_ns() + shortage_ns;
  }

  [[nodiscard]] bool is_short() const noexcept { return now_ns() < shortage_ends_ns_; }
  [[nodiscard]] size_t surplus() const noexcept {
    const size_t held = held_;
    return held - std::min(held, is_short() ? aim_in_shortage_.load() : aim_);
  }

 private:
  // Long enough for a few ticks to find out who is idle.
  static constexpr uint64_t shortage_ns = 500 * millisecond_ns;

  size_t aim_ = SIZE_MAX;
  std::atomic<size_t> held_{0}, aim_in_shortage_{0};
  std::atomic<uint64_t> shortage_ends_ns_{0};
};

}  // namespace pinion
