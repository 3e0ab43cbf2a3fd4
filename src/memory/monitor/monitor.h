// A monitor learns when pages are replaced and publishes that in the unmap log. The side that learns never
// allocates, frees, deregisters or takes a lock. The calls below are the caches' side, and are thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "config/settings.h"
#include "memory/mappings.h"
#include "memory/monitor/unmap_log.h"

namespace pinion {

class Monitor {
 public:
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  virtual ~Monitor() = default;

  [[nodiscard]] MonitorChoice kind() const noexcept { return kind_; }
  // Whether any change to these pages will be published from now on. A watch covers whole mappings and lasts
  // as long as they do, so no registration can take it away from another.
  [[nodiscard]] bool watch(Range pages) noexcept;
  // Asked before each hit: whether every change so far to this watched range is in the log.
  [[nodiscard]] bool is_current(Range range) noexcept { return !reports_late_ || catch_up(range); }
  // It has stopped for good, and watches nothing.
  [[nodiscard]] bool deaf() const noexcept { return deaf_.load(std::memory_order_acquire); }
  // For the child of a fork, which never uses or destroys the monitor.
  virtual void abandon() noexcept {}

 protected:
  Monitor(MonitorChoice kind, bool reports_late) noexcept : kind_(kind), reports_late_(reports_late) {}
  [[gnu::cold]] void go_deaf(const char* why) noexcept;

 private:
  // Starts to watch as much of `mapping` as is wise, and at least its part of `pages`. Empty on failure.
  virtual Range arm(const Mapping& mapping, Range /*pages*/) noexcept { return mapping.range; }
  virtual bool catch_up(Range /*range*/) noexcept { return true; }

  bool watch_mappings(Range pages);
  [[nodiscard]] bool is_watched(Range pages) const noexcept;
  void remember(Range range);
  void forget(Range range) noexcept;

  MonitorChoice kind_;
  bool reports_late_;
  std::atomic<bool> deaf_{false};

  // What is known about mappings, since asking the kernel can take a pass over all of them.
  std::mutex mutex_;
  UnmapReader events_;
  std::map<uintptr_t, uintptr_t> watched_;  // end to start, with neighbours joined
  std::array<Range, 16> refused_{};         // their ends go unreported, so each is confirmed before use
  size_t refusals_ = 0;
};

// Each throws Error with the cause and the cure.
std::unique_ptr<Monitor> start_userfaultfd_monitor();
std::unique_ptr<Monitor> start_memhooks_monitor();
// Listens to Open MPI or UCX. With `host_reports`, it starts without either and relies on report_unmap.
std::unique_ptr<Monitor> start_external_monitor(bool host_reports);

// Null for `none`, and for `automatic` when no monitor works. Throws Error if a named one cannot start.
std::unique_ptr<Monitor> start_monitor(MonitorChoice choice);

// Replaces pages in several ways, and throws Error if `monitor` misses one.
void self_test(Monitor& monitor);

}  // namespace pinion
