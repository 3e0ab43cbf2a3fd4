// Wakes the helper thread of a peer that keeps this endpoint waiting, and backs off when that is fruitless.
// docs/progress.md gives the times and their reasons.
#pragma once

#include <cstdint>

#include "engine/peer/scheduler.h"

namespace pinion {

class Waker {
 public:
  explicit Waker(Scheduler& scheduler) noexcept : scheduler_(scheduler) {}

  // The peer, or its adapter, has answered something, so each wait begins again.
  static void note_answer(Peer& peer) noexcept { peer.waker.edit().answered = true; }
  // Its helper has taken up a transfer, so waking it is worth while.
  bool on_helped(Peer& peer, const wire::Prefix& header) noexcept;

  // Call every few polls while the scheduler has waiting peers.
  void poll(uint64_t now_ns) noexcept {
    if (now_ns >= next_scan_ns_) scan(now_ns);
  }
  // Wakes those that are due. Returns the time until the next may be, or 0 if none will.
  uint64_t scan(uint64_t now_ns) noexcept;

 private:
  Scheduler& scheduler_;
  uint64_t next_scan_ns_ = 0;
};

}  // namespace pinion
