// The counters of a process. They live in shared memory, where `pinion stat` reads them from outside.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/address.h"

namespace pinion {

// A counter that any thread or process may read. add, sub and set are for one writer at a time and cost a
// plain store.
class Stat {
 public:
  [[nodiscard]] uint64_t get() const noexcept { return value_.load(std::memory_order_relaxed); }
  void set(uint64_t value) noexcept { value_.store(value, std::memory_order_relaxed); }
  void add(uint64_t amount = 1) noexcept { set(get() + amount); }
  void sub(uint64_t amount = 1) noexcept { set(get() - amount); }
  void raise_to(uint64_t value) noexcept {
    if (value > get()) set(value);
  }
  void add_shared(uint64_t amount = 1) noexcept { value_.fetch_add(amount, std::memory_order_relaxed); }
  void sub_shared(uint64_t amount = 1) noexcept { value_.fetch_sub(amount, std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> value_{0};
};

enum class MissReason : uint8_t {
  first_use,
  unmapped,
  evicted,
  more_rights,
  larger_range,
  unwatchable,
  no_monitor
};
inline constexpr size_t miss_reason_count = 7;

enum class PinFailure : uint8_t { none, memlock, adapter_keys, mappings, budget, bad_range, ram };

// One for each registration cache.
struct CacheStats {
  Stat hits;
  Stat misses[miss_reason_count];
  Stat registrations, evictions, invalidations, regions;
  Stat chunked;  // times that only part of a buffer could be pinned
  Stat failures;
};

// One for the process.
struct PinStats {
  Stat monitor;  // the MonitorChoice in use; `automatic` until one has started
  Stat pinned_bytes, peak_bytes, queue_bytes, budget_bytes;
  Stat memlock_bytes;  // the soft limit; all ones where none applies
  Stat last_failure;   // a PinFailure
  Stat last_wanted_bytes;
};

struct PoolStats {
  Stat in_use_bytes;
  Stat mapped_bytes;  // in use and pooled together
  Stat peak_bytes;    // of mapped_bytes

  void add_mapped(uint64_t bytes) noexcept {
    mapped_bytes.add(bytes);
    peak_bytes.raise_to(mapped_bytes.get());
  }
};

enum class LinkKind : uint8_t { self, local, verbs };
inline constexpr size_t link_kind_count = 3;

// Operations that this endpoint started, by the link that carried them.
struct TrafficStats {
  Stat messages, message_bytes, reads, writes, rma_bytes, atomics;
  Stat zero_copy_bytes, copied_bytes;  // of bulk data that arrived here or went by direct RMA
  Stat connections;
  Stat work_requests, work_completions;  // of send queues; verbs only
};

enum class RequestKind : uint8_t { receive, send, write, read, atomic, source, sink };
inline constexpr size_t request_kind_count = 7;

// What an operation is waiting for.
enum class WaitReason : uint8_t { nothing, message, connection, credit, room, match, peer, adapter, fence };

// Refreshed a few times a second while the endpoint is polled, for the peers that hold the most
// unexpected bytes or have kept an operation waiting longest.
struct PeerStats {
  Address address;
  Stat unexpected_bytes, unexpected_peak_bytes, granted_bytes;
  Stat live_requests;
  Stat waiting_for;       // a WaitReason, of the oldest request
  Stat waiting_since_ns;  // on the clock of now_ns()
  Stat starved;           // 1 while the peer waits for credit from us
};

struct EndpointStats {
  Address address;
  TrafficStats traffic[link_kind_count];
  Stat received_messages;
  Stat unexpected_messages, unexpected_bytes, unexpected_peak_bytes, unexpected_budget_bytes;
  Stat loaned_bytes, strict;
  PoolStats unexpected_pool, request_pool;
  Stat live_requests[request_kind_count];
  Stat orphaned_requests;  // live, yet in no queue and awaited by nobody: a leak
  Stat peers, connected_peers, failed_peers;
  Stat polled_ns;  // when the endpoint last ran its timers
  Stat listed_peers;
  PeerStats peer[8];
};

// Zeroed counters in the process's shared segment, or on the heap once that is full. Throws bad_alloc.
// When a slot is given back, its totals stay in the process's sums.
template <class T>
class StatsSlot {
 public:
  StatsSlot();
  StatsSlot(const StatsSlot&) = delete;
  StatsSlot& operator=(const StatsSlot&) = delete;
  ~StatsSlot();

  T& operator*() const noexcept { return *stats_; }
  T* operator->() const noexcept { return stats_; }

 private:
  T* stats_;
};

PinStats& pin_stats() noexcept;

// What FI_PINION_STATS=yes writes to stderr when an endpoint or a domain closes: lines of key=value pairs.
void print_summary(const EndpointStats& stats) noexcept;
void print_summary(const CacheStats& stats) noexcept;

const char* name_of(PinFailure failure) noexcept;
const char* name_of(MissReason reason) noexcept;
const char* name_of(LinkKind kind) noexcept;
const char* name_of(RequestKind kind) noexcept;
const char* name_of(WaitReason reason) noexcept;

}  // namespace pinion
