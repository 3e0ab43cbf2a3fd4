// What `pinion trace` makes of a trace.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "tools/finding.h"
#include "tools/lookups.h"
#include "tools/trace_file.h"

namespace pinion {

struct BufferHistory {
  uint64_t address = 0;
  uint64_t length = 0;  // the longest looked up
  Lookups lookups;
};

struct RequestHistory {
  uint64_t done = 0;
  uint64_t failed = 0;
  uint64_t cancelled = 0;
  std::map<RequestState, uint64_t> unfinished;  // by the last state seen
  uint64_t longest_ns = 0;                      // of those that ended
};

struct PinFailures {
  uint64_t count = 0;
  uint64_t largest_bytes = 0;
};

struct TraceReport {
  uint64_t duration_ns = 0;
  std::map<TraceEvent, uint64_t> events;
  Lookups lookups;
  uint64_t buffer_count = 0;
  std::vector<BufferHistory> buffers;  // the few that missed most
  std::map<PinFailure, PinFailures> pin_failures;
  std::map<RequestKind, RequestHistory> requests;
  Findings findings;
};

TraceReport analyse(const TraceFile& trace);

}  // namespace pinion
