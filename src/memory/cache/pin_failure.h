// Finds out which resource a failed registration ran out of, and tells the user once, with the cure.
#pragma once

#include <cstddef>

#include "memory/cache/registrar.h"
#include "observe/stats.h"

namespace pinion {

struct FailedPin {
  const void* address;
  size_t length;
  int error;  // a positive errno
  PinFailure cause;
};

// Whether pinning less, or releasing something, may help.
bool is_exhaustion(int error) noexcept;
// The kernel says ENOMEM for the memlock limit, the adapter's tables and the number of mappings alike. This
// reads several files in /proc.
PinFailure diagnose_exhaustion(int error, size_t wanted_bytes) noexcept;

// For the statistics and the trace; also for failures that were worked around.
void record(const FailedPin& failure) noexcept;
void warn_about(const FailedPin& failure, const RegistrarLimits& limits) noexcept;

}  // namespace pinion
