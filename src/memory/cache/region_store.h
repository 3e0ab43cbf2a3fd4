// The registrations of one cache: their index, their order of eviction and their end.
//
// One thread at a time, the cache's user, makes all calls but those marked otherwise. Other threads only ever
// take regions that are not in use, so the user needs the lock to start using a region but not to stop.
#pragma once

#include <atomic>
#include <mutex>

#include "base/containers/list.h"
#include "memory/budget/pin_budget.h"
#include "memory/cache/miss_history.h"
#include "memory/cache/page_index.h"
#include "observe/stats.h"

namespace pinion {

// Never held across a registration. Unlocking is a plain store, which a mutex cannot offer.
class SpinLock {
 public:
  void lock() noexcept {
    while (locked_.exchange(true, std::memory_order_acquire)) [[unlikely]] wait();
  }
  void unlock() noexcept { locked_.store(false, std::memory_order_release); }

 private:
  [[gnu::cold]] void wait() const noexcept;

  std::atomic<bool> locked_{false};
};

struct PinnedRegion : Registration {
  [[nodiscard]] Range range() const noexcept { return {start, end}; }

  Purpose purpose = Purpose::transfer;
  ListHook hook;
};

// What is cached where a new region would go.
struct Overlap {
  bool any = false;
  bool in_one_region = false;
  Range span;  // of those regions and the new one
  Access access = Access::local_read;
};

class RegionStore : public RegistrationOwner {
 public:
  RegionStore(Registrar& registrar, PinBudget& budget) : registrar_(registrar), budget_(budget) {}
  RegionStore(const RegionStore&) = delete;
  RegionStore& operator=(const RegionStore&) = delete;
  ~RegionStore();

  // Counts a reference to the cached region that holds `length` bytes at `address` with these rights.
  [[nodiscard, gnu::always_inline]] PinnedRegion* use(uintptr_t address, size_t length,
                                                      Access access) noexcept {
    const std::lock_guard lock(lock_);
    auto* region = static_cast<PinnedRegion*>(index_.find(address));
    if (!serves(region, address, length, access)) [[unlikely]] {
      region = static_cast<PinnedRegion*>(index_.find(address - page_bytes()));
      if (!serves(region, address, length, access)) return nullptr;
    }
    const uint32_t references = region->references.load(std::memory_order_relaxed);
    region->references.store(references + 1, std::memory_order_relaxed);
    if (references == 0) busy_bytes.add(region->end - region->start);
    region->reused = true;
    return region;
  }

  // Registers a range that the budget has been charged for, and refunds that on failure. Returns 0 or a
  // positive errno. The region is in use and not cached.
  [[nodiscard]] int create(Range range, Access access, Purpose purpose, PinnedRegion*& region) noexcept;
  // Makes a region findable, if there is memory. Nothing may overlap it.
  void cache(PinnedRegion& region) noexcept;
  // For a region that is neither cached nor in use any more.
  void destroy(PinnedRegion& region) noexcept;

  [[nodiscard]] Overlap survey(Range pages) noexcept;
  // These take regions out of the cache. One that is in use lives until its last reference goes.
  void displace(Range pages) noexcept;
  void invalidate(Range range) noexcept;
  // Returns the bytes released, or 0 if nothing is idle. Any thread.
  size_t evict_one() noexcept;

  [[nodiscard]] MissReason past_of(Range pages) noexcept;
  void note_miss(Range pages, MissReason reason) noexcept;

  // Any thread.
  [[nodiscard]] size_t idle_bytes() const noexcept;
  [[nodiscard]] CacheStats& stats() const noexcept { return *stats_; }

  // In the child of a fork the keys are the parent's, and the lock may be held by a thread that is not there.
  void abandon() noexcept { abandoned_ = true; }
  [[nodiscard]] bool abandoned() const noexcept { return abandoned_; }

 private:
  using Regions = List<PinnedRegion, &PinnedRegion::hook>;

  static bool serves(const PinnedRegion* region, uintptr_t address, size_t length, Access access) noexcept {
    return region != nullptr && address < region->end && length - 1 < region->end - address &&
           allows(region->access, access);
  }
  static Range indexed_part(Range pages) noexcept;

  // Gives up the lock to deregister a region that is not in use.
  void uncache(PinnedRegion& region, std::unique_lock<SpinLock>& lock) noexcept;
  void unpin(const PinnedRegion& region) noexcept;

  SpinLock lock_;
  PageIndex index_;
  StatsSlot<CacheStats> stats_;
  Registrar& registrar_;
  PinBudget& budget_;
  Regions cached_;    // the next to be considered for eviction first
  Regions uncached_;  // all in use
  MissHistory history_;
  Stat transfer_bytes_;
  bool abandoned_ = false;
};

}  // namespace pinion
