// Which rail and address a dial leaves from, and which address it goes to.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "link/verbs/queue/rail.h"

namespace pinion::verbs {

// One of our rails, and one of the peer's.
struct Path {
  uint8_t rail = 0;
  uint8_t peer_rail = 0;

  friend bool operator==(const Path&, const Path&) = default;
};

// The address of the port with the same family and scope as `like`, without a port number.
std::optional<Address> address_like(const Adapter& port, const Address& like) noexcept;

// It does not change once its link has started.
class Routes {
 public:
  // The home rail comes first. Throws bad_alloc.
  void add(Rail& rail) { rails_.push_back(&rail); }
  [[nodiscard]] std::span<Rail* const> rails() const noexcept { return rails_; }

  [[nodiscard]] bool reach(const Address& peer) const noexcept;
  // An adapter has no loopback address, so a neighbour that is named as localhost is dialled at our own.
  [[nodiscard]] Address target_for(const Address& peer) const noexcept;
  // Empty if the rail has no address of that family and scope.
  [[nodiscard]] static std::optional<Address> source_for(const Rail& rail, const Address& target) noexcept;
  // For a first connection. Attempts take turns among the rails on the target's subnet, or among all rails if
  // none is on it. Null once all of those have failed.
  [[nodiscard]] Rail* rail_for(const Address& target, uint32_t attempt) const noexcept;
  // Whether several of our ports are on its subnet, as those of its own node then probably are.
  [[nodiscard]] bool share_subnet_of(const Address& target) const noexcept;
  // The paths worth trying to a peer with these rails, best first, beginning with `first`. Throws bad_alloc.
  [[nodiscard]] std::vector<Path> pair_with(std::span<const Address> peer_rails, Path first) const;

 private:
  using Choice = boost::container::static_vector<Rail*, max_rails>;
  [[nodiscard]] Choice rails_to(const Address& target) const noexcept;

  std::vector<Rail*> rails_;
};

}  // namespace pinion::verbs
