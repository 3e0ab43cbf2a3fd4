// What all caches of a process share: the budget, the monitor, and each other's idle registrations. It exists
// while any cache does. The child of a fork leaves it behind and starts afresh. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "memory/budget/pin_budget.h"
#include "memory/cache/registration_store.h"
#include "memory/monitor/monitor.h"

namespace pinion {

class ProcessMemory {
 public:
  // A cache's share of it, with the cache's own store.
  class Member {
   public:
    // Throws Error if the monitor is named and cannot start.
    Member(Registrar& registrar, MonitorChoice choice);
    ~Member();

    [[nodiscard]] RegistrationStore& store() noexcept { return store_; }
    [[nodiscard]] Monitor* monitor() const noexcept { return monitor_; }
    [[nodiscard]] PinBudget& budget() const noexcept { return process_->budget_; }
    // Evicts idle registrations of any cache until `bytes` are free or none is left; false if there was none.
    bool reclaim(size_t bytes) noexcept { return process_->reclaim(bytes); }

   private:
    struct Leave {
      void operator()(ProcessMemory* process) const noexcept;
    };

    std::unique_ptr<ProcessMemory, Leave> process_;
    Monitor* monitor_ = nullptr;
    RegistrationStore store_;
  };

 private:
  struct Cache {
    RegistrationStore* store;
    bool hidden_from_children;
    uint64_t lookups_seen = 0;
    uint64_t evictions_since_use = 0;  // in any cache, since `lookups_seen` last changed
  };

  static ProcessMemory* join();
  static void before_fork() noexcept;
  static void after_fork_in_child() noexcept;
  Monitor* monitor_for(MonitorChoice choice);
  bool reclaim(size_t bytes) noexcept;
  size_t evict_one() noexcept;

  size_t users_ = 0;
  PinBudget budget_;
  // All domains read one environment, so in practice there is one entry. Null where nothing is cached.
  std::map<MonitorChoice, std::unique_ptr<Monitor>> monitors_;
  std::mutex caches_mutex_;
  std::vector<Cache> caches_;
};

}  // namespace pinion
