// The event trace behind FI_PINION_TRACE.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace pinion {

// Stored in trace files: never renumber.
enum class TraceEvent : uint8_t {
  registration = 1,    // subject: address, amount: length
  deregistration = 2,  // address, length
  hit = 3,             // address, length
  miss = 4,            // address, length, detail: MissReason
  eviction = 5,        // address, length
  unmap = 6,           // address, length of a cached region that the monitor invalidated
  pin_failure = 7,     // address, length, detail: PinFailure
  request = 8,         // subject: an id unique among live requests, amount: length,
                       // detail: RequestKind << 8 | RequestState
  cancel = 9,          // fi_cancel is what ended the latest receive; subject: its context
};

// Stored in trace files: never renumber. Each kind of request uses a few of them.
enum class RequestState : uint8_t {
  posted = 0,
  fenced = 1,
  queued = 2,
  sending = 3,
  awaiting_ack = 4,
  awaiting_reply = 5,
  awaiting_adapter = 6,
  announced = 7,
  offering = 8,
  copying = 9,
  awaiting_done = 10,
  reading = 11,
  assembling = 12,
  transferring = 13,
  done = 14,
  failed = 15,
};

const char* name_of(TraceEvent event) noexcept;
const char* name_of(RequestState state) noexcept;

// Opens the process's trace file, once; %h and %p in `path` stand for host and process id. Throws Error.
void start_trace(const std::string& path);
// Throws the Error that start_trace would, and leaves every file as it is.
void check_trace_path(const std::string& path);
// Stops recording, marks the file as complete and trims it. Runs by itself when the process exits.
void finish_trace() noexcept;

extern std::atomic<bool> tracing;
// Safe on any thread. It does not allocate, and takes no lock but its own.
[[gnu::cold]] void record_trace(TraceEvent event, uint64_t subject, uint64_t amount,
                                uint16_t detail) noexcept;

inline void trace(TraceEvent event, uint64_t subject, uint64_t amount, uint16_t detail = 0) noexcept {
  if (tracing.load(std::memory_order_relaxed)) [[unlikely]]
    record_trace(event, subject, amount, detail);
}

}  // namespace pinion
