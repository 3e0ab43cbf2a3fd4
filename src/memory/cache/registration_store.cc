// Finding, adding and removing the registrations of one cache.
#include "memory/cache/registration_store.h"

#include <cerrno>
#include <new>

#include "memory/gpu/device_registrar.h"
#include "observe/trace.h"

namespace pinion {
namespace {

bool in_use(const PinnedRegion& region) noexcept { return region.references.load() != 0; }

// A region's last page is left out of the index, so that neighbouring buffers which share a page do not
// replace each other. Searches make up for it by starting one page early.
Range indexed_part(Range pages) noexcept {
  const size_t page = page_bytes();
  return {pages.start, std::max(pages.end - page, pages.start + page)};
}

}  // namespace

// Holds the store's lock while regions are taken out, and deregisters the idle ones after unlocking.
class RegistrationStore::Removal {
 public:
  explicit Removal(RegistrationStore& store) noexcept : store_(store) { store_.mutex_.lock(); }
  ~Removal() {
    store_.mutex_.unlock();
    idle_.clear_and_dispose([this](PinnedRegion* region) {
      store_.deregister(*region);
      store_.budget_.end_leaving(transfer_bytes(*region));
      delete region;
    });
  }

  void take(PinnedRegion& region) noexcept {
    if (!in_use(region)) store_.budget_.begin_leaving(transfer_bytes(region));
    if (region.cached.exchange(false)) {
      store_.index_.erase(store_.index_.iterator_to(region));
      store_.stats_->regions.sub();
      if (!in_use(region)) store_.idle_bytes_.sub(region.range.size());
    }
    region.hook.unlink();
    (in_use(region) ? store_.uncached_ : idle_).push_back(region);
  }

 private:
  static size_t transfer_bytes(const PinnedRegion& region) noexcept {
    return region.purpose == Purpose::transfer ? region.range.whole_pages().size() : 0;
  }

  RegistrationStore& store_;
  Regions idle_;
};

void release(Registration& registration) noexcept {
  if (registration.device != nullptr) [[unlikely]] {
    if (registration.references.fetch_sub(1) != 1) return;
    registration.device->unpin(registration.keys);
    return delete &registration;
  }
  auto& region = static_cast<PinnedRegion&>(registration);
  for (uint32_t count = region.references.load(); count > 1;)
    if (region.references.compare_exchange_weak(count, count - 1)) return;
  if (region.store == nullptr) {
    delete &region;
  } else {
    region.store->release(region);
  }
}

// The protection domain is about to go, so even regions in use are deregistered. Their Pins stay valid
// objects.
RegistrationStore::~RegistrationStore() {
  remove(all_addresses);
  uncached_.clear_and_dispose([this](PinnedRegion* region) {
    deregister(*region);
    region->store = nullptr;
  });
}

template <class Visit>
void RegistrationStore::for_each_indexed(Range keys, Visit visit) noexcept {
  auto next = index_.upper_bound(keys.start);
  if (next != index_.begin() && indexed_part(std::prev(next)->range).end > keys.start) --next;
  while (next != index_.end() && next->range.start < keys.end) visit(*next++);
}

// Of the regions that start at or before the range, only the last two can reach it.
PinnedRegion* RegistrationStore::find(Range range, Access access) noexcept {
  const std::lock_guard lock(mutex_);
  auto region = index_.upper_bound(range.start);
  for (int tried = 0; tried < 2 && region != index_.begin(); ++tried) {
    if (!(--region)->range.contains(range) || !allows(region->access, access)) continue;
    if (region->references.fetch_add(1) == 0) {
      idle_bytes_.sub(region->range.size());
      busy_bytes_.add(region->range.size());
    }
    region->reused = true;
    return &*region;
  }
  return nullptr;
}

int RegistrationStore::create(Range range, Access access, Purpose purpose, PinnedRegion*& region) noexcept {
  region = new (std::nothrow) PinnedRegion;
  const int error =
      region != nullptr ? registrar_.pin(range.address(), range.size(), access, region->keys) : ENOMEM;
  if (error != 0) {
    delete std::exchange(region, nullptr);
    budget_.refund(range.whole_pages().size(), purpose);
    return error;
  }
  region->range = range;
  region->access = access;
  region->store = this;
  region->purpose = purpose;
  budget_.note_peak();
  const std::lock_guard lock(mutex_);
  uncached_.push_back(*region);
  if (purpose == Purpose::transfer) busy_bytes_.add(range.size());
  if (purpose != Purpose::queue) {
    stats_->registrations.add();
    trace(TraceEvent::registration, range.start, range.size());
  }
  return 0;
}

// Another thread may have applied an unmap while this region was being pinned, and so could not remove it.
// Read under the lock, the caller's own reader shows all such unmaps.
void RegistrationStore::insert(PinnedRegion& region, UnmapReader& unmaps, size_t max_count) noexcept {
  Removal removal(*this);
  const Range keys = indexed_part(region.range);
  bool unmapped = false;
  unmaps.drain(
      [&](UnmapEvent event) { unmapped = unmapped || event.range.whole_pages().overlaps(region.range); });
  if (unmapped) return history_.note(keys, MissReason::unmapped);
  for_each_indexed(keys, [&](PinnedRegion& other) { removal.take(other); });
  if (stats_->regions.get() >= max_count) return;
  index_.insert(region);
  region.cached = true;
  region.hook.unlink();
  cached_.push_back(region);
  stats_->regions.add();
}

void RegistrationStore::release(PinnedRegion& region) noexcept {
  if (abandoned_) return;
  Removal removal(*this);
  if (region.references.fetch_sub(1) != 1) return;
  if (region.purpose == Purpose::transfer) busy_bytes_.sub(region.range.size());
  if (region.cached) {
    idle_bytes_.add(region.range.size());
  } else {
    removal.take(region);
  }
}

void RegistrationStore::remove(Range pages) noexcept {
  Removal removal(*this);
  for_each_indexed(indexed_part(pages), [&](PinnedRegion& region) { removal.take(region); });
}

void RegistrationStore::apply_unmaps() noexcept {
  if (applied_unmaps_.load(std::memory_order_acquire) == published_unmaps()) return;
  Removal removal(*this);
  unmaps_.drain([&](UnmapEvent event) { invalidate(event.range, removal); });
  applied_unmaps_.store(unmaps_.position(), std::memory_order_release);
}

void RegistrationStore::invalidate(Range range, Removal& removal) noexcept {
  const Range pages = range.whole_pages();
  for_each_indexed({pages.start - std::min(pages.start, page_bytes()), pages.end}, [&](PinnedRegion& region) {
    if (!region.range.overlaps(pages)) return;
    stats_->invalidations.add();
    trace(TraceEvent::unmap, region.range.start, region.range.size());
    history_.note(indexed_part(region.range), MissReason::unmapped);
    removal.take(region);
  });
}

// The clock algorithm: a second chance for regions that were reused approximates "least recently used".
size_t RegistrationStore::evict_one() noexcept {
  if (idle_bytes() == 0) return 0;
  Removal removal(*this);
  for (uint64_t steps = 2 * stats_->regions.get(); steps > 0; --steps) {
    PinnedRegion& region = cached_.front();
    if (std::exchange(region.reused, false) || in_use(region)) {
      cached_.splice(cached_.end(), cached_, cached_.begin());
      continue;
    }
    stats_->evictions.add();
    trace(TraceEvent::eviction, region.range.start, region.range.size());
    history_.note(indexed_part(region.range), MissReason::evicted);
    removal.take(region);
    return region.range.size();
  }
  return 0;
}

// Bounded, since other threads may be filling the cache meanwhile.
void RegistrationStore::evict_all() noexcept {
  for (uint64_t left = stats_->regions.get(); left > 0 && evict_one() != 0; --left) {
  }
}

Overlap RegistrationStore::overlap_with(Range pages) noexcept {
  const std::lock_guard lock(mutex_);
  Overlap overlap{.span = pages, .past_reason = history_.reason_for(indexed_part(pages))};
  for_each_indexed(indexed_part(pages), [&](const PinnedRegion& region) {
    overlap.any = true;
    overlap.in_one_region = overlap.in_one_region || region.range.contains(pages);
    overlap.span = overlap.span.joined(region.range);
    overlap.access = overlap.access | region.access;
  });
  return overlap;
}

void RegistrationStore::note_miss(Range pages, MissReason reason) noexcept {
  const std::lock_guard lock(mutex_);
  history_.note(indexed_part(pages), reason);
}

void RegistrationStore::deregister(const PinnedRegion& region) noexcept {
  registrar_.unpin(region.keys);
  budget_.refund(region.range.whole_pages().size(), region.purpose);
  if (region.purpose != Purpose::queue)
    trace(TraceEvent::deregistration, region.range.start, region.range.size());
}

}  // namespace pinion
