// The RDMA ports, and the network that the provider will choose.
#include <fmt/core.h>

#include "network/networks.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion {
namespace {

std::string cure_for(const Port& port) {
  switch (port.fault) {
    case PortFault::transport:
      return "Switch the adapter to RoCE if it can do both, or use another provider.";
    case PortFault::no_subnet_manager:
      return "Start a subnet manager, such as opensm, on one node or switch.";
    case PortFault::down:
      return "Check the cable and the switch port. For RoCE, bring the interface up with `ip link set`.";
    case PortFault::no_uverbs:
    case PortFault::no_rdma_cm:
      return fmt::format("Run `modprobe {}` as root. Give a container `--device /dev/infiniband`.",
                         port.fault == PortFault::no_uverbs ? "ib_uverbs" : "rdma_ucm");
    case PortFault::forbidden:
      return "Install rdma-core's udev rules, or run `chmod a+rw /dev/infiniband/uverbs* "
             "/dev/infiniband/rdma_cm` as root.";
    case PortFault::no_address:
      if (port.interface.empty() && port.infiniband)
        return "Run `modprobe ib_ipoib` as root, and give the new interface an address.";
      return fmt::format("Run `ip addr add ADDRESS/PREFIX dev {0}` and `ip link set {0} up` as root.",
                         port.interface.empty() ? "INTERFACE" : shell_word(port.interface));
    default:
      return {};
  }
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

void report_ports(const NetworkChoice& choice, DoctorReport& report) {
  for (const Network& network : choice.networks) {
    for (const Port& port : network.rails) {
      const Interface& first = port.interfaces.front();
      report.ports.push_back(port.name());
      report.add(Severity::ok, "device",
                 fmt::format("{} is active: {}, {}, {} on {}.{}", port.name(), port.kind(), port.rate_text(),
                             first.address.ip_text(), first.name,
                             first.address.is_link_local()
                                 ? " That address is link-local, and cannot cross a router."
                                 : ""));
    }
  }
  for (const Port& port : choice.unusable) {
    const std::string text = port.name() + " " + port.problem + ".";
    if (choice.networks.empty() || choice.named) {
      report.add(choice.networks.empty() ? Severity::problem : Severity::warning, "device", text,
                 cure_for(port));
    } else {
      report.add(Severity::note, "device", text);  // spare ports are often left unplugged
    }
  }
}

void report_unknown_names(const std::vector<Port>& ports, const NetworkChoice& choice, DoctorReport& report) {
  std::vector<std::string> names;
  for (const Port& port : ports) names.push_back(port.name());
  for (const std::string& name : choice.unknown_names) {
    report.add(choice.networks.empty() ? Severity::problem : Severity::warning, "device",
               fmt::format("FI_PINION_DEVICE={} does not exist.", name),
               names.empty() ? "Unset it: this node has no RDMA device."
                             : "Unset it, or name one of: " + joined(names));
  }
}

void report_network(const NetworkChoice& choice, DoctorReport& report) {
  const Network& chosen = choice.networks.front();
  const Port& home = chosen.rails.front();
  report.add(Severity::ok, "network",
             fmt::format("Jobs use {}, since {}. Its {}{}.", chosen.subnet_text(), chosen.reason,
                         chosen.rails.size() == 1 ? "only rail is " : "rails, best first from this CPU, are ",
                         chosen.rails_text()));
  if (const std::optional<std::string> faster = choice.faster_port_than(chosen))
    report.add(Severity::warning, "network", *faster + ".", "Name the ports to use in FI_PINION_DEVICE.");
  std::vector<std::string> alike;
  for (const Network& other : choice.networks) {
    for (const Port& port : other.rails) {
      if (port.infiniband == home.infiniband && port.bits_per_second == home.bits_per_second &&
          !other.subnet.address.is_link_local()) {
        alike.push_back(port.name());
      }
    }
  }
  if (alike.size() > chosen.rails.size()) {
    report.add(
        Severity::note, "network", "Ports that are as fast stay idle, because they are on other subnets.",
        "If every node has them, make them rails: export FI_PINION_DEVICE=" + shell_word(joined(alike, ",")));
  }
}

// The kernel takes the greater of an interface's value and that of all.
uint64_t ipv4_setting(const Node& node, const std::string& interface, const char* name) {
  const auto read = [&](const std::string& scope) {
    return read_number(fmt::format("{}/proc/sys/net/ipv4/conf/{}/{}", node.root, scope, name));
  };
  return std::max(read("all"), read(interface));
}

// By default any interface answers ARP for any address of the node, and so draws another port's connections.
void check_arp(const Node& node, const Network& network, DoctorReport& report) {
  std::vector<std::string> careless;
  bool share_subnet = false;
  for (const Port& port : network.rails) {
    const Interface& own = port.interfaces.front();
    const std::string name = without_label(own.name);
    const uint64_t ignore = ipv4_setting(node, name, "arp_ignore");
    if (own.address.family != AF_INET || ignore == 1 || ignore == 2 ||
        ipv4_setting(node, name, "arp_filter") != 0)
      continue;
    careless.push_back(name);
    share_subnet = share_subnet || std::ranges::any_of(network.rails, [&](const Port& other) {
                     return &other != &port && subnet_of(own).contains(other.interfaces.front().address);
                   });
  }
  if (network.rails.size() < 2 || careless.empty()) return;
  report.add(
      share_subnet ? Severity::warning : Severity::note, "network",
      fmt::format("arp_ignore lets {} answer for the addresses of other rails. {}, a connection can reach "
                  "the wrong port and be refused.",
                  joined(careless), share_subnet ? "Since they share a subnet" : "If they share a switch"),
      "Run `sysctl -w net.ipv4.conf.all.arp_ignore=2` as root.");
}

}  // namespace

void check_devices(const Node& node, const Settings& settings, DoctorReport& report) {
  if (settings.link == LinkChoice::local) {
    report.add(Severity::note, "device", "FI_PINION_LINK=local: no RDMA device is used, nor any other node.");
    return;
  }
  const std::vector<Port> ports = discover_ports(node.root, node.interfaces, current_numa_node());
  const NetworkChoice choice = choose_networks(ports, settings.device);
  report_unknown_names(ports, choice, report);
  report_ports(choice, report);
  if (!choice.networks.empty()) {
    report_network(choice, report);
    check_arp(node, choice.networks.front(), report);
  } else if (ports.empty() && !choice.named) {
    report_no_device(settings, report);
  } else if (choice.unusable.empty() && choice.unknown_names.empty()) {
    report.add(choice.named || settings.link == LinkChoice::verbs ? Severity::problem : Severity::note,
               "device",
               fmt::format("FI_PINION_DEVICE={} excludes every port, so no other node can be reached.",
                           settings.device));
  }
}

}  // namespace pinion
