#include "device/ports.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "base/os/system.h"
#include "device/fork_safety.h"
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

void find_missing_drivers(std::vector<Port>& ports) {
  const DeviceList devices;
  for (Port& port : ports) {
    const auto is_own = [&port](ibv_device* device) { return port.device == ibv_get_device_name(device); };
    if (port.fault == PortFault::none && std::ranges::none_of(devices.all(), is_own))
      port.set_fault(PortFault::no_driver, "has no driver in libibverbs: install ibverbs-providers");
  }
}

std::string describe(const std::vector<Port>& ports) {
  std::string text;
  for (const Port& port : ports) {
    text += (text.empty() ? "" : "; ") + port.name() + " " +
            (port.problem.empty() ? "is active on " + port.interfaces.front().name : port.problem);
  }
  return text;
}

}  // namespace

NetworkChoice usable_networks(std::vector<Port> ports, const Settings& settings,
                              const std::optional<Address>& source) {
  if (!ports.empty()) find_missing_drivers(ports);
  NetworkChoice choice = choose_networks(ports, settings.device, source);
  if (!choice.networks.empty()) return choice;
  const std::string all = describe(ports);
  if (choice.named) {
    throw Error(FI_ENODEV, fmt::format("FI_PINION_DEVICE={} names no usable port on {}: {}", settings.device,
                                       host_name(), all.empty() ? "it has no RDMA device" : all));
  }
  if (all.empty()) return choice;
  const std::string apart = settings.device.empty() ? "" : " outside FI_PINION_DEVICE=" + settings.device;
  // Many nodes have an idle RDMA-capable NIC, and libfabric asks us on behalf of programs that want others.
  if (settings.link == LinkChoice::verbs) {
    PINION_WARN("{} has no usable RDMA port{}: {}", host_name(), apart, all);
  } else {
    PINION_INFO("{} has no usable RDMA port{}, so only this node can be reached: {}", host_name(), apart,
                all);
  }
  return choice;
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
    throw Error(error, fmt::format("cannot open {0} on {1}: {2}; FI_PINION_DEVICE=^{0} leaves it out", device,
                                   host_name(), error_text(error)));
  }
  throw Error(FI_ENODEV, fmt::format("{} has no RDMA device {}", host_name(), device));
}

}  // namespace pinion
