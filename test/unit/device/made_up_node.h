// A node's /sys and /dev in a scratch directory, with the adapters that this machine lacks.
#pragma once

#include <arpa/inet.h>
#include <fmt/core.h>

#include <filesystem>
#include <string>
#include <vector>

#include "base/address.h"
#include "test/unit/base/scratch.h"

namespace pinion::test {

// Of "10.0.0.1/24" or "fe80::1/64".
inline Interface interface_at(const std::string& name, const std::string& address) {
  const size_t slash = address.find('/');
  Interface interface { name, {}, static_cast<uint8_t>(std::stoi(address.substr(slash + 1))) };
  interface.address.family = address.find(':') == std::string::npos ? AF_INET : AF_INET6;
  inet_pton(interface.address.family, address.substr(0, slash).c_str(), interface.address.ip.data());
  return interface;
}

class MadeUpNode : public Scratch {
 public:
  MadeUpNode() { write("dev/infiniband/rdma_cm", ""); }

  // Each has one active port. An empty address is none.
  void add_infiniband(const std::string& device, int gigabits, const std::string& interface,
                      const std::string& address) {
    add_device(device, "InfiniBand", gigabits);
    set(device, "ports/1/gids/0", fmt::format("fe80:0000:0000:0000:0002:c903:0000:{:04x}", devices_));
    set(device, "device/net/" + interface + "/dev_port", "0");
    add_ipoib(interface, address);
  }
  void add_roce(const std::string& device, int gigabits, const std::string& interface,
                const std::string& address) {
    add_device(device, "Ethernet", gigabits);
    set(device, "ports/1/gids/0", fmt::format("fe80:0000:0000:0000:0202:c9ff:fe00:{:04x}", devices_));
    set(device, "ports/1/gid_attrs/ndevs/0", interface);
    set(device, "ports/1/gids/1", "0000:0000:0000:0000:0000:0000:0000:0000");
    if (!address.empty()) add_gid(device, 2, interface, address);
  }

  // A further interface of the InfiniBand port that was added last.
  void add_ipoib(const std::string& interface, const std::string& address) {
    write("sys/class/net/" + interface + "/address",
          fmt::format("00:00:10:49:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:{:02x}\n", devices_));
    if (!address.empty()) interfaces.push_back(interface_at(interface, address));
  }
  void add_gid(const std::string& device, int index, const std::string& interface,
               const std::string& address) {
    const Address& ip = interfaces.emplace_back(interface_at(interface, address)).address;
    set(device, fmt::format("ports/1/gids/{}", index),
        (ip.family == AF_INET ? "::ffff:" : "") + ip.ip_text());
    set(device, fmt::format("ports/1/gid_attrs/ndevs/{}", index), interface);
  }

  void set(const std::string& device, const std::string& name, const std::string& value) const {
    write("sys/class/infiniband/" + device + "/" + name, value + "\n");
  }
  void set_driver(const std::string& device, const std::string& driver) const {
    std::filesystem::create_symlink("../../bus/pci/drivers/" + driver,
                                    path("sys/class/infiniband/" + device + "/device/driver"));
  }

  std::vector<Interface> interfaces;

 private:
  void add_device(const std::string& device, const char* link_layer, int gigabits) {
    const std::string bus = path(fmt::format("sys/devices/pci0000:30/0000:30:01.0/0000:3{}:00.1", devices_));
    const std::string uverbs = fmt::format("uverbs{}", devices_++);
    set(device, "node_type", "1: CA");
    std::filesystem::create_directories(bus);
    std::filesystem::create_symlink(bus, path("sys/class/infiniband/" + device + "/device"));
    set(device, "device/numa_node", "-1");
    set(device, "ports/1/state", "4: ACTIVE");
    set(device, "ports/1/phys_state", "2: Polling");
    set(device, "ports/1/link_layer", link_layer);
    set(device, "ports/1/rate", fmt::format("{} Gb/sec (4X EDR)", gigabits));
    write("sys/class/infiniband_verbs/" + uverbs + "/ibdev", device + "\n");
    write("dev/infiniband/" + uverbs, "");
  }

  int devices_ = 0;
};

}  // namespace pinion::test
