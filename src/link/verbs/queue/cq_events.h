// Shares a completion queue's events between sleepers, who want every completion, and the control thread,
// which wants only peers' wake requests. Methods are for the endpoint's thread.
#pragma once

#include <functional>
#include <mutex>

#include "core/control_thread.h"
#include "link/verbs/queue/cq_poller.h"

namespace pinion::verbs {

class CqEvents {
 public:
  // `on_event` runs on the control thread after each event that it takes. Since the event may have been a
  // sleeper's, it must wake sleepers, and it must lead to a call of rearm(). Throws Error.
  CqEvents(CqPoller& cq, std::function<void()> on_event);

  // Drains the events, arms for every completion and keeps the control thread away.
  void give_to_sleepers() noexcept;
  // Only the helper says when its sleep ends, so each tick does this. True if it took an event that a sleeper
  // may want.
  [[nodiscard]] bool give_to_control_thread() noexcept;
  // For a poll. The control thread cannot do it: mlx5 raises a new event for a completion that is still
  // unread.
  void rearm() noexcept;

 private:
  [[nodiscard]] bool hear() noexcept;
  bool take_events() noexcept;
  void arm_for_requests() noexcept;
  void stop_watching() noexcept;

  CqPoller& cq_;
  std::mutex mutex_;
  bool watching_ = true;  // the control thread has the events
  bool armed_ = false;    // for anything, and no event has been taken since
  ControlWatch watch_;
};

}  // namespace pinion::verbs
