// The registrations of one cache: their index, their order of eviction, and their removal after an unmap.
//
// Thread-safe. Its lock is never held across a call of the registrar. A region's count of references leaves
// or reaches zero only under that lock.
#pragma once

#include <atomic>
#include <boost/intrusive/set.hpp>
#include <mutex>

#include "base/containers/list.h"
#include "memory/budget/pin_budget.h"
#include "memory/cache/miss_history.h"
#include "memory/cache/pin.h"
#include "memory/monitor/unmap_log.h"
#include "observe/stats.h"

namespace pinion {

class RegistrationStore;

// Only its store writes it.
struct PinnedRegion : Registration {
  RegistrationStore* store = nullptr;  // null once the cache is gone
  Purpose purpose = Purpose::transfer;
  std::atomic<bool> cached{false};  // lookups can find it
  bool reused = false;              // since the eviction sweep last passed it
  ListHook hook;
  boost::intrusive::set_member_hook<> index_hook;
};

// What the store knows of the pages where a new region would go.
struct Overlap {
  bool any = false;  // some cached region overlaps them
  bool in_one_region = false;
  Range span;                          // of those regions and the new one
  Access access = Access::local_read;  // of those regions together
  MissReason past_reason = MissReason::first_use;
};

class RegistrationStore {
 public:
  RegistrationStore(Registrar& registrar, PinBudget& budget) : registrar_(registrar), budget_(budget) {}
  ~RegistrationStore();

  // Counts a reference to the cached region that holds `range` with these rights, if there is one.
  [[nodiscard]] PinnedRegion* find(Range range, Access access) noexcept;
  // Registers a range that the budget has been charged for, and refunds that on failure. Returns 0 or a
  // positive errno. The region has one reference and is not cached.
  [[nodiscard]] int create(Range range, Access access, Purpose purpose, PinnedRegion*& region) noexcept;
  // Caches a new region in the place of any that it overlaps, unless `max_count` others are cached or
  // `unmaps`, which started before its pages were pinned, shows that some of them have gone.
  void insert(PinnedRegion& region, UnmapReader& unmaps, size_t max_count) noexcept;
  void release(PinnedRegion& region) noexcept;

  // These take regions out of the cache. One that is in use lives until its last reference goes.
  void remove(Range pages) noexcept;
  // On return, every unmap published before the call has been applied, by this thread or another.
  void apply_unmaps() noexcept;
  // Returns the bytes released, or 0 if no region is idle.
  size_t evict_one() noexcept;
  void evict_all() noexcept;

  [[nodiscard]] Overlap overlap_with(Range pages) noexcept;
  void note_miss(Range pages, MissReason reason) noexcept;

  // Of the regions for transfers: those in use, and those that could be evicted.
  [[nodiscard]] size_t busy_bytes() const noexcept { return busy_bytes_.get(); }
  [[nodiscard]] size_t idle_bytes() const noexcept { return idle_bytes_.get(); }
  [[nodiscard]] CacheStats& stats() const noexcept { return *stats_; }

  // For the child of a fork, where the keys are the parent's and the lock's holder may not exist. Callers
  // test `abandoned` before any call but `release`.
  void abandon() noexcept { abandoned_ = true; }
  [[nodiscard]] bool abandoned() const noexcept { return abandoned_; }

 private:
  using Regions = List<PinnedRegion, &PinnedRegion::hook>;
  // By the start of their pages. Only a region's last page may lie in the next one.
  struct StartOf {
    using type = uintptr_t;
    uintptr_t operator()(const PinnedRegion& region) const noexcept { return region.range.start; }
  };
  using IndexHook = boost::intrusive::member_hook<PinnedRegion, boost::intrusive::set_member_hook<>,
                                                  &PinnedRegion::index_hook>;
  using Index = boost::intrusive::set<PinnedRegion, IndexHook, boost::intrusive::key_of_value<StartOf>>;
  class Removal;

  template <class Visit>
  void for_each_indexed(Range keys, Visit visit) noexcept;
  void invalidate(Range range, Removal& removal) noexcept;
  void deregister(const PinnedRegion& region) noexcept;

  Registrar& registrar_;
  PinBudget& budget_;
  StatsSlot<CacheStats> stats_;
  bool abandoned_ = false;

  std::mutex mutex_;  // for writing anything below
  Index index_;
  Regions cached_;    // the next to be considered for eviction first
  Regions uncached_;  // all in use
  MissHistory history_;
  UnmapReader unmaps_;
  std::atomic<uint64_t> applied_unmaps_{unmaps_.position()};  // moves once the regions are out
  Stat busy_bytes_;
  Stat idle_bytes_;
};

}  // namespace pinion
