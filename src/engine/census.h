// Walks an engine's live requests: to list them, to publish what each peer waits for, and to find leaks.
#pragma once

#include <optional>
#include <vector>

#include "engine/peer/scheduler.h"
#include "engine/receive/inbox.h"

namespace pinion {

struct CensusEntry {
  RequestKind kind;
  RequestState state;
  WaitReason waiting_for;
  std::optional<Address> peer;
  size_t length;
  uint64_t age_ns;
  bool orphaned;  // in no queue and awaited by nobody: a leak
};

class Census {
 public:
  Census(RequestPools& pools, EndpointStats& stats, Scheduler& scheduler) noexcept
      : pools_(pools), stats_(stats), scheduler_(scheduler) {}

  // These two cover one endpoint's requests, or all for null. The first throws bad_alloc.
  [[nodiscard]] std::vector<CensusEntry> list(const Member* member = nullptr) const;
  // Warns of each leaked request, and logs the others as dropped.
  void report_at_close(const Member* member = nullptr) const noexcept;
  // Sets `live_requests` in the statistics of a connected endpoint.
  void count(const Member& member) const noexcept;
  // Both bring the statistics up to date. The second is for each tick.
  void publish_totals() const noexcept;
  void survey_peers() noexcept;

 private:
  template <class Visit>
  void for_each_request(Visit visit) const {
    pools_.for_each(
        [&](const auto& pool) { pool.for_each([&](const Request& request) { visit(request); }); });
  }
  [[nodiscard]] WaitReason waiting_for(const Request& request) const noexcept;
  [[nodiscard]] bool is_orphaned(const Request& request) const noexcept;
  void publish(const Peer& peer, PeerStats& row) const noexcept;

  RequestPools& pools_;
  EndpointStats& stats_;
  Scheduler& scheduler_;
  size_t ticks_until_survey_ = 0;
};

}  // namespace pinion
