// The loop of charging, registering and evicting that makes one registration.
#include "memory/cache/pinner.h"

#include <rdma/fi_errno.h>
#include <sched.h>

#include <cerrno>

#include "base/os/system.h"
#include "memory/budget/free_ram.h"

namespace pinion {

PinnedRegion* Pinner::pin(Range range, Access access, Purpose purpose, FailedPin& failure) noexcept {
  if (range.size() > limits_.max_region_bytes) {
    failure = classify(range, ENOMEM);
    return nullptr;
  }
  // Queues are small, and a transfer would touch its pages anyway.
  const bool may_exhaust_ram =
      purpose == Purpose::application && range.size() <= member_.budget().room_for(purpose);
  const RamClaim ram(may_exhaust_ram ? range.whole_pages() : Range{});
  if (!ram) {
    failure = {range.address(), range.size(), ENOMEM, PinFailure::ram};
    record(failure);
    return nullptr;
  }
  for (size_t to_free = range.size(); charge(range, purpose, failure);
       to_free = std::min(2 * to_free, address_limit)) {
    PinnedRegion* region = nullptr;
    const int error = member_.store().create(range, access, purpose, region);
    if (error == 0) return region;
    failure = classify(range, error);
    if (!is_exhaustion(failure.error)) break;
    member_.budget().back_off();
    if (!member_.reclaim(to_free)) break;
  }
  return nullptr;
}

bool Pinner::charge(Range range, Purpose purpose, FailedPin& failure) noexcept {
  PinBudget& budget = member_.budget();
  const size_t bytes = range.whole_pages().size();
  if (budget.try_charge(bytes, purpose)) return true;
  const auto refusal = [&] {
    const bool memlock = budget.memlock_refuses(bytes, purpose);
    return FailedPin{range.address(), range.size(), ENOMEM,
                     memlock ? PinFailure::memlock : PinFailure::budget};
  };
  failure = refusal();
  if (bytes > budget.room_for(purpose)) {
    // Neither a wrong length nor a limit that the program has raised since is worth emptying the cache for.
    if (!is_mapped(range.whole_pages()))
      failure = {range.address(), range.size(), EFAULT, PinFailure::bad_range};
    budget.reread_memlock();
  }
  record(failure);
  // A search may find nothing idle just before other threads release something, so one is not enough.
  for (int searches_left = 3; !budget.try_charge(bytes, purpose);) {
    if (bytes > budget.room_for(purpose)) return false;
    if (member_.reclaim(1)) continue;
    if (budget.will_fit(bytes, purpose)) {
      sched_yield();
    } else if (--searches_left == 0) {
      return false;
    }
  }
  return true;
}

FailedPin Pinner::classify(Range range, int error) noexcept {
  // rdma-core's fork protection turns unmapped memory into ENOMEM.
  if (is_exhaustion(error) && !is_mapped(range.whole_pages())) error = EFAULT;
  FailedPin failure{range.address(), range.size(), error, PinFailure::bad_range};
  if (error == EIO || error == ENODEV) failure.cause = PinFailure::device;
  if (is_exhaustion(error))
    failure.cause =
        range.size() > limits_.max_region_bytes ? PinFailure::adapter_keys : diagnose(error, range.size());
  record(failure);
  return failure;
}

PinFailure Pinner::diagnose(int error, size_t wanted_bytes) noexcept {
  const uint64_t now = now_ns();
  if (now >= diagnosis_expires_ns_.load()) {
    member_.budget().reread_memlock();
    diagnosis_.store(diagnose_exhaustion(error, wanted_bytes));
    diagnosis_expires_ns_.store(now + second_ns);
  }
  return diagnosis_.load();
}

int Pinner::report(const FailedPin& failure) noexcept {
  member_.store().stats().failures.add_shared();
  warn_about(failure, limits_);
  if (failure.cause != PinFailure::bad_range) return -FI_ENOMEM;
  return failure.error == EINVAL ? -FI_EINVAL : -FI_EFAULT;
}

bool Pinner::make_room(size_t wanted_bytes) noexcept {
  const FailedPin failure{nullptr, wanted_bytes, ENOMEM, diagnose(ENOMEM, wanted_bytes)};
  record(failure);
  member_.budget().back_off();
  if (member_.reclaim(wanted_bytes)) return true;
  report(failure);
  return false;
}

}  // namespace pinion
