// What to pin for a request: nothing on a hit, else all of it, a chunk of it, or more than it.
#include "memory/cache/registration_cache.h"

#include <rdma/fi_errno.h>

#include <cerrno>
#include <tuple>

#include "memory/budget/free_ram.h"
#include "memory/cache/pinner.h"
#include "observe/trace.h"

namespace pinion {
namespace {

// New memory is pinned in chunks of this size, each while the one before it is on the wire.
constexpr size_t chunk_bytes = size_t{2} << 20;
// Below this, copying is cheaper than pinning.
constexpr size_t least_chunk_bytes = size_t{16} << 10;

enum class Need : uint8_t { whole, prefix, cheap_prefix };

struct Request {
  Range range;
  Access access;
  Need need;
};

struct Plan {
  Range own;    // the request's pages that are to be pinned
  Range pages;  // those, with any cached regions that the new one replaces
  Access access;
  MissReason reason;
  bool cacheable = false;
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
  const auto cores = static_cast<size_t>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L));
  return std::max(half / cores, std::min<size_t>(half, 1024));
}

bool turns_caching_off(const Settings& settings) noexcept {
  return settings.cache_max_bytes == size_t{0} || settings.cache_max_count == size_t{0};
}

}  // namespace

class RegistrationCache::Policy {
 public:
  Policy(Registrar& registrar, const Settings& settings)
      : member_(registrar, turns_caching_off(settings) ? MonitorChoice::none : settings.monitor),
        pinner_(member_, registrar.limits()),
        max_count_(settings.cache_max_count.value_or(default_max_count(pinner_.limits()))) {
    member_.budget().configure(settings.cache_max_bytes);
  }

  [[gnu::always_inline]] int acquire(const void* address, size_t length, Access access, Need need,
                                     Pin& pin) noexcept {
    if (!events_.behind() && hit(reinterpret_cast<uintptr_t>(address), length, length, access, pin))
        [[likely]]
      return 0;
    return acquire_slowly(address, length, access, need, pin);
  }

  int register_exact(const void* address, size_t length, Access access, Purpose purpose, Pin& pin) noexcept;
  void collect() noexcept;

  RegionStore& store() noexcept { return member_.store(); }
  PinBudget& budget() noexcept { return member_.budget(); }
  Pinner& pinner() noexcept { return pinner_; }

 private:
  // Looks for a region that holds `least` of the `length` bytes.
  [[gnu::always_inline]] bool hit(uintptr_t address, size_t length, size_t least, Access access,
                                  Pin& pin) noexcept {
    PinnedRegion* region = store().use(address, least, access);
    if (region == nullptr) return false;
    Pin found(region);
    length = std::min(length, region->end - address);
    unsure_ = !member_.monitor()->is_current({address, address + length});
    if (events_.behind()) [[unlikely]]
      collect();
    if (unsure_ || !region->cached) [[unlikely]]
      return false;
    store().stats().hits.add();
    trace(TraceEvent::hit, address, length);
    pin = std::move(found);
    return true;
  }

  [[gnu::noinline]] int acquire_slowly(const void* address, size_t length, Access access, Need need,
                                       Pin& pin) noexcept;
  int refuse(const void* address, size_t length) noexcept;
  [[nodiscard]] Range first_pages(const Request& request, size_t room) noexcept;
  [[nodiscard]] Plan plan(const Request& request, Range own, size_t room) noexcept;
  [[nodiscard]] PinnedRegion* carry_out(const Request& request, Plan& plan, Purpose purpose,
                                        FailedPin& failure) noexcept;
  [[nodiscard]] bool has_room_for_one_more() noexcept;
  // The most that one region may take and leave the cache useful to others.
  [[nodiscard]] size_t comfortable(size_t room) const noexcept {
    return std::min(room / 2, pinner_.limits().max_region_bytes);
  }

  UnmapReader events_;
  bool unsure_ = false;  // the monitor could not vouch for the region that this lookup found
  ProcessMemory::Member member_;
  Pinner pinner_;
  size_t max_count_;
};

void RegistrationCache::Policy::collect() noexcept {
  if (store().abandoned()) return;
  events_.drain([this](UnmapEvent event) {
    if (store().stats().regions.get() != 0) store().invalidate(event.range);
  });
}

int RegistrationCache::Policy::refuse(const void* address, size_t length) noexcept {
  const FailedPin failure{address, length, EINVAL, PinFailure::bad_range};
  record(failure);
  return pinner_.report(failure);
}

int RegistrationCache::Policy::acquire_slowly(const void* address, size_t length, Access access, Need need,
                                              Pin& pin) noexcept {
  if (store().abandoned()) return -FI_ENOMEM;
  if (!is_valid(address, length)) return need == Need::cheap_prefix ? -FI_EINVAL : refuse(address, length);
  const Request request{Range::of(address, length), access, need};
  const size_t room = budget().room_for(Purpose::transfer);
  // A buffer that is too large for one region is served by the chunks that it has.
  const bool in_chunks = need != Need::whole && request.range.whole_pages().size() > comfortable(room);
  unsure_ = false;
  collect();
  if (hit(request.range.start, length, in_chunks ? std::min(length, least_chunk_bytes / 2) : length, access,
          pin))
    return 0;

  const Range own = first_pages(request, room);
  const size_t busy = store().busy_bytes.get() + own.size();
  if (need == Need::cheap_prefix && busy > room / 4) return -FI_EAGAIN;
  // What the application holds must not use up the room that transfers need, nor RAM that it never touches.
  const bool standing = need == Need::whole && (busy > room / 4 * 3 || !ram_can_hold(own));
  const Purpose purpose = standing ? Purpose::standing : Purpose::transfer;
  Plan chosen = plan(request, own, purpose == Purpose::transfer ? room : 0);
  chosen.cacheable = chosen.cacheable && purpose == Purpose::transfer;
  FailedPin failure{};
  PinnedRegion* region = carry_out(request, chosen, purpose, failure);
  if (region == nullptr && need == Need::cheap_prefix) return -FI_EAGAIN;

  store().stats().misses[static_cast<size_t>(chosen.reason)].add();
  trace(TraceEvent::miss, request.range.start, length, static_cast<uint16_t>(chosen.reason));
  if (region == nullptr) return pinner_.report({address, length, failure.error, failure.cause});
  if (region->end < request.range.end) store().stats().chunked.add();
  pin = Pin(region);
  return 0;
}

// A buffer that is seen again is worth one registration; a new one may never come back.
Range RegistrationCache::Policy::first_pages(const Request& request, size_t room) noexcept {
  const Range pages = request.range.whole_pages();
  if (request.need == Need::whole) return pages;
  const size_t page = page_bytes();
  if (pages.size() <= comfortable(room) &&
      (pages.size() <= chunk_bytes + page || store().survey(pages.prefix(page)).any))
    return pages;
  const size_t chunk =
      std::min(std::clamp(room / 4, least_chunk_bytes, chunk_bytes), pinner_.limits().max_region_bytes);
  return pages.prefix(std::max(chunk / page, size_t{1}) * page);
}

// Watching comes before pinning. No event is consumed from the survey on, so one that concerns the new region
// is still in the log at the next lookup.
Plan RegistrationCache::Policy::plan(const Request& request, Range own, size_t room) noexcept {
  Plan result{own, own, request.access, MissReason::no_monitor};
  Monitor* monitor = member_.monitor();
  if (monitor == nullptr || monitor->deaf()) return result;
  result.reason = MissReason::unwatchable;
  if (unsure_ || !monitor->watch(own)) return result;
  collect();

  result.cacheable = true;
  const MissReason past = store().past_of(own);
  const Overlap overlap = store().survey(own);
  result.reason = past;
  if (!overlap.any) return result;
  result.reason = overlap.in_one_region ? MissReason::more_rights : MissReason::larger_range;
  if (overlap.span.size() > comfortable(room)) return result;
  // Pinning a large region anew for each small slice that sticks out of it would take quadratic time. Such a
  // slice goes uncached, unless it comes back.
  const bool worth_it = overlap.in_one_region || past == MissReason::larger_range ||
                        overlap.span.size() <= std::max(4 * own.size(), chunk_bytes);
  if (worth_it) {
    result.pages = overlap.span;
    result.access = request.access | without_remote_write(overlap.access);
  } else {
    result.cacheable = false;
    store().note_miss(own, MissReason::larger_range);
  }
  return result;
}

PinnedRegion* RegistrationCache::Policy::carry_out(const Request& request, Plan& plan, Purpose purpose,
                                                   FailedPin& failure) noexcept {
  if (plan.cacheable) store().displace(plan.pages);
  plan.cacheable = plan.cacheable && has_room_for_one_more();
  PinnedRegion* region = pinner_.pin(plan.pages, plan.access, purpose, failure);
  // The wider range or rights may be what failed: part of it can be read-only.
  if (region == nullptr && (plan.pages != plan.own || plan.access != request.access))
    region = pinner_.pin(plan.own, request.access, purpose, failure);
  const size_t least = std::max(least_chunk_bytes, page_bytes());
  for (Range pages = plan.own; region == nullptr && request.need == Need::prefix &&
                               failure.cause != PinFailure::bad_range && pages.size() > least;) {
    pages = pages.prefix(std::clamp(pages.size() / 2, least, chunk_bytes)).whole_pages();
    region = pinner_.pin(pages, request.access, purpose, failure);
  }
  if (region != nullptr && plan.cacheable) store().cache(*region);
  return region;
}

bool RegistrationCache::Policy::has_room_for_one_more() noexcept {
  return store().stats().regions.get() < max_count_ || store().evict_one() != 0;
}

int RegistrationCache::Policy::register_exact(const void* address, size_t length, Access access,
                                              Purpose purpose, Pin& pin) noexcept {
  if (store().abandoned()) return -FI_ENOMEM;
  if (!is_valid(address, length)) return refuse(address, length);
  collect();
  FailedPin failure{};
  PinnedRegion* region = pinner_.pin(Range::of(address, length), access, purpose, failure);
  if (region == nullptr) return pinner_.report(failure);
  pin = Pin(region);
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
  return policy_->register_exact(address, length, access, Purpose::standing, pin);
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
  policy_->collect();
  while (!policy_->store().abandoned() && policy_->store().evict_one() != 0) {
  }
}

void RegistrationCache::collect() noexcept { policy_->collect(); }

const CacheStats& RegistrationCache::stats() const noexcept { return policy_->store().stats(); }

}  // namespace pinion
