#include "network/ports.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/os/files.h"

namespace pinion {
namespace {

using Gid = std::array<uint8_t, 16>;

constexpr unsigned local_distance = 10;
// A GID table has up to a thousand entries, and the kernel fills it from the start.
constexpr unsigned longest_gid_gap = 16;

// sysfs writes "4: ACTIVE".
std::string without_number(const std::string& text) {
  const size_t colon = text.find(": ");
  return colon == std::string::npos ? text : text.substr(colon + 2);
}

// "100 Gb/sec (4X EDR)" or "2.5 Gb/sec (1X SDR)".
uint64_t parse_rate(const std::string& text) {
  const size_t end = text.find_first_not_of("0123456789");
  const bool has_half = end != std::string::npos && text.compare(end, 2, ".5") == 0;
  return first_number(text).value_or(0) * 1'000'000'000 + (has_half ? 500'000'000 : 0);
}

// A row of distances has a column for each node that is online, and their numbers may have gaps.
unsigned distance_between(const std::string& root, unsigned own, std::optional<uint64_t> other) {
  if (!other || *other == own) return local_distance;
  const std::string nodes = root + "/sys/devices/system/node/";
  const auto column = static_cast<size_t>(std::ranges::count_if(list_directory(nodes), [&](const auto& name) {
    return name.starts_with("node") && first_number(name.substr(4)).value_or(UINT64_MAX) < *other;
  }));
  const std::vector<std::string> row = split(read_text(fmt::format("{}node{}/distance", nodes, own)), ' ');
  const std::optional<uint64_t> distance = column < row.size() ? first_number(row[column]) : std::nullopt;
  return static_cast<unsigned>(distance.value_or(2 * local_distance));
}

Gid gid_of(const Address& address) {
  if (address.family == AF_INET6) return address.ip;
  const auto& ip = address.ip;
  return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, ip[0], ip[1], ip[2], ip[3]};
}

// An address belongs to the RoCE port whose GID table has it, which covers VLANs, bonds and containers alike.
void find_roce_interfaces(const std::string& directory, const std::vector<Interface>& interfaces,
                          Port& port) {
  port.interface = read_text(directory + "/gid_attrs/ndevs/0");
  std::vector<bool> found(interfaces.size());
  for (unsigned index = 0, gap = 0; gap < longest_gid_gap; ++index) {
    Gid gid{};
    const std::string text = read_text(fmt::format("{}/gids/{}", directory, index));
    if (inet_pton(AF_INET6, text.c_str(), gid.data()) != 1 || gid == Gid{}) {
      // In a container, the entries of other containers read as empty and come first.
      if (text.empty() || std::ranges::count(found, true) != 0) ++gap;
      continue;
    }
    gap = 0;
    for (size_t i = 0; i < interfaces.size(); ++i) {
      const Interface& each = interfaces[i];
      if (gid_of(each.address) != gid) continue;
      // Several interfaces may have the same link-local address.
      found[i] =
          found[i] || !each.address.is_link_local() ||
          read_text(fmt::format("{}/gid_attrs/ndevs/{}", directory, index)) == without_label(each.name);
    }
  }
  for (size_t i = 0; i < interfaces.size(); ++i) {
    if (found[i]) port.interfaces.push_back(interfaces[i]);
  }
}

std::string digits_in(std::string text) {
  std::erase(text, ':');
  return text;
}

// The hardware address of an IPoIB interface, of its partitions and of a bond ends in the port's GUID.
void find_ipoib_interfaces(const std::string& root, const std::string& directory,
                           const std::vector<Interface>& interfaces, Port& port) {
  const std::string own = device_directory(root, port.device) + "/device/net/";
  for (const std::string& name : list_directory(own)) {
    const uint64_t from_zero = read_number(own + name + "/dev_port");
    if (from_zero + 1 == port.number && port.interface.empty()) port.interface = name;
  }
  const std::string gid = digits_in(read_text(directory + "/gids/0"));
  if (gid.size() != 2 * sizeof(Gid)) return;
  for (const Interface& each : interfaces) {
    const std::string address =
        digits_in(read_text(fmt::format("{}/sys/class/net/{}/address", root, without_label(each.name))));
    if (address.ends_with(gid.substr(gid.size() / 2))) port.interfaces.push_back(each);
  }
}

bool can_open(const std::string& root, const std::string& name, PortFault if_missing, Port& port) {
  const std::string path = "/dev/infiniband/" + name;
  if (!name.empty() && access((root + path).c_str(), R_OK | W_OK) == 0) return true;
  if (name.empty() || errno == ENOENT) {
    port.set_fault(if_missing,
                   fmt::format("cannot be opened: {} is missing", name.empty() ? "its uverbs device" : path));
  } else {
    port.set_fault(PortFault::forbidden, "cannot be opened: this user may not read and write " + path);
  }
  return false;
}

std::string uverbs_of(const std::string& root, const std::string& device) {
  const std::string directory = root + "/sys/class/infiniband_verbs/";
  for (const std::string& name : list_directory(directory)) {
    if (read_text(directory + name + "/ibdev") == device) return name;
  }
  return {};
}

void examine(const std::string& root, const std::vector<Interface>& interfaces, Port& port) {
  const std::string device = device_directory(root, port.device);
  const std::string directory = fmt::format("{}/ports/{}", device, port.number);
  const std::string type = without_number(read_text(device + "/node_type"));
  if (type != "CA") {
    return port.set_fault(PortFault::transport, fmt::format("is {}, which Pinion does not support",
                                                            type == "RNIC" ? "iWARP" : "of type " + type));
  }
  port.infiniband = read_text(directory + "/link_layer") != "Ethernet";
  if (port.infiniband) {
    find_ipoib_interfaces(root, directory, interfaces, port);
  } else {
    find_roce_interfaces(directory, interfaces, port);
  }
  const std::string state = without_number(read_text(directory + "/state"));
  if (state == "INIT" || state == "ARMED") {
    port.set_fault(PortFault::no_subnet_manager,
                   fmt::format("is in state {}: it has a link, but no subnet manager has set it up", state));
  } else if (!state.starts_with("ACTIVE")) {
    port.set_fault(PortFault::down, fmt::format("is down (physical state {})",
                                                without_number(read_text(directory + "/phys_state"))));
  } else if (can_open(root, uverbs_of(root, port.device), PortFault::no_uverbs, port) &&
             can_open(root, "rdma_cm", PortFault::no_rdma_cm, port)) {
    port.bits_per_second = parse_rate(read_text(directory + "/rate"));
    if (port.interfaces.empty())
      port.set_fault(PortFault::no_address, "is active but has no IP address, which Pinion needs to connect");
  }
}

}  // namespace

std::string Port::rate_text() const {
  return fmt::format("{:g} Gb/sec", static_cast<double>(bits_per_second) / 1e9);
}

std::vector<Port> discover_ports(const std::string& root, const std::vector<Interface>& interfaces,
                                 unsigned numa_node) {
  std::vector<Port> ports;
  for (const std::string& device : list_directory(device_directory(root, ""))) {
    const std::string directory = device_directory(root, device);
    const unsigned distance =
        distance_between(root, numa_node, first_number(read_text(directory + "/device/numa_node")));
    for (const std::string& number : list_directory(directory + "/ports")) {
      const uint64_t value = first_number(number).value_or(0);
      if (value < 1 || value > UINT8_MAX) continue;
      examine(root, interfaces,
              ports.emplace_back(
                  Port{.device = device, .number = static_cast<uint8_t>(value), .distance = distance}));
    }
  }
  return ports;
}

unsigned current_numa_node() noexcept {
  unsigned node = 0;
  return syscall(SYS_getcpu, nullptr, &node, nullptr) == 0 ? node : 0;
}

std::string device_directory(const std::string& root, const std::string& device) {
  return root + "/sys/class/infiniband/" + device;
}

std::string driver_in(const std::string& device_directory) {
  const std::string path = read_link(device_directory + "/device/driver");
  return path.substr(path.rfind('/') + 1);
}

std::string without_label(const std::string& interface) { return interface.substr(0, interface.find(':')); }

}  // namespace pinion
