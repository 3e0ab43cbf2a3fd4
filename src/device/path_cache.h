// The subnet manager's answers. One serves every process of the peer's node, so it is asked for once.
#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <cstdint>
#include <map>

namespace pinion {

// Each method takes an identifier on InfiniBand whose address has been resolved. A RoCE path must not be
// shared: its flow label is what spreads connections over a network's routes.
class PathCache {
 public:
  // Whether one answer would serve both.
  [[nodiscard]] static bool have_same_ends(const rdma_cm_id& a, const rdma_cm_id& b) noexcept {
    return ends_of(a) == ends_of(b);
  }

  // Gives `to` the path that `from` has.
  [[nodiscard]] static bool copy(const rdma_cm_id& from, rdma_cm_id& to) noexcept;

  // Gives it the remembered path, if there is one. RDMA_CM_EVENT_ROUTE_RESOLVED then follows.
  [[nodiscard]] bool apply(rdma_cm_id& id) noexcept;
  // After that event.
  void remember(const rdma_cm_id& id) noexcept;
  void forget(const rdma_cm_id& id) noexcept { paths_.erase(ends_of(id)); }

 private:
  using Ends = std::array<uint64_t, 5>;  // the two GIDs, and the partition

  static Ends ends_of(const rdma_cm_id& id) noexcept;

  std::map<Ends, ibv_path_record> paths_;
};

}  // namespace pinion
