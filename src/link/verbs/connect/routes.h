// Which address a dial leaves from, and which it goes to.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/address.h"

namespace pinion::verbs {

class Routes {
 public:
  // `name` is the endpoint's, and `addresses` are those of its port.
  Routes(const Address& name, std::vector<Address> addresses) noexcept
      : name_(name), addresses_(std::move(addresses)) {}

  [[nodiscard]] bool reach(const Address& peer) const noexcept {
    const Address target = target_for(peer);
    return peer.identity() != name_.identity() && !target.is_loopback() && !target.is_wildcard() &&
           source_for(target);
  }

  // An adapter has no loopback address, so a neighbour that is named as localhost is dialled at our own.
  [[nodiscard]] Address target_for(const Address& peer) const noexcept {
    Address neighbour = name_;
    neighbour.port = peer.port;
    neighbour.connection = peer.connection;
    Address target = neighbour.identity() == peer.identity() ? neighbour : peer;
    // The scope that came with a name is an interface of the peer's node.
    if (const std::optional<Address> source = source_for(target)) target.scope = source->scope;
    return target;
  }

  // Empty if the port has no address of that family and scope.
  [[nodiscard]] std::optional<Address> source_for(const Address& target) const noexcept {
    const auto suits = [&](const Address& own) {
      return own.family == target.family && own.is_link_local() == target.is_link_local();
    };
    const auto found = std::ranges::find_if(addresses_, suits);
    if (!suits(name_) && found == addresses_.end()) return std::nullopt;
    Address source = suits(name_) ? name_ : *found;
    source.port = 0;
    return source;
  }

 private:
  Address name_;
  std::vector<Address> addresses_;
};

}  // namespace pinion::verbs
