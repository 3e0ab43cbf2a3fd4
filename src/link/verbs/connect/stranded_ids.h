// Identifiers whose goodbye has to wait for their interface. Soft-RoCE sends rdma_cm's messages through the
// IP stack, and one that finds its address gone or its interface down leaves the device deaf to connection
// requests, for every process, until it is made anew. Destroying a connected identifier sends such a message.
#pragma once

#include <algorithm>
#include <new>
#include <vector>

#include "link/verbs/connect/connection.h"

namespace pinion::verbs {

class StrandedIds {
 public:
  [[nodiscard]] static bool may_signal(const Connection& connection) noexcept {
    return connection.phase < Phase::requested || !connection.id ||
           !connection.rail->port.device.capacity().sends_through_ip || has_address(connection.id);
  }

  // Destroys the connection's identifier, now or later.
  void release(Connection& connection) noexcept {
    if (!may_signal(connection)) {
      connection.id->context = nullptr;                                   // its events are then ignored
      try_allocating([&] { ids_.push_back(std::move(connection.id)); });  // or else it goes now
    }
    connection.id.reset();
  }

  // The identifiers of an endpoint have few addresses, and one rail that is down must not hold the others'.
  void retry() noexcept {
    for (auto next = ids_.begin(); next != ids_.end();) {
      const auto source = source_of(*next);
      const auto is_alike = [&source](const CmIdHandle& id) { return source_of(id) == source; };
      const bool is_back = has_address(*next);
      const auto others = std::partition(next, ids_.end(), is_alike);
      next = is_back ? ids_.erase(next, others) : others;
    }
  }

  [[nodiscard]] bool empty() const noexcept { return ids_.empty(); }
  void clear() noexcept { ids_.clear(); }

 private:
  static Address source_of(const CmIdHandle& id) noexcept {
    Address source =
        Address::from_sockaddr(rdma_get_local_addr(id.get()), sizeof(sockaddr_storage)).value_or(Address{});
    source.port = 0;
    return source;
  }

  static bool has_address(const CmIdHandle& id) noexcept try {
    return is_address_up(source_of(id));
  } catch (const std::bad_alloc&) {
    return true;
  }

  std::vector<CmIdHandle> ids_;
};

}  // namespace pinion::verbs
