// Groups ports into networks and ranks those, so that like nodes choose the same one without talking.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/subnet.h"
#include "network/ports.h"
#include "network/routing.h"

namespace pinion {

// Ports that reach the same peers.
struct Network {
  std::vector<Port> rails;  // the best home rail first; each one's first interface is on this network
  Subnet subnet;            // the lowest, which names it
  std::string reason;       // why it ranks above the next

  [[nodiscard]] std::string subnet_text() const;  // "10.1.0.0/16"
  [[nodiscard]] std::string rails_text() const;   // "mlx5_0:1, mlx5_1:1"
};

struct NetworkChoice {
  std::vector<Network> networks;           // best first; a port is in one of them at most
  std::vector<Port> unusable;              // of the ports that the setting allows
  std::vector<std::string> unknown_names;  // that the setting asks for, and no port has
  bool named = false;                      // whether the setting asks for any

  // An active port that is faster than every rail of `network`, and that the user has said nothing of.
  [[nodiscard]] std::optional<std::string> faster_port_than(const Network& network) const;
};

using RouteTest = std::function<bool(const Interface& from, const Interface& to)>;

// `setting` is Settings::device. The network that has the address `source` comes first.
NetworkChoice choose_networks(std::vector<Port> ports, const std::string& setting,
                              const std::optional<Address>& source = std::nullopt,
                              const RouteTest& has_route = has_route_between);

inline Subnet subnet_of(const Interface& interface) noexcept {
  return {interface.address, interface.prefix_bits};
}

}  // namespace pinion
