// Questions to the kernel's routing tables. None sends a packet.
#pragma once

#include <optional>

#include "base/address.h"

namespace pinion {

// The address that a packet to `destination` would leave from.
std::optional<Address> source_of_route_to(const Address& destination);

// Whether `from` has a route to the neighbours of `to`, other than a default route, which proves nothing.
bool has_route_between(const Interface& from, const Interface& to);

}  // namespace pinion
