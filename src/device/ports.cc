// Lists the node's ports with their addresses, and chooses among them.
#include "device/ports.h"

#include <sched.h>

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/os/compat.h"
#include "base/os/system.h"
#include "device/fork_safety.h"
#include "memory/proc_file.h"
#include "observe/log.h"

namespace pinion {
namespace {

class DeviceList {
 public:
  DeviceList() : list_(ibv_get_device_list(&count_)) {
    if (!all().empty()) init_fork_safety();
  }
  [[nodiscard]] std::span<ibv_device*> all() const noexcept {
    return {list_.get(), list_ ? static_cast<size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  DeviceListHandle list_;
};

bool is_near(const ibv_device& device) {
  const std::string path = std::string(device.ibdev_path) + "/device/numa_node";
  ProcFile file(path.c_str());
  const std::string_view node = file.next_line().value_or("-1");
  unsigned cpu = 0;
  unsigned own_node = 0;
  return node.starts_with('-') || getcpu(&cpu, &own_node) != 0 || leading_number(node) == own_node;
}

void add_ports(ibv_device& device, std::vector<Port>& ports) {
  Port port{.device = ibv_get_device_name(&device), .near = is_near(device)};
  const auto refuse = [&](std::string problem) {
    port.problem = std::move(problem);
    ports.push_back(port);
  };
  if (device.transport_type == IBV_TRANSPORT_IWARP) return refuse("iWARP is not supported");
  if (device.transport_type != IBV_TRANSPORT_IB) return refuse("it is neither InfiniBand nor RoCE");
  const ContextHandle context(ibv_open_device(&device));
  if (!context) {
    return refuse(
        fmt::format("it cannot be opened ({}): check the permissions of /dev/infiniband and ulimit -l",
                    error_text(last_errno())));
  }
  ibv_device_attr attributes{};
  if (const int error = errno_of(ibv_query_device(context.get(), &attributes))) {
    return refuse(fmt::format("it cannot be queried ({})", error_text(error)));
  }
  for (unsigned number = 1; number <= attributes.phys_port_cnt; ++number) {
    port.number = static_cast<uint8_t>(number);
    ibv_port_attr state{};
    const bool active =
        ibv_query_port(context.get(), port.number, &state) == 0 && state.state == IBV_PORT_ACTIVE;
    port.problem = active ? "" : "the port is not active: check the cable, the switch and the subnet manager";
    ports.push_back(port);
  }
}

// Binding asks the kernel which port an address belongs to. That covers IPoIB, VLANs and bonds alike, and
// later makes rdma_cm pick the GID of that address rather than the link-local one at index 0.
void add_address(rdma_event_channel& channel, const Address& address, std::vector<Port>& ports) {
  rdma_cm_id* created = nullptr;
  if (rdma_create_id(&channel, &created, nullptr, RDMA_PS_TCP) != 0) return;
  const CmIdHandle id(created);
  sockaddr_storage storage = address.to_sockaddr();
  if (rdma_bind_addr(id.get(), reinterpret_cast<sockaddr*>(&storage)) != 0 || id->verbs == nullptr) return;
  for (Port& port : ports) {
    if (port.number == id->port_num && port.device == ibv_get_device_name(id->verbs->device)) {
      port.addresses.push_back(address);
    }
  }
}

void add_addresses(std::vector<Port>& ports) {
  const CmChannelHandle channel(rdma_create_event_channel());
  std::string problem = "it has no IP address: give one to its IPoIB or Ethernet interface";
  if (channel) {
    for (const Interface& interface : node_interfaces()) {
      if (!interface.address.is_loopback()) add_address(*channel, interface.address, ports);
    }
  } else {
    problem =
        fmt::format("rdma_cm is not available ({}): load the rdma_ucm module", error_text(last_errno()));
  }
  for (Port& port : ports) {
    if (port.problem.empty() && port.addresses.empty()) port.problem = problem;
  }
}

std::string name_of(const Port& port) { return fmt::format("{}:{}", port.device, port.number); }

std::string describe(const std::vector<Port>& ports) {
  std::string text;
  for (const Port& port : ports) {
    text += (text.empty() ? "" : "; ") + name_of(port);
    if (!port.problem.empty()) text += " is unusable, as " + port.problem;
  }
  return text;
}

}  // namespace

std::vector<Port> discover_ports() {
  std::vector<Port> ports;
  const DeviceList devices;
  for (ibv_device* device : devices.all()) add_ports(*device, ports);
  if (std::ranges::any_of(ports, [](const Port& port) { return port.problem.empty(); })) add_addresses(ports);
  return ports;
}

std::vector<Port> choose_ports(std::vector<Port> ports, const std::string& wanted, bool required) {
  const std::string all = describe(ports);
  std::erase_if(ports, [&](const Port& port) {
    return !port.problem.empty() || !(wanted.empty() || wanted == port.device || wanted == name_of(port));
  });
  if (ports.empty() && !wanted.empty()) {
    throw Error(FI_ENODEV, fmt::format("FI_PINION_DEVICE={} names no usable port on {}, which has {}", wanted,
                                       host_name(), all.empty() ? "no RDMA device" : all));
  }
  if (ports.empty() && !all.empty()) {
    // Many nodes have an idle RDMA-capable NIC, and libfabric asks us on behalf of programs that want others.
    if (required) {
      PINION_WARN("{} has no usable RDMA port: {}", host_name(), all);
    } else {
      PINION_INFO("{} has no usable RDMA port, so only this node can be reached: {}", host_name(), all);
    }
  }
  // A port with link-local addresses alone reaches few peers, however near it is.
  std::ranges::stable_sort(ports, {}, [](const Port& port) {
    return std::pair(port.addresses.front().is_link_local(), !port.near);
  });
  return ports;
}

ContextHandle open_context(const std::string& device) {
  const DeviceList devices;
  for (ibv_device* candidate : devices.all()) {
    if (device != ibv_get_device_name(candidate)) continue;
    if (candidate->transport_type != IBV_TRANSPORT_IB) {
      throw Error(FI_EOPNOTSUPP, device + " is neither InfiniBand nor RoCE; iWARP is not supported");
    }
    if (ContextHandle context{ibv_open_device(candidate)}) return context;
    const int error = last_errno();
    throw Error(error, fmt::format("cannot open {} on {}: {}", device, host_name(), error_text(error)));
  }
  throw Error(FI_ENODEV, fmt::format("{} has no RDMA device {}", host_name(), device));
}

}  // namespace pinion
