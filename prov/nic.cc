#include "prov/nic.h"

#include <algorithm>
#include <atomic>

#include "base/os/system.h"
#include "config/alias.h"
#include "device/ports.h"
#include "observe/trace.h"
#include "prov/address_format.h"
#include "prov/objects/object.h"
#include "prov/traffic_class.h"

namespace pinion {
namespace {

// With the family open, IPv4 wins, so that all ranks of a job choose alike.
std::optional<Address> first_of_family(const std::vector<Address>& addresses, const Address& wanted) {
  const uint16_t family = wanted.family == AF_UNSPEC ? AF_INET : wanted.family;
  auto found = std::ranges::find(addresses, family, &Address::family);
  if (found == addresses.end() && wanted.family == AF_UNSPEC) found = addresses.begin();
  if (found == addresses.end()) return std::nullopt;
  Address name = *found;
  name.port = wanted.port;
  return name;
}

// The local link needs no interface, so loopback serves even where it is down.
std::vector<Address> node_addresses() {
  std::vector<Address> addresses;
  for (const Interface& interface : node_interfaces()) addresses.push_back(interface.address);
  addresses.insert(addresses.end(), {localhost, localhost6});
  return addresses;
}

bool names_domains_by_interface() {
  return provider_alias() == "tcp" || provider_alias() == "sockets" || provider_alias() == "net";
}

Nic nic_named_in(const fi_info& info, const Settings& settings) {
  const char* name = info.domain_attr != nullptr ? info.domain_attr->name : nullptr;
  const Address source = source_of(info);
  const auto interface = name != nullptr ? interface_domain_address(name, source.family) : std::nullopt;
  std::vector<Nic> nics = list_nics(settings, interface.value_or(source));
  if (name == nullptr) return nics.front();
  const auto nic = std::ranges::find_if(nics, [&](const Nic& each) {
    return interface ? each.source_for(*interface, settings).has_value() : each.name() == name;
  });
  if (nic == nics.end()) throw Refusal(FI_EINVAL, std::string("there is no domain named ") + name);
  return *nic;
}

Adapter adapter_of(const Port& port, const Network& network) {
  Adapter adapter{
      .device = port.device, .port = port.number, .near = port.distance <= network.rails.front().distance};
  for (const Interface& interface : port.interfaces) {
    adapter.addresses.push_back(interface.address);
    adapter.subnets.push_back(subnet_of(interface));
  }
  return adapter;
}

std::vector<Adapter> rails_of(const Nic& home) {
  std::vector<Adapter> rails{*home.adapter};
  for (const Port& port : home.network->rails) {
    if (&port != home.port) rails.push_back(adapter_of(port, *home.network));
  }
  return rails;
}

// Not from fi_getinfo, which libfabric calls for programs that go on to use other providers.
void report_choice(const Nic& home) {
  PINION_INFO("{} is the home rail, on the network {} of {}", home.port->name(), home.network->subnet_text(),
              home.network->rails_text());
  const NetworkChoice& choice = *home.choice;
  std::string missing;
  for (const std::string& name : choice.unknown_names) missing += "; there is no " + name;
  for (const Port& port : choice.unusable) missing += "; " + port.name() + " " + port.problem;
  const std::optional<std::string> faster = choice.faster_port_than(*home.network);
  const bool misses_named = choice.named && !missing.empty();
  static std::atomic<bool> warned{false};
  if ((!faster && !misses_named) || warned.exchange(true)) return;
  if (faster) {
    PINION_WARN("{}. To choose for yourself, set FI_PINION_DEVICE", *faster);
  } else {
    PINION_WARN("of the ports in FI_PINION_DEVICE, only {} can be used{}", home.network->rails_text(),
                missing);
  }
}

// Endpoints that share a port have no class of their own, so that of the transmit attributes serves too.
uint32_t tclass_of(const fi_info& info) noexcept {
  if (info.domain_attr != nullptr && info.domain_attr->tclass != FI_TC_UNSPEC)
    return info.domain_attr->tclass;
  return info.tx_attr != nullptr ? info.tx_attr->tclass : uint32_t{FI_TC_UNSPEC};
}

}  // namespace

std::string Nic::name() const {
  if (!adapter) return "local";
  return adapter->port == 1 ? adapter->device : adapter->device + ":" + std::to_string(adapter->port);
}

std::optional<Address> Nic::source_for(const Address& wanted, const Settings& settings) const {
  if (!adapter) {
    if (wanted.is_wildcard()) return first_of_family(node_addresses(), wanted);
    return wanted.is_on_this_node() ? std::optional(wanted) : std::nullopt;
  }
  for (Address own : adapter->addresses) {
    own.port = wanted.port;
    if (own.same_ip(wanted)) return own;
  }
  // An adapter has no loopback address, so where it must carry everything its own address stands in.
  const bool any = wanted.is_wildcard() || (wanted.is_loopback() && settings.link == LinkChoice::verbs);
  return any ? first_of_family(adapter->addresses, wanted) : std::nullopt;
}

std::vector<Nic> list_nics(const Settings& settings, const Address& source) {
  // Read in any case, so that is_on_this_node knows an address that has just been added or removed.
  const std::vector<Interface>& interfaces = node_interfaces();
  std::vector<Nic> nics;
  if (settings.link != LinkChoice::local) {
    const auto choice = std::make_shared<const NetworkChoice>(
        usable_networks(discover_ports("", interfaces, current_numa_node()), settings, source));
    for (const Network& network : choice->networks) {
      for (const Port& port : network.rails)
        nics.push_back({adapter_of(port, network), choice, &network, &port});
    }
  }
  if (settings.link != LinkChoice::verbs) nics.emplace_back();
  if (nics.empty()) {
    throw Error(FI_ENODATA, "FI_PINION_LINK=verbs, but " + host_name() +
                                " has no active RDMA port with an IP address (see `pinion doctor`)");
  }
  return nics;
}

std::optional<std::string> interface_domain_name(const Address& source) {
  if (!names_domains_by_interface()) return std::nullopt;
  for (const Interface& interface : node_interfaces()) {
    if (interface.address.same_ip(source)) return interface.name;
  }
  return std::nullopt;
}

std::optional<Address> interface_domain_address(const std::string& name, uint16_t family) {
  if (!names_domains_by_interface()) return std::nullopt;
  std::vector<Address> addresses;
  for (const Interface& interface : node_interfaces()) {
    if (interface.name == name) addresses.push_back(interface.address);
  }
  return first_of_family(addresses, {.family = family});
}

OpenNic::OpenNic(const fi_info& info, const Settings& settings)
    : nic_(nic_named_in(info, settings)), settings_(settings) {
  if (!settings.trace_path.empty()) start_trace(settings.trace_path);
  if (!nic_.adapter) return;
  report_choice(nic_);
  Settings with_class = settings;
  with_class.tos = tos_for(tclass_of(info), settings);
  verbs_ = VerbsDomain::open(rails_of(nic_), with_class);
}

OpenNic::~OpenNic() {
  if (verbs_ && settings_.stats) print_summary(verbs_->cache().stats());
}

Address OpenNic::source_for(const Address& wanted) const {
  auto name = nic_.source_for(wanted, settings_);
  if (!name && settings_.link != LinkChoice::verbs) name = Nic{}.source_for(wanted, settings_);
  if (!name)
    throw Refusal(FI_EADDRNOTAVAIL, wanted.ip_text() + " is not an address of domain " + nic_.name());
  return *name;
}

VerbsDomain* OpenNic::verbs_for(const Address& wanted) const {
  if (nic_.source_for(wanted, settings_)) return verbs_.get();
  const Address name = source_for(wanted);
  PINION_INFO("{} is not an address of {}: the endpoint serves this node only", name.ip_text(), nic_.name());
  return nullptr;
}

LinkSet OpenNic::open_links(const Address& wanted) const {
  return pinion::open_links(source_for(wanted), verbs_for(wanted), settings_);
}

std::vector<HeldPort> OpenNic::hold_ports(const Address& wanted, size_t count) const {
  return pinion::hold_ports(source_for(wanted), count, verbs_for(wanted), settings_);
}

const Address& PortReservation::reserve(const OpenNic& nic, const Address& wanted) {
  if (links_ && links_->name == wanted) return links_->name;
  // The old port is given up first only if it is in the way, so that a failure loses nothing otherwise.
  if (links_ && links_->name.port == wanted.port) links_.reset();
  links_ = nic.open_links(wanted);
  return links_->name;
}

LinkSet PortReservation::take(std::optional<uint8_t> tos) {
  if (!links_) throw Refusal(FI_EOPBADSTATE, "the endpoint has lost its port: call fi_setname");
  LinkSet links = std::move(*links_);
  links_.reset();
  for (const auto& link : links.links) {
    if (tos) link->set_tos(*tos);
  }
  return links;
}

}  // namespace pinion
