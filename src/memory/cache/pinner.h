// Makes one registration within the budget, evicting where that helps, and accounts for failures.
// Thread-safe.
#pragma once

#include <atomic>

#include "memory/cache/pin_failure.h"
#include "memory/cache/process_memory.h"

namespace pinion {

class Pinner {
 public:
  Pinner(ProcessMemory::Member& member, RegistrarLimits limits) noexcept : member_(member), limits_(limits) {}

  [[nodiscard]] const RegistrarLimits& limits() const noexcept { return limits_; }

  // Returns a region that is in use and not cached, or null and why not.
  [[nodiscard]] PinnedRegion* pin(Range range, Access access, Purpose purpose, FailedPin& failure) noexcept;
  // For a failure that nothing could work around. Returns the negative FI_E code.
  int report(const FailedPin& failure) noexcept;
  // See RegistrationCache.
  [[nodiscard]] bool make_room(size_t wanted_bytes) noexcept;

 private:
  bool charge(Range range, Purpose purpose, FailedPin& failure) noexcept;
  FailedPin classify(Range range, int error) noexcept;
  PinFailure diagnose(int error, size_t wanted_bytes) noexcept;

  ProcessMemory::Member& member_;
  RegistrarLimits limits_;
  // A diagnosis takes far longer than a failure, so a storm of failures shares one.
  std::atomic<PinFailure> diagnosis_{PinFailure::none};
  std::atomic<uint64_t> diagnosis_expires_ns_{0};
};

}  // namespace pinion
