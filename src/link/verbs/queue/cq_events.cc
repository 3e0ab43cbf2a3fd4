// Arming the completion queue for sleepers or for wake requests.
#include "link/verbs/queue/cq_events.h"

#include <cerrno>
#include <utility>

#include "base/os/cancel_state.h"

namespace pinion::verbs {

CqEvents::CqEvents(CqPoller& cq, std::function<void()> on_event) : cq_(cq) {
  arm_for_requests();
  const UncancellableLock lock(mutex_);  // the handler uses `watch_`
  watch_ = ControlWatch(cq_.event_fd(), [this, on_event = std::move(on_event)] {
    if (hear()) on_event();
  });
}

bool CqEvents::hear() noexcept {
  const UncancellableLock lock(mutex_);
  if (!watching_) return false;
  if (take_events()) return true;
  if (errno != EAGAIN) stop_watching();  // the descriptor of a removed device stays readable
  return false;
}

void CqEvents::give_to_sleepers() noexcept {
  const UncancellableLock lock(mutex_);
  stop_watching();
  take_events();
  cq_.arm(false);
  armed_ = true;
}

bool CqEvents::give_to_control_thread() noexcept {
  const UncancellableLock lock(mutex_);
  const bool took = !watching_ && take_events();
  watching_ = watching_ || watch_.resume();
  arm_for_requests();
  return took;
}

void CqEvents::rearm() noexcept {
  const UncancellableLock lock(mutex_);
  arm_for_requests();
}

bool CqEvents::take_events() noexcept {
  const bool any = cq_.take_events();
  if (any) armed_ = false;
  return any;
}

// A sleeper's arming is left as it is, since it covers requests too and the sleeper may still rely on it.
void CqEvents::arm_for_requests() noexcept {
  if (watching_ && !std::exchange(armed_, true)) cq_.arm(true);
}

void CqEvents::stop_watching() noexcept {
  if (std::exchange(watching_, false)) watch_.pause();
}

}  // namespace pinion::verbs
