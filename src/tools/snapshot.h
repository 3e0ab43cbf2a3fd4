// A copy of another process's counters, taken without its help.
#pragma once

#include <sys/types.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "observe/stats_segment.h"

namespace pinion {

struct Snapshot {
  pid_t pid = 0;
  std::string host;
  std::string command;
  bool stopped = false;
  uint64_t resident_bytes = 0;
  uint64_t taken_ns = 0;  // on the clock of now_ns()
  std::unique_ptr<StatsSegment> segment = std::make_unique<StatsSegment>();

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
// Of each process of this user that uses Pinion.
std::vector<Snapshot> take_all_snapshots();

}  // namespace pinion
