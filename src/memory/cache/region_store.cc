#include "memory/cache/region_store.h"

#include <sched.h>

#include <cerrno>
#include <ctime>
#include <new>

#include "base/os/cancel_state.h"
#include "observe/trace.h"

namespace pinion {
namespace {

bool in_use(const PinnedRegion& region) noexcept {
  return region.references.load(std::memory_order_acquire) != 0;
}

}  // namespace

// Yielding is not enough when the holder has a lower real-time priority.
void SpinLock::wait() const noexcept {
  constexpr int yields_before_sleeping = 64;
  constexpr timespec nap{0, 20'000};
  for (int yields = 0; yields < yields_before_sleeping; ++yields) {
    if (!locked_.load(std::memory_order_relaxed)) return;
    sched_yield();
  }
  const Uncancellable uncancellable;
  nanosleep(&nap, nullptr);
}

void deregister(Registration& registration) noexcept {
  auto& region = static_cast<PinnedRegion&>(registration);
  if (region.owner == nullptr) {
    delete &region;
  } else {
    static_cast<RegionStore*>(region.owner)->destroy(region);
  }
}

// The protection domain is about to go, so even regions in use are deregistered. Their pins stay valid
// objects.
RegionStore::~RegionStore() {
  displace(all_addresses);
  uncached_.clear_and_dispose([this](PinnedRegion* region) {
    unpin(*region);
    region->owner = nullptr;
  });
}

// A region's last page is left out of the index, so that neighbouring buffers which share a page do not
// displace each other. Searches make up for it by starting one page early.
Range RegionStore::indexed_part(Range pages) noexcept {
  const size_t page = page_bytes();
  return {pages.start, std::max(pages.end - page, pages.start + page)};
}

int RegionStore::create(Range range, Access access, Purpose purpose, PinnedRegion*& region) noexcept {
  region = new (std::nothrow) PinnedRegion;
  const int error =
      region != nullptr ? registrar_.pin(range.address(), range.size(), access, region->keys) : ENOMEM;
  if (error != 0) {
    delete std::exchange(region, nullptr);
    budget_.refund(range.whole_pages().size(), purpose);
    return error;
  }
  region->start = range.start;
  region->end = range.end;
  region->owner = this;
  region->references.store(1, std::memory_order_relaxed);
  region->access = access;
  region->purpose = purpose;
  uncached_.push_back(*region);
  budget_.note_peak();
  if (purpose == Purpose::transfer) {
    busy_bytes.add(range.size());
    transfer_bytes_.add_shared(range.size());
  }
  if (purpose != Purpose::queue) {
    stats_->registrations.add();
    trace(TraceEvent::registration, range.start, range.size());
  }
  return 0;
}

void RegionStore::cache(PinnedRegion& region) noexcept {
  const std::lock_guard lock(lock_);
  if (!index_.insert(indexed_part(region.range()), region)) return;
  region.cached = true;
  region.hook.unlink();
  cached_.push_back(region);
  stats_->regions.add();
}

void RegionStore::destroy(PinnedRegion& region) noexcept {
  if (abandoned_) return;
  if (region.purpose == Purpose::transfer) {
    transfer_bytes_.sub_shared(region.range().size());
    busy_bytes.sub(region.range().size());
  }
  unpin(region);
  delete &region;
}

Overlap RegionStore::survey(Range pages) noexcept {
  const std::lock_guard lock(lock_);
  Overlap overlap{.span = pages};
  for (Range rest = indexed_part(pages);
       const auto* region = static_cast<PinnedRegion*>(index_.first_in(rest));) {
    overlap.any = true;
    overlap.in_one_region = overlap.in_one_region || region->range().contains(pages);
    overlap.span = overlap.span.joined(region->range());
    overlap.access = overlap.access | region->access;
    rest.start = indexed_part(region->range()).end;
  }
  return overlap;
}

void RegionStore::displace(Range pages) noexcept {
  for (Range rest = indexed_part(pages);;) {
    std::unique_lock lock(lock_);
    auto* region = static_cast<PinnedRegion*>(index_.first_in(rest));
    if (region == nullptr) return;
    rest.start = indexed_part(region->range()).end;
    uncache(*region, lock);
  }
}

void RegionStore::invalidate(Range range) noexcept {
  const Range pages = range.whole_pages();
  for (Range rest{pages.start - std::min(pages.start, page_bytes()), pages.end};;) {
    std::unique_lock lock(lock_);
    auto* region = static_cast<PinnedRegion*>(index_.first_in(rest));
    if (region == nullptr) return;
    rest.start = indexed_part(region->range()).end;
    if (!region->range().overlaps(pages)) continue;
    stats_->invalidations.add();
    trace(TraceEvent::unmap, region->start, region->range().size());
    history_.note(indexed_part(region->range()), MissReason::unmapped);
    uncache(*region, lock);
  }
}

// A second chance for regions that were reused approximates "least recently used" without reordering on a
// hit.
size_t RegionStore::evict_one() noexcept {
  if (idle_bytes() == 0) return 0;
  std::unique_lock lock(lock_);
  for (uint64_t steps = 2 * stats_->regions.get(); steps > 0; --steps) {
    PinnedRegion& region = cached_.front();
    if (std::exchange(region.reused, false) || in_use(region)) {
      cached_.splice(cached_.end(), cached_, cached_.begin());
      continue;
    }
    const Range range = region.range();
    stats_->evictions.add();
    trace(TraceEvent::eviction, range.start, range.size());
    history_.note(indexed_part(range), MissReason::evicted);
    uncache(region, lock);
    return range.size();
  }
  return 0;
}

MissReason RegionStore::past_of(Range pages) noexcept {
  const std::lock_guard lock(lock_);
  return history_.reason_for(indexed_part(pages));
}

void RegionStore::note_miss(Range pages, MissReason reason) noexcept {
  const std::lock_guard lock(lock_);
  history_.note(indexed_part(pages), reason);
}

size_t RegionStore::idle_bytes() const noexcept {
  const uint64_t held = transfer_bytes_.get();
  return held - std::min(held, busy_bytes.get());
}

void RegionStore::uncache(PinnedRegion& region, std::unique_lock<SpinLock>& lock) noexcept {
  index_.erase(indexed_part(region.range()));
  stats_->regions.sub();
  region.hook.unlink();
  region.cached = false;
  if (in_use(region)) return uncached_.push_back(region);
  transfer_bytes_.sub_shared(region.range().size());
  lock.unlock();
  unpin(region);
  delete &region;
}

void RegionStore::unpin(const PinnedRegion& region) noexcept {
  const Range range = region.range();
  registrar_.unpin(region.keys);
  budget_.refund(range.whole_pages().size(), region.purpose);
  if (region.purpose != Purpose::queue) trace(TraceEvent::deregistration, range.start, range.size());
}

}  // namespace pinion
