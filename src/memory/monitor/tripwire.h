// Lets a key be killed before the call that replaces its pages returns. A cache can look in the unmap log
// before each use, but a peer's adapter looks nowhere.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/containers/list.h"
#include "memory/monitor/unmap_log.h"

namespace pinion {

class Tripwire {
 public:
  Tripwire() = default;
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;

  // `trip` follows the first unmap of these watched pages that is published from now on. Throws Error.
  void arm(Range pages);
  // On return, `trip` is not running and never will.
  void disarm() noexcept;

  [[nodiscard]] static bool any_is_armed() noexcept;
  // For a monitor that has published an unmap whose caller has not gone on yet: waits until every wire on it
  // has tripped. Takes no lock. Gives up after a second, since `trip` may need a lock that the caller holds.
  static void await_trips() noexcept;

 protected:
  ~Tripwire() = default;

 private:
  class Keeper;

  // Runs on a thread of its own, and so may lock and free.
  virtual void trip() noexcept = 0;

  Keeper* keeper_ = nullptr;
  Range pages_;
  uint64_t armed_at_ = 0;  // a position in the log
  ListHook hook_;
};

}  // namespace pinion
