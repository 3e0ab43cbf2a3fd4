// The node's RDMA ports, as sysfs shows them. Nothing here opens an adapter.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/address.h"

namespace pinion {

enum class PortFault : uint8_t {
  none,
  transport,          // neither InfiniBand nor RoCE
  no_subnet_manager,  // it has a link, and is not active
  down,
  no_uverbs,   // its file in /dev/infiniband is missing
  no_rdma_cm,  // likewise
  forbidden,   // this user may not open one of those
  no_driver,   // in user space
  no_address,
};

struct Port {
  std::string device;
  uint8_t number = 1;
  bool infiniband = false;  // else RoCE
  uint64_t bits_per_second = 0;
  unsigned distance = 0;              // from the calling thread's NUMA node, in the firmware's units
  std::string interface;              // its own, as opposed to VLANs and partitions; may be empty
  std::vector<Interface> interfaces;  // an entry for each address, routable ones first
  PortFault fault = PortFault::none;
  std::string problem;  // continues a sentence that starts with its name

  [[nodiscard]] std::string name() const { return device + ":" + std::to_string(number); }
  [[nodiscard]] std::string rate_text() const;  // "100 Gb/sec"
  [[nodiscard]] const char* kind() const noexcept { return infiniband ? "InfiniBand" : "RoCE"; }
  void set_fault(PortFault found, std::string text) {
    fault = found;
    problem = std::move(text);
  }
};

// Every port of every device, usable or not, by name. `root` is what /sys and /dev are found under, and is
// empty for the real ones.
std::vector<Port> discover_ports(const std::string& root, const std::vector<Interface>& interfaces,
                                 unsigned numa_node);
unsigned current_numa_node() noexcept;

std::string device_directory(const std::string& root, const std::string& device);
// The kernel's, such as "mlx5_core"; empty for a device without hardware.
std::string driver_in(const std::string& device_directory);
// "eth0" for an address that is labelled "eth0:1".
std::string without_label(const std::string& interface);

}  // namespace pinion
