// The NIC behind a domain or passive endpoint, and the ports that endpoints reserve on it.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/address.h"
#include "config/settings.h"
#include "link/open_links.h"
#include "link/verbs/verbs_domain.h"
#include "network/networks.h"

namespace pinion {

// One port of an RDMA adapter. Without an adapter it stands for shared memory, and serves this node only.
struct Nic {
  std::optional<Adapter> adapter;
  // These are null without an adapter. `choice` keeps the other two alive.
  std::shared_ptr<const NetworkChoice> choice;
  const Network* network = nullptr;
  const Port* port = nullptr;

  // The name of its domain: "mlx5_0", "mlx5_0:2" for a later port, or "local".
  [[nodiscard]] std::string name() const;
  // The address that an endpoint gets here if it asks for `wanted`, whose IP may be a wildcard and whose
  // family may be AF_UNSPEC. Empty if this NIC does not have that IP.
  [[nodiscard]] std::optional<Address> source_for(const Address& wanted, const Settings& settings) const;
};

// The adapters, network by network and best first, and then shared memory unless the settings insist on
// verbs. The network that has the address `source` is the best. Throws Error.
std::vector<Nic> list_nics(const Settings& settings, const Address& source);

// The socket providers name each domain after a network interface, and programs compare these names. So does
// Pinion when it goes by their name. These two translate, and give nothing in any other case.
std::optional<std::string> interface_domain_name(const Address& source);
std::optional<Address> interface_domain_address(const std::string& name, uint16_t family);

// A NIC that is ready for endpoints. Its owner serialises the calls.
class OpenNic {
 public:
  // Opens the NIC that `info` names, or the best one. Throws Error.
  OpenNic(const fi_info& info, const Settings& settings);
  ~OpenNic();

  // Both throw Error. The first gives the address of the links, but leaves a port of 0 as it is.
  [[nodiscard]] Address source_for(const Address& wanted) const;
  [[nodiscard]] LinkSet open_links(const Address& wanted) const;
  // Ports in a row, from that of `wanted`. Throws Error.
  [[nodiscard]] std::vector<HeldPort> hold_ports(const Address& wanted, size_t count) const;
  // Null without an adapter.
  [[nodiscard]] RegistrationCache* cache() const noexcept { return verbs_ ? &verbs_->cache() : nullptr; }
  [[nodiscard]] DeviceRegistrar* device_registrar() const noexcept {
    return verbs_ ? &verbs_->device_registrar() : nullptr;
  }
  [[nodiscard]] std::string name() const { return nic_.name(); }

 private:
  [[nodiscard]] VerbsDomain* verbs_for(const Address& wanted) const;

  Nic nic_;
  const Settings& settings_;
  std::unique_ptr<VerbsDomain> verbs_;
};

// Holds an endpoint's address from its creation until its engine takes the links.
class PortReservation {
 public:
  // Replaces any earlier reservation, and returns the whole address. Throws Error.
  const Address& reserve(const OpenNic& nic, const Address& wanted);
  // Without `tos`, the links keep their domain's. Throws Refusal if nothing is reserved.
  LinkSet take(std::optional<uint8_t> tos = std::nullopt);
  // Null if nothing is reserved.
  [[nodiscard]] LinkSet* links() noexcept { return links_ ? &*links_ : nullptr; }
  void cancel() noexcept { links_.reset(); }

 private:
  std::optional<LinkSet> links_;
};

}  // namespace pinion
