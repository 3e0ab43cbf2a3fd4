// The syntax of FI_PINION_DEVICE.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/subnet.h"

namespace pinion {

struct DeviceName {
  std::string text;              // a device, a port or an interface, perhaps with wildcards; or the subnet
  std::optional<Subnet> subnet;  // a single address has the longest prefix
  bool excluded = false;
};

using DeviceList = std::vector<DeviceName>;

// Reads lists as they are written for UCX, NCCL and Open MPI, and ports as `rdma link` prints them. Gives
// nothing for text that is no such list.
std::optional<DeviceList> parse_device_list(std::string_view text);
std::string text_of(const DeviceList& list);

}  // namespace pinion
