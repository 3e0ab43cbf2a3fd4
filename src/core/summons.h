// How an endpoint calls for its helper thread. Safe on any thread.
#pragma once

#include <atomic>

#include "core/wakeup.h"

namespace pinion {

class Summons {
 public:
  // `bell` wakes the helper, and outlives the endpoint. Without this call there is no helper.
  void direct_to(const Bell& bell) noexcept { bell_ = &bell; }
  [[nodiscard]] bool has_helper() const noexcept { return bell_ != nullptr; }

  // A peer is waiting for this endpoint.
  void for_peer() noexcept { raise(for_peer_); }
  [[nodiscard]] bool take_for_peer() noexcept { return for_peer_.load() && for_peer_.exchange(false); }

  // Whether injects are queued, for which the application need not ever call again.
  void set_injects_queued(bool queued) noexcept {
    injects_queued_ = queued;
    if (!queued) return;
    ever_for_injects_ = true;
    raise(for_injects_);
  }
  [[nodiscard]] bool was_ever_for_injects() const noexcept { return ever_for_injects_; }
  // The helper must keep asking until this is false, and is not woken for more injects meanwhile.
  [[nodiscard]] bool is_for_injects() noexcept {
    if (!for_injects_) return false;
    if (!injects_queued_) for_injects_ = false;
    return injects_queued_ && (for_injects_ = true);
  }

 private:
  void raise(std::atomic<bool>& reason) const noexcept {
    const Bell* bell = bell_;
    if (bell != nullptr && !reason.exchange(true)) bell->ring();
  }

  std::atomic<const Bell*> bell_{nullptr};
  std::atomic<bool> for_peer_{false};
  std::atomic<bool> for_injects_{false};
  std::atomic<bool> injects_queued_{false};
  std::atomic<bool> ever_for_injects_{false};
};

}  // namespace pinion
