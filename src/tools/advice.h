// Causes and cures that more than one command gives.
#pragma once

#include "observe/stats.h"
#include "tools/finding.h"

namespace pinion {

struct Advice {
  const char* cause;
  const char* cure;
};

extern const char* const memlock_cure;

// The cause speaks of one buffer: "it is unmapped after each use".
Advice advice_for(MissReason reason) noexcept;
Advice advice_for(PinFailure failure) noexcept;

// New buffers and a full budget are part of any long job.
inline Severity severity_of(MissReason reason) noexcept {
  return reason == MissReason::first_use ? Severity::note : Severity::warning;
}
inline Severity severity_of(PinFailure failure) noexcept {
  return failure == PinFailure::budget ? Severity::note : Severity::warning;
}

}  // namespace pinion
