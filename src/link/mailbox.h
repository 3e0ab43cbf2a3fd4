// How a connector tells its endpoint which connections have changed.
#pragma once

#include <sys/eventfd.h>

#include <atomic>

#include "base/containers/list.h"

namespace pinion {

// A connection is in it once at most, and leaves when it is destroyed. Every method but has_events() needs
// the connector's lock, which also guards the state that the endpoint then reads.
template <class Connection, ListHook Connection::*Hook>
class Mailbox {
 public:
  // Cheap enough for every poll.
  [[nodiscard]] bool has_events() const noexcept { return has_events_.load(std::memory_order_relaxed); }

  // From now on each event also signals this eventfd.
  void wake_through(int eventfd) noexcept { eventfd_ = eventfd; }

  void post(Connection& connection) noexcept {
    if (!(connection.*Hook).is_linked()) changed_.push_back(connection);
    request_poll();
  }

  // Makes has_events() true until the next take(). A wake-up alone could be drained just before a sleep.
  void request_poll() noexcept {
    has_events_.store(true);
    if (eventfd_ >= 0) eventfd_write(eventfd_, 1);
  }

  // The connection that changed first, or null.
  [[nodiscard]] Connection* take() noexcept {
    Connection* oldest = changed_.empty() ? nullptr : &changed_.front();
    if (oldest != nullptr) changed_.pop_front();
    has_events_.store(!changed_.empty(), std::memory_order_relaxed);
    return oldest;
  }

 private:
  std::atomic<bool> has_events_{false};
  int eventfd_ = -1;
  List<Connection, Hook> changed_;
};

}  // namespace pinion
