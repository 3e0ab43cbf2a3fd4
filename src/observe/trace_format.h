// The layout of a trace file: a header, then a ring of records, in the writer's byte order.
#pragma once

#include <array>
#include <cstdint>

#include "observe/trace.h"

namespace pinion {

inline constexpr std::array<char, 8> trace_magic{'P', 'I', 'N', 'T', 'R', 'A', 'C', 'E'};
inline constexpr uint32_t trace_version = 1;

struct TraceHeader {
  std::array<char, 8> magic;
  uint32_t version;
  uint32_t pid;
  uint64_t capacity;       // of the ring, in records
  uint64_t events;         // begun so far; event n is in slot n % capacity
  uint64_t start_ns;       // on CLOCK_MONOTONIC, like the records' times
  uint64_t start_unix_ns;  // the same moment
  uint32_t finished;       // 1 once the process has exited in good order
  std::array<char, 76> host;
};
static_assert(sizeof(TraceHeader) == 128);

struct TraceRecord {
  uint64_t time_ns;
  uint64_t subject;
  uint64_t amount;
  uint16_t detail;
  TraceEvent event;
  uint8_t reserved;
  uint32_t stamp;  // tells a whole record of this turn of the ring from any other
};
static_assert(sizeof(TraceRecord) == 32);

// Never 0, which marks a record as empty or half written.
constexpr uint32_t trace_stamp(uint64_t event_number) noexcept {
  return static_cast<uint32_t>(event_number) | 0x8000'0000;
}

}  // namespace pinion
