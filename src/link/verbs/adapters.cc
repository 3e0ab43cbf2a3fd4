// Lists the adapters.
#include "device/ports.h"
#include "link/verbs/verbs_domain.h"

namespace pinion {

std::vector<Adapter> list_adapters(const Settings& settings) {
  std::vector<Adapter> adapters;
  for (Port& port : choose_ports(discover_ports(), settings.device, settings.link == LinkChoice::verbs)) {
    adapters.push_back({std::move(port.device), port.number, std::move(port.addresses)});
  }
  return adapters;
}

}  // namespace pinion
