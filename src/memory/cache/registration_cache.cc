// What to pin for a request: nothing on a hit, else all of it, a chunk of it, or more than it.
#include "memory/cache/registration_cache.h"

#include <rdma/fi_errno.h>

#include <cerrno>
#include <optional>
#include <tuple>

#include "memory/budget/free_ram.h"
#include "memory/cache/pinner.h"
#include "memory/monitor/tripwire.h"
#include "observe/trace.h"

namespace pinion {
namespace {

// New memory is pinned in chunks of this size, each while the one before it is on the wire.
constexpr size_t chunk_bytes = size_t{2} << 20;
// Below this, copying is cheaper than pinning.
constexpr size_t least_chunk_bytes = size_t{16} << 10;

// What acquire, acquire_prefix and acquire_if_cheap ask for.
enum class Need : uint8_t { whole, prefix, cheap_prefix };

// `unconfirmed`: a region was found, but the monitor could not tell in time whether its pages are current.
enum class Lookup : uint8_t { hit, miss, unconfirmed };

struct Request {
  Range range;
  Access access;
  Need need;
};

struct Plan {
  Range wanted;  // the request's pages that are to be pinned
  Range pages;   // those, with any cached regions that the new one replaces
  Access access;
  MissReason reason;
  std::optional<UnmapReader> unmaps;  // since before the plan was made; empty if it is not to be cached
};

bool is_valid(const void* address, size_t length) noexcept {
  return address != nullptr && length != 0 && Range::of(address, length).size() == length;
}

Access without_remote_write(Access access) noexcept {
  return static_cast<Access>(static_cast<uint8_t>(access) & ~static_cast<uint8_t>(Access::remote_write));
}

// The adapter's keys serve all ranks of the node.
size_t default_max_count(const RegistrarLimits& limits) noexcept {
  const size_t half = std::max<size_t>(limits.max_regions / 2, 1);
  return std::max(half / online_cores(), std::min<size_t>(half, 1024));
}

bool turns_caching_off(const Settings& settings) noexcept {
  return settings.cache_max_bytes == size_t{0} || settings.cache_max_count == size_t{0};
}

class WatchedLease final : public Lease, public Tripwire {
 public:
  using Lease::Lease;
  ~WatchedLease() override { disarm(); }

 private:
  void trip() noexcept override { revoke(); }
};

}  // namespace

class RegistrationCache::Policy {
 public:
  Policy(Registrar& registrar, const Settings& settings)
      : member_(registrar, turns_caching_off(settings) ? MonitorChoice::none : settings.monitor),
        pinner_(member_, registrar.limits()),
        max_count_(settings.cache_max_count.value_or(default_max_count(pinner_.limits()))) {
    member_.budget().configure(settings.cache_max_bytes);
  }

  int acquire(const void* address, size_t length, Access access, Need need, Pin& pin) noexcept;
  int register_exact(const void* address, size_t length, Access access, Purpose purpose, Pin& pin) noexcept;

  RegistrationStore& store() noexcept { return member_.store(); }
  PinBudget& budget() noexcept { return member_.budget(); }
  Pinner& pinner() noexcept { return pinner_; }
  Monitor* monitor() noexcept { return member_.monitor(); }

 private:
  // Looks for a region that holds the first `least_bytes` of the request.
  [[nodiscard]] Lookup look_up(const Request& request, size_t least_bytes, Pin& pin) noexcept;
  [[nodiscard]] int pin_after_miss(const Request& request, size_t room, bool may_cache, Pin& pin) noexcept;
  [[nodiscard]] Range first_pages(const Request& request, size_t room) noexcept;
  [[nodiscard]] Plan make_plan(Range wanted, Access access, size_t room, bool may_cache) noexcept;
  [[nodiscard]] PinnedRegion* pin_planned(const Request& request, Plan& plan, Purpose purpose,
                                          FailedPin& failure) noexcept;
  int refuse(const void* address, size_t length) noexcept;
  // The most that one region may take and leave the cache useful to others.
  [[nodiscard]] size_t largest_region(size_t room) const noexcept {
    return std::min(room / 2, pinner_.limits().max_region_bytes);
  }

  ProcessMemory::Member member_;
  Pinner pinner_;
  const size_t max_count_;
};

int RegistrationCache::Policy::acquire(const void* address, size_t length, Access access, Need need,
                                       Pin& pin) noexcept {
  if (store().abandoned()) return -FI_ENOMEM;
  if (!is_valid(address, length)) return need == Need::cheap_prefix ? -FI_EINVAL : refuse(address, length);
  const Request request{Range::of(address, length), access, need};
  Lookup lookup = look_up(request, length, pin);
  if (lookup == Lookup::hit) return 0;
  const size_t room = budget().room_for(Purpose::transfer);
  // A buffer that is too large for one region is served by the chunks that it has.
  if (lookup == Lookup::miss && need != Need::whole &&
      request.range.whole_pages().size() > largest_region(room))
    lookup = look_up(request, least_chunk_bytes / 2, pin);
  return lookup == Lookup::hit ? 0 : pin_after_miss(request, room, lookup == Lookup::miss, pin);
}

// The monitor's check is a system call, so it is made with a reference held and no lock.
Lookup RegistrationCache::Policy::look_up(const Request& request, size_t least_bytes, Pin& pin) noexcept {
  store().apply_unmaps();
  PinnedRegion* region = store().find(request.range.prefix(least_bytes), request.access);
  if (region == nullptr) return Lookup::miss;
  Pin found(region);
  const Range used = request.range.prefix(region->range.end - request.range.start);
  if (!member_.monitor()->is_current(used)) return Lookup::unconfirmed;
  store().apply_unmaps();
  if (!region->cached) return Lookup::miss;
  store().stats().hits.add_shared();
  trace(TraceEvent::hit, used.start, used.size());
  pin = std::move(found);
  return Lookup::hit;
}

int RegistrationCache::Policy::pin_after_miss(const Request& request, size_t room, bool may_cache,
                                              Pin& pin) noexcept {
  const Range wanted = first_pages(request, room);
  const size_t busy = store().busy_bytes() + wanted.size();
  if (request.need == Need::cheap_prefix && busy > room / 4) return -FI_EAGAIN;
  // What the application holds must not use up the room that transfers need, nor RAM that it never touches.
  const bool outside_cache = request.need == Need::whole && (busy > room / 4 * 3 || !fits_ram_share(wanted));
  Plan plan = make_plan(wanted, request.access, outside_cache ? 0 : room, may_cache);
  if (outside_cache) plan.unmaps.reset();
  FailedPin failure{};
  PinnedRegion* region =
      pin_planned(request, plan, outside_cache ? Purpose::application : Purpose::transfer, failure);
  if (region == nullptr && request.need == Need::cheap_prefix) return -FI_EAGAIN;

  store().stats().misses[static_cast<size_t>(plan.reason)].add_shared();
  trace(TraceEvent::miss, request.range.start, request.range.size(), static_cast<uint16_t>(plan.reason));
  if (region == nullptr)
    return pinner_.report({request.range.address(), request.range.size(), failure.error, failure.cause});
  if (region->range.end < request.range.end) store().stats().chunked.add_shared();
  pin = Pin(region);
  return 0;
}

// A buffer that is seen again is worth one registration; a new one may never come back.
Range RegistrationCache::Policy::first_pages(const Request& request, size_t room) noexcept {
  const Range pages = request.range.whole_pages();
  if (request.need == Need::whole) return pages;
  const size_t page = page_bytes();
  if (pages.size() <= largest_region(room) &&
      (pages.size() <= chunk_bytes + page || store().overlap_with(pages.prefix(page)).any))
    return pages;
  const size_t chunk =
      std::min(std::clamp(room / 4, least_chunk_bytes, chunk_bytes), pinner_.limits().max_region_bytes);
  return pages.prefix(std::max(chunk / page, size_t{1}) * page);
}

// The order matters: watch, start reading unmaps, look at the cached neighbours, and only then pin. Whatever
// replaces a page of the new region from then on is seen when the region is inserted, or later.
Plan RegistrationCache::Policy::make_plan(Range wanted, Access access, size_t room, bool may_cache) noexcept {
  Plan plan{wanted, wanted, access, MissReason::no_monitor, {}};
  Monitor* monitor = member_.monitor();
  if (monitor == nullptr) return plan;
  plan.reason = MissReason::unwatchable;
  if (may_cache && monitor->watch(wanted)) plan.unmaps.emplace();
  if (monitor->stopped()) return {wanted, wanted, access, MissReason::no_monitor, {}};
  if (!plan.unmaps) return plan;
  store().apply_unmaps();

  const Overlap overlap = store().overlap_with(wanted);
  plan.reason = overlap.past_reason;
  if (!overlap.any) return plan;
  plan.reason = overlap.in_one_region ? MissReason::more_rights : MissReason::larger_range;
  if (overlap.span.size() > largest_region(room)) return plan;
  // Pinning a large region anew for each small slice that sticks out of it would take quadratic time. Such a
  // slice goes uncached, unless it comes back.
  const bool merge = overlap.in_one_region || overlap.past_reason == MissReason::larger_range ||
                     overlap.span.size() <= std::max(4 * wanted.size(), chunk_bytes);
  if (merge) {
    plan.pages = overlap.span;
    plan.access = access | without_remote_write(overlap.access);
  } else {
    plan.unmaps.reset();
    store().note_miss(wanted, MissReason::larger_range);
  }
  return plan;
}

PinnedRegion* RegistrationCache::Policy::pin_planned(const Request& request, Plan& plan, Purpose purpose,
                                                     FailedPin& failure) noexcept {
  // The regions that the new one replaces go first, so that it can have their room and keys.
  if (plan.unmaps) {
    store().remove(plan.pages);
    if (store().stats().regions.get() >= max_count_) store().evict_one();
  }
  PinnedRegion* region = pinner_.pin(plan.pages, plan.access, purpose, failure);
  // The wider range or rights may be what failed: part of it can be read-only.
  if (region == nullptr && (plan.pages != plan.wanted || plan.access != request.access))
    region = pinner_.pin(plan.wanted, request.access, purpose, failure);
  const size_t least = std::max(least_chunk_bytes, page_bytes());
  for (Range pages = plan.wanted; region == nullptr && request.need == Need::prefix &&
                                  failure.cause != PinFailure::bad_range && pages.size() > least;) {
    pages = pages.prefix(std::clamp(pages.size() / 2, least, chunk_bytes)).whole_pages();
    region = pinner_.pin(pages, request.access, purpose, failure);
  }
  if (region != nullptr && plan.unmaps) store().insert(*region, *plan.unmaps, max_count_);
  return region;
}

int RegistrationCache::Policy::refuse(const void* address, size_t length) noexcept {
  const FailedPin failure{address, length, EINVAL, PinFailure::bad_range};
  record(failure);
  return pinner_.report(failure);
}

int RegistrationCache::Policy::register_exact(const void* address, size_t length, Access access,
                                              Purpose purpose, Pin& pin) noexcept {
  if (store().abandoned()) return -FI_ENOMEM;
  if (!is_valid(address, length)) return refuse(address, length);
  store().apply_unmaps();
  FailedPin failure{};
  PinnedRegion* region = pinner_.pin(Range::of(address, length), access, purpose, failure);
  if (region == nullptr) return pinner_.report(failure);
  pin = Pin(region);
  return 0;
}

// In make_plan's order. What replaces a page before the wire is armed shows in `unmaps`.
int RegistrationCache::lease(const void* address, size_t length, Access access, bool pages_stay,
                             std::unique_ptr<Lease>& lease) {
  const Range pages = Range::of(address, length).whole_pages();
  Monitor* monitor = policy_->store().abandoned() ? nullptr : policy_->monitor();
  if (!pages_stay && (monitor == nullptr || !monitor->prepare_for_tripwires() || !monitor->watch(pages) ||
                      !monitor->is_current(pages))) {
    return 0;
  }
  UnmapReader unmaps;
  Pin pin;
  if (const int error = register_exact(address, length, access | Access::own_base, pin)) return error;
  if (pages_stay) {
    lease = std::make_unique<Lease>(std::move(pin));
    return 0;
  }
  auto watched = std::make_unique<WatchedLease>(std::move(pin));
  watched->arm(pages);
  bool current = monitor->is_current(pages) && !monitor->stopped();
  unmaps.drain([&](UnmapEvent event) { current = current && !event.range.whole_pages().overlaps(pages); });
  if (current) lease = std::move(watched);
  return 0;
}

RegistrationCache::RegistrationCache(Registrar& registrar, const Settings& settings)
    : policy_(std::make_unique<Policy>(registrar, settings)) {}

// In the child of a fork, deregistering would destroy the parent's keys.
RegistrationCache::~RegistrationCache() {
  if (policy_->store().abandoned()) std::ignore = policy_.release();
}

int RegistrationCache::acquire(const void* address, size_t length, Access access, Pin& pin) noexcept {
  return policy_->acquire(address, length, access, Need::whole, pin);
}

int RegistrationCache::acquire_prefix(const void* address, size_t length, Access access, Pin& pin) noexcept {
  return policy_->acquire(address, length, access, Need::prefix, pin);
}

bool RegistrationCache::acquire_if_cheap(const void* address, size_t length, Access access,
                                         Pin& pin) noexcept {
  return policy_->acquire(address, length, access, Need::cheap_prefix, pin) == 0;
}

int RegistrationCache::register_exact(const void* address, size_t length, Access access, Pin& pin) noexcept {
  return policy_->register_exact(address, length, access, Purpose::application, pin);
}

int RegistrationCache::register_queue(const void* address, size_t length, Access access, Pin& pin) noexcept {
  return policy_->register_exact(address, length, access, Purpose::queue, pin);
}

size_t RegistrationCache::queue_allowance() const noexcept {
  return policy_->store().abandoned() ? 0 : policy_->budget().queue_allowance();
}

bool RegistrationCache::make_room(size_t wanted_bytes) noexcept {
  return !policy_->store().abandoned() && policy_->pinner().make_room(wanted_bytes);
}

void RegistrationCache::flush() noexcept {
  collect();
  if (!policy_->store().abandoned()) policy_->store().evict_all();
}

void RegistrationCache::collect() noexcept {
  if (!policy_->store().abandoned()) policy_->store().apply_unmaps();
}

const CacheStats& RegistrationCache::stats() const noexcept { return policy_->store().stats(); }

}  // namespace pinion
