// The RDMA devices as the kernel lists them. sysfs also shows those that libibverbs would hide.
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>

#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion {
namespace {

struct Port {
  std::string device;
  std::string number;
  std::string text;  // what it is if usable, else why it is not
  std::string cure;  // empty if usable

  [[nodiscard]] std::string name() const { return device + ":" + number; }
};

// sysfs writes "4: ACTIVE".
std::string without_number(const std::string& text) {
  const size_t colon = text.find(": ");
  return colon == std::string::npos ? text : text.substr(colon + 2);
}

std::string device_path(const Node& node, const std::string& device) {
  return node.root + "/sys/class/infiniband/" + device;
}

// A RoCE port names its interfaces in its GID table. An InfiniBand port's are its IPoIB interfaces.
std::vector<std::string> interfaces_of(const Node& node, const Port& port, bool roce) {
  const std::string device = device_path(node, port.device);
  std::vector<std::string> names;
  if (roce) {
    const std::string table = fmt::format("{}/ports/{}/gid_attrs/ndevs/", device, port.number);
    for (const std::string& index : list_directory(table)) names.push_back(read_text(table + index));
    std::erase(names, "");
    return names;
  }
  for (const std::string& name : list_directory(device + "/device/net")) {
    const auto from_zero = first_number(read_text(fmt::format("{}/device/net/{}/dev_port", device, name)));
    if (std::to_string(from_zero.value_or(0) + 1) == port.number) names.push_back(name);
    // A bond of IPoIB interfaces holds the address in their stead.
    const std::string master = read_link(fmt::format("{}/device/net/{}/master", device, name));
    if (!master.empty()) names.push_back(master.substr(master.rfind('/') + 1));
  }
  return names;
}

bool check_access(const Node& node, const std::string& name, const char* module, Port& port) {
  const std::string path = "/dev/infiniband/" + name;
  if (!name.empty() && access((node.root + path).c_str(), R_OK | W_OK) == 0) return true;
  if (name.empty() || errno == ENOENT) {
    port.text = fmt::format("cannot be opened: {} is missing.", name.empty() ? "its uverbs device" : path);
    port.cure =
        fmt::format("Run `modprobe {}` as root. Give a container `--device /dev/infiniband`.", module);
  } else {
    port.text = fmt::format("cannot be opened: this user may not read and write {}.", path);
    port.cure =
        "Install rdma-core's udev rules, or run `chmod a+rw /dev/infiniband/uverbs* "
        "/dev/infiniband/rdma_cm` as root.";
  }
  return false;
}

std::string uverbs_of(const Node& node, const std::string& device) {
  const std::string directory = node.root + "/sys/class/infiniband_verbs/";
  for (const std::string& name : list_directory(directory)) {
    if (read_text(directory + name + "/ibdev") == device) return name;
  }
  return {};
}

void find_address(const Node& node, const std::string& path, Port& port) {
  const bool roce = read_text(path + "/link_layer") == "Ethernet";
  const std::vector<std::string> names = interfaces_of(node, port, roce);
  const auto found = std::ranges::find_if(node.interfaces, [&names](const Interface& interface) {
    return std::ranges::count(names, interface.name.substr(0, interface.name.find(':'))) > 0;
  });
  if (found != node.interfaces.end()) {
    const std::string rate = read_text(path + "/rate");
    port.text = fmt::format("is active: {}, {}, {} on {}.", roce ? "RoCE" : "InfiniBand",
                            rate.substr(0, rate.find(" (")), found->address.ip_text(), found->name);
    if (found->address.is_link_local())
      port.text += " That address is link-local, and cannot cross a router.";
    return;
  }
  port.text = "is active but has no IP address, which Pinion needs to connect.";
  port.cure = names.empty() && !roce
                  ? "Run `modprobe ib_ipoib` as root, and give the new interface an address."
                  : fmt::format("Run `ip addr add ADDRESS/PREFIX dev {0}` and `ip link set {0} up` as root.",
                                names.empty() ? "INTERFACE" : shell_word(names.front()));
}

Port examine(const Node& node, const std::string& device, const std::string& number) {
  Port port{device, number};
  const std::string path = fmt::format("{}/ports/{}", device_path(node, device), number);
  const std::string type = without_number(read_text(device_path(node, device) + "/node_type"));
  const std::string state = without_number(read_text(path + "/state"));
  if (type != "CA") {
    port.text =
        fmt::format("is {}, which Pinion does not support.", type == "RNIC" ? "iWARP" : "of type " + type);
    port.cure = "Switch the adapter to RoCE if it can do both, or use another provider.";
  } else if (state == "INIT" || state == "ARMED") {
    port.text = fmt::format("is in state {}: it has a link, but no subnet manager has set it up.", state);
    port.cure = "Start a subnet manager, such as opensm, on one node or switch.";
  } else if (!state.starts_with("ACTIVE")) {
    port.text = fmt::format("is down (physical state {}).", without_number(read_text(path + "/phys_state")));
    port.cure = "Check the cable and the switch port. For RoCE, bring the interface up with `ip link set`.";
  } else if (check_access(node, uverbs_of(node, device), "ib_uverbs", port) &&
             check_access(node, "rdma_cm", "rdma_ucm", port)) {
    find_address(node, path, port);
  }
  return port;
}

std::vector<Port> examine_all(const Node& node) {
  std::vector<Port> ports;
  for (const std::string& device : list_directory(device_path(node, ""))) {
    for (const std::string& number : list_directory(device_path(node, device) + "/ports")) {
      ports.push_back(examine(node, device, number));
    }
  }
  return ports;
}

void report_no_device(const Settings& settings, DoctorReport& report) {
  if (settings.link == LinkChoice::verbs) {
    report.add(Severity::problem, "device", "FI_PINION_LINK=verbs, but this node has no RDMA device.",
               "Unset FI_PINION_LINK to use shared memory, or load the adapter's driver.");
  } else {
    report.add(Severity::note, "device",
               "This node has no RDMA device. Its ranks use shared memory, and cannot reach other nodes.");
  }
}

}  // namespace

void check_devices(const Node& node, const Settings& settings, DoctorReport& report) {
  if (settings.link == LinkChoice::local) {
    report.add(Severity::note, "device", "FI_PINION_LINK=local: no RDMA device is used, nor any other node.");
    return;
  }
  std::vector<Port> ports = examine_all(node);
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name());
  if (!settings.device.empty()) {
    std::erase_if(ports, [&](const Port& port) {
      return settings.device != port.device && settings.device != port.name();
    });
  }
  if (ports.empty() && !settings.device.empty()) {
    report.add(Severity::problem, "device",
               fmt::format("FI_PINION_DEVICE={} does not exist.", settings.device),
               names.empty() ? "Unset it: this node has no RDMA device."
                             : "Unset it, or name one of: " + joined(names));
  } else if (ports.empty()) {
    report_no_device(settings, report);
  }
  for (const Port& port : ports) {
    if (port.cure.empty()) report.ports.push_back(port.name());
  }
  for (const Port& port : ports) {
    const std::string text = port.name() + " " + port.text;
    if (port.cure.empty()) {
      report.add(Severity::ok, "device", text);
    } else if (report.ports.empty()) {
      report.add(Severity::problem, "device", text, port.cure);
    } else {
      report.add(Severity::note, "device", text);  // spare ports are often left unplugged
    }
  }
}

}  // namespace pinion
