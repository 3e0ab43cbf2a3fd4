// What all caches of a process share: the budget, the monitor, and each other's idle registrations. It exists
// while any cache does. The child of a fork leaves it behind and starts afresh.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>

#include "memory/budget/pin_budget.h"
#include "memory/cache/region_store.h"
#include "memory/monitor/monitor.h"

namespace pinion {

class ProcessMemory {
 public:
  // A cache's share of it, with the cache's own store.
  class Member {
   public:
    // Throws Error if the monitor is named and cannot start.
    Member(Registrar& registrar, MonitorChoice choice);
    Member(const Member&) = delete;
    Member& operator=(const Member&) = delete;
    ~Member();

    [[nodiscard]] RegionStore& store() noexcept { return store_; }
    [[nodiscard]] Monitor* monitor() const noexcept { return monitor_; }
    [[nodiscard]] PinBudget& budget() const noexcept { return process_->budget_; }
    // Evicts idle registrations of any cache until `bytes` are free or none is left; false if there was none.
    bool reclaim(size_t bytes) noexcept;

   private:
    friend class ProcessMemory;
    struct Leave {
      void operator()(ProcessMemory* process) const noexcept;
    };

    std::unique_ptr<ProcessMemory, Leave> process_;
    Monitor* monitor_ = nullptr;
    RegionStore store_;
    // A cache that has lain unused through many evictions gives way first.
    uint64_t lookups_seen_ = 0;
    uint64_t evictions_slept_through_ = 0;
    ListHook hook_;
  };

 private:
  static ProcessMemory* join();
  static void after_fork_in_child() noexcept;
  Monitor* monitor_for(MonitorChoice choice);
  size_t evict_one() noexcept;

  size_t users_ = 0;
  PinBudget budget_;
  // By choice. All domains read one environment, so in practice one is set.
  std::array<std::optional<std::unique_ptr<Monitor>>, static_cast<size_t>(MonitorChoice::none) + 1> monitors_;
  std::mutex members_mutex_;
  List<Member, &Member::hook_> members_;
};

}  // namespace pinion
