// A monitor learns when pages are replaced and publishes that in the unmap log. The side that learns never
// allocates, frees, deregisters or takes a lock. The calls below are the caches' side, and are thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <boost/icl/interval_set.hpp>
#include <memory>
#include <mutex>

#include "config/settings.h"
#include "memory/mappings.h"
#include "memory/monitor/unmap_log.h"

namespace pinion {

class Monitor {
 public:
  // By itself it learns nothing, and relies on the program to call report_unmap.
  explicit Monitor(MonitorChoice kind) noexcept : kind_(kind) {}
  virtual ~Monitor() = default;

  [[nodiscard]] MonitorChoice kind() const noexcept { return kind_; }
  // Whether any change to these pages will be published from now on. A watch covers whole mappings and lasts
  // as long as they do, so no registration can take it away from another.
  [[nodiscard]] bool watch(Range pages) noexcept;
  // Asked before each hit: whether every change so far to this watched range is in the log. Waits for no
  // lock.
  [[nodiscard]] virtual bool is_current(Range /*range*/) noexcept { return true; }
  // Whether every call that replaces watched pages will wait for the tripwires. It may patch code.
  // The libraries behind the external monitor report an unmap, but cannot be made to wait.
  [[nodiscard]] virtual bool prepare_for_tripwires() noexcept { return kind_ != MonitorChoice::external; }
  // It has stopped for good, and watches nothing.
  [[nodiscard]] bool stopped() const noexcept { return stopped_.load(std::memory_order_acquire); }
  // For the child of a fork, which never uses or destroys the monitor.
  virtual void abandon() noexcept {}

 protected:
  [[gnu::cold]] void stop(const char* why) noexcept;

 private:
  // Starts to watch as much of `mapping` as is wise, and at least its part of `pages`. Empty on failure.
  virtual Range watch_mapping(const Mapping& mapping, Range /*pages*/) noexcept { return mapping.range; }

  bool watch_mappings(Range pages);
  void forget(Range range) noexcept;

  MonitorChoice kind_;
  std::atomic<bool> stopped_{false};

  // What is known about mappings, since asking the kernel can take a pass over all of them.
  std::mutex mutex_;
  UnmapReader events_;
  boost::icl::interval_set<uintptr_t> watched_;
  // File mappings that were refused lately. Their unmaps are not reported, so each is checked before use.
  std::array<Range, 16> refused_{};
  size_t refusals_ = 0;
};

// Held while a monitor starts, ends or patches code, and across fork, so that a child never inherits any of
// that half done.
inline constinit std::mutex monitor_setup_mutex;

// Null for `none`, and for `automatic` without a complete monitor. Throws Error if a named one cannot start.
std::unique_ptr<Monitor> start_monitor(MonitorChoice choice);

// Each throws Error with the cause and the cure. A userfaultfd monitor that the user has `named` also runs
// where it cannot see guard pages.
std::unique_ptr<Monitor> start_userfaultfd_monitor(bool named);
std::unique_ptr<Monitor> start_memhooks_monitor();
// Listens to Open MPI or UCX. Without either, it relies on the program to call report_unmap.
std::unique_ptr<Monitor> start_external_monitor();

}  // namespace pinion
