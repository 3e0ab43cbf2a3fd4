// A copy of another process's counters, taken without its help.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "observe/stats_segment.h"
#include "tools/finding.h"

namespace pinion {

// The oldest request that names one peer, or the oldest tagged receive that names none.
struct Wait {
  struct Tag {
    uint64_t bits, ignore;
  };

  const PeerStats* row = nullptr;  // that it was read from
  WaitReason reason = WaitReason::nothing;
  uint64_t waited_ns = 0;
  bool stuck = false;  // it is old, and the process seems to do nothing else
  std::optional<Tag> tag;
  std::optional<Address> peer;
  std::optional<pid_t> peer_pid;  // where the peer is on this node
  std::optional<uint64_t> peer_rank;
};

// Processes of which each waits for the next, and the last for the first.
struct Cycle {
  std::vector<pid_t> pids;
  Finding finding;
};

// All that comes from `segment` is the process's own word, and may be nonsense.
struct Snapshot {
  pid_t pid = 0;
  std::string host;
  std::string command;
  uid_t uid = 0;
  std::string user;
  std::string job;  // empty outside one
  std::optional<uint64_t> rank;
  bool stopped = false;
  bool asleep = false;  // its main thread
  uint64_t resident_bytes = 0;
  uint64_t taken_ns = 0;  // on the clock of now_ns()
  std::unique_ptr<StatsSegment> segment = std::make_unique<StatsSegment>();
  std::vector<Wait> waits;  // oldest first
  std::optional<Cycle> cycle;

  [[nodiscard]] const PinStats& pins() const { return segment->pins; }
  // The sum of every cache, open or closed.
  [[nodiscard]] const CacheStats& cache() const { return segment->caches.retired; }
  // The growing counters of every endpoint, open or closed.
  [[nodiscard]] const EndpointStats& totals() const { return segment->endpoints.retired; }
  [[nodiscard]] std::vector<const EndpointStats*> endpoints() const;
  [[nodiscard]] uint64_t ns_since(const Stat& time) const;
};

std::span<const PeerStats> listed_peers(const EndpointStats& endpoint);
WaitReason waiting_for(const PeerStats& peer);

// Throws Error: ESRCH if there is no such process, ENOENT if it does not use Pinion.
Snapshot take_snapshot(pid_t pid);
// Of each process of this user that uses Pinion, and for root of every user's.
std::vector<Snapshot> take_all_snapshots();

}  // namespace pinion
