// The counters of a process. They live in shared memory, where `pinion stat` reads them from outside.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/address.h"
#include "base/stat.h"

namespace pinion {

// Why the registration cache had no region for a buffer. Stored in trace files: never renumber.
enum class MissReason : uint8_t {
  first_use,     // nothing is remembered of this memory
  unmapped,      // it was cached until its pages were unmapped or replaced
  evicted,       // it was cached until its region made room for another
  more_rights,   // a region covers it, without the access that is needed
  larger_range,  // a region covers only part of it
  unwatchable,   // the monitor cannot watch this kind of memory
  no_monitor     // caching is off
};
inline constexpr size_t miss_reason_count = 7;

// Why memory could not be pinned. Stored in trace files: never renumber.
enum class PinFailure : uint8_t {
  none,
  memlock,       // ulimit -l
  adapter_keys,  // the adapter has no room for another region
  mappings,      // vm.max_map_count
  budget,        // FI_PINION_CACHE_MAX_SIZE
  bad_range,     // the buffer is not mapped, or not with the access that is needed
  ram,           // the node or the cgroup is out of memory
  device         // the adapter has failed or been removed
};

// One for each registration cache.
struct CacheStats {
  Stat hits;                       // lookups served by a cached region
  Stat misses[miss_reason_count];  // the other lookups, by MissReason
  Stat registrations;              // of application memory with the adapter
  Stat evictions;                  // regions deregistered to make room
  Stat invalidations;              // regions dropped because their memory was unmapped
  Stat regions;                    // cached now
  Stat chunked;                    // times that only part of a buffer could be pinned
  Stat failures;                   // times that nothing of a buffer could be pinned
};

// One for the process.
struct PinStats {
  Stat monitor;            // the MonitorChoice in use; `automatic` until one has started
  Stat pinned_bytes;       // now: application memory and queue_bytes
  Stat peak_bytes;         // of pinned_bytes
  Stat queue_bytes;        // pinned for Pinion's own queues and buffers
  Stat budget_bytes;       // how far pinned_bytes may rise
  Stat memlock_bytes;      // the soft limit; all ones where none applies
  Stat last_failure;       // a PinFailure
  Stat last_wanted_bytes;  // the length that it failed to pin
};

struct GpuCacheStats {
  Stat hits, misses;
  Stat invalidations;   // entries dropped because their memory was freed
  Stat evictions;       // entries dropped for the budget, or for lying idle
  Stat entries, bytes;  // now
};

// One for the process. Bytes count at each end that moves them into or out of its own device memory.
struct GpuStats {
  Stat ipc_bytes;  // copied straight from a GPU buffer on this node, which counts at the receiving end alone
  Stat direct_bytes;  // read or written by an adapter, apart from peers' RMA
  Stat staged_bytes;  // copied through host memory
  GpuCacheStats ipc_cache, registration_cache;
};

enum class LinkKind : uint8_t { self, local, verbs };
inline constexpr size_t link_kind_count = 3;

// Operations that this endpoint started, by the link that carried them.
struct TrafficStats {
  Stat messages, message_bytes;  // sends, tagged or not, and their payload
  Stat reads, writes;            // RMA operations
  Stat rma_bytes;                // of both
  Stat atomics;
  // Bulk data that arrived here or went by direct RMA: straight between the two buffers, or in packets.
  Stat zero_copy_bytes, copied_bytes;
  Stat connections;                      // established, whichever side asked
  Stat work_requests, work_completions;  // posted to send queues, and polled from them; verbs only
};

// A source and a sink are the sending and the receiving end of a bulk transfer. Stored in trace files: never
// renumber.
enum class RequestKind : uint8_t { receive, send, write, read, atomic, source, sink };
inline constexpr size_t request_kind_count = 7;

// What an operation is waiting for.
enum class WaitReason : uint8_t {
  nothing,
  message,     // a posted receive that nothing matches yet
  connection,  // the peer has not accepted yet
  credit,      // the peer's budget for unexpected messages is full
  room,        // the queue to the peer is full
  match,       // a large message is announced, and the peer has posted no receive for it
  peer,        // the peer owes data or an acknowledgement
  adapter,     // the adapter has not finished a transfer
  fence        // it has FI_FENCE, and earlier operations are unfinished
};

// Refreshed a few times a second while the endpoint is polled, for the peers that hold the most
// unexpected bytes or have kept an operation waiting longest.
struct PeerStats {
  Address address;
  Stat unexpected_bytes, unexpected_peak_bytes;  // the peer's part of the endpoint's
  Stat granted_bytes;                            // its credit window: what it may leave unexpected here
  Stat live_requests;                            // that name the peer, or serve one of its operations
  Stat waiting_for;                              // a WaitReason, of the oldest request
  Stat waiting_since_ns;                         // when that one was posted, on the clock of now_ns()
  Stat waiting_tagged;                           // 1 if it is a tagged send or receive
  Stat waiting_tag, waiting_ignore;              // its tag, and the bits of it that a receive ignores
  Stat starved;                                  // 1 while the peer waits for credit from us
};

inline constexpr size_t max_rails = 16;

// `broken`: a connection has broken on it, at either end, and none has been made there since.
enum class RailState : uint8_t { absent, working, broken, removed };

// One port that an endpoint's verbs link uses.
struct RailStats {
  std::array<char, 72> name{};  // "mlx5_0:1"
  Stat state;                   // a RailState
  Stat bytes;                   // that this endpoint has sent, written or read through it
  Stat breaks;                  // connections that broke on it, other than by a peer's death or close
  Stat resumptions;             // times that a session went on here, on a new connection
};

struct EndpointStats {
  Address address;
  TrafficStats traffic[link_kind_count];  // by LinkKind
  Stat received_messages;                 // matched to a receive
  Stat unexpected_messages;               // held now, because no receive matches them
  Stat unexpected_bytes;                  // what they cost in credit: payload and bookkeeping
  Stat unexpected_peak_bytes;             // of unexpected_bytes
  Stat unexpected_budget_bytes;           // FI_PINION_UNEXPECTED_MAX
  Stat loaned_bytes;                      // credit granted beyond the budget, to end a deadlock
  Stat strict;                            // 1 if there are no loans: FI_PINION_UNEXPECTED_STRICT
  PoolStats unexpected_pool, request_pool;
  Stat live_requests[request_kind_count];  // by RequestKind
  Stat orphaned_requests;                  // live, yet in no queue and awaited by nobody: a leak
  Stat peers;                              // that the endpoint keeps state for
  Stat connected_peers;                    // with an open connection now
  Stat failed_peers;                       // open connections that ended in a failure
  Stat polled_ns;                          // when the endpoint last ran its timers
  PeerStats any_source;                    // only the wait of the oldest tagged receive that names no peer
  Stat listed_peers;                       // how many of `peer` are filled in
  PeerStats peer[8];
  RailStats rail[max_rails];  // the home rail first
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
GpuStats& gpu_stats() noexcept;

// What FI_PINION_STATS=yes writes to stderr when an endpoint or a domain closes: lines of key=value pairs.
void print_summary(const EndpointStats& stats) noexcept;
void print_summary(const CacheStats& stats) noexcept;

const char* name_of(PinFailure failure) noexcept;
const char* name_of(MissReason reason) noexcept;
const char* name_of(LinkKind kind) noexcept;
const char* name_of(RequestKind kind) noexcept;
const char* name_of(WaitReason reason) noexcept;

}  // namespace pinion
