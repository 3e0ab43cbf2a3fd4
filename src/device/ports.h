// Which ports this node has, and which of them can be used.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/address.h"
#include "device/handles.h"

namespace pinion {

struct Port {
  std::string device;
  uint8_t number = 1;
  std::vector<Address> addresses;  // routable ones first
  std::string problem;             // why it cannot be used; empty if it can
  bool near = true;                // not known to hang off another NUMA node than this thread's
};

// Every port of every device, usable or not, in the order of the device list.
std::vector<Port> discover_ports();

// The usable ports that `wanted` ("", "mlx5_0" or "mlx5_0:1") allows, best first. Throws Error if it names
// none, and warns if one is `required` and all are unusable.
std::vector<Port> choose_ports(std::vector<Port> ports, const std::string& wanted, bool required = false);

// Throws Error.
ContextHandle open_context(const std::string& device);

}  // namespace pinion
