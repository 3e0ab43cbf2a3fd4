// A trace, read back.
#pragma once

#include <string>
#include <vector>

#include "observe/stats.h"
#include "observe/trace_format.h"

namespace pinion {

struct TraceFile {
  std::string path;
  std::string host;
  TraceHeader header{};
  std::vector<TraceRecord> records;  // whole ones, oldest first
  uint64_t overwritten = 0;          // by later events, once the ring was full
  uint64_t half_written = 0;
  uint64_t cut_off = 0;  // lost when the file was truncated

  [[nodiscard]] uint64_t ns_since_start(const TraceRecord& record) const {
    return record.time_ns > header.start_ns ? record.time_ns - header.start_ns : 0;
  }
};

// Throws Error unless the file begins with a whole header of a known version.
TraceFile read_trace(const std::string& path);

// Of a record whose event is `request`.
inline RequestKind kind_of(const TraceRecord& record) { return static_cast<RequestKind>(record.detail >> 8); }
inline RequestState state_of(const TraceRecord& record) {
  return static_cast<RequestState>(record.detail & 0xff);
}
inline bool is_final(RequestState state) {
  return state == RequestState::done || state == RequestState::failed;
}

// Writes Chrome's JSON trace format, which Perfetto opens. Throws Error.
void export_timeline(const TraceFile& trace, const std::string& path);

}  // namespace pinion
