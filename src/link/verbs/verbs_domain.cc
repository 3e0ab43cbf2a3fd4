#include "link/verbs/verbs_domain.h"

#include "base/error.h"
#include "base/log.h"
#include "device/device.h"
#include "device/ports.h"

namespace pinion {

std::vector<Adapter> list_adapters(const Settings& settings) {
  std::vector<Adapter> adapters;
  for (Port& port : choose_ports(discover_ports(), settings.device)) {
    adapters.push_back({std::move(port.device), port.number, std::move(port.addresses)});
  }
  return adapters;
}

std::unique_ptr<VerbsDomain> VerbsDomain::open(const Adapter& adapter, const Settings& /*settings*/) {
  throw Error(FI_ENOSYS, "the verbs link cannot open " + adapter.device + " yet");
}

}  // namespace pinion
