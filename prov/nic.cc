#include "prov/nic.h"

#include <algorithm>

#include "base/os/system.h"
#include "config/alias.h"
#include "observe/trace.h"
#include "prov/address_format.h"
#include "prov/objects/object.h"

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
  addresses.push_back({.ip = {127, 0, 0, 1}, .family = AF_INET});
  addresses.push_back({.ip = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}, .family = AF_INET6});
  return addresses;
}

bool names_domains_by_interface() {
  return provider_alias() == "tcp" || provider_alias() == "sockets" || provider_alias() == "net";
}

Nic nic_named_in(const fi_info& info, const Settings& settings) {
  std::vector<Nic> nics = list_nics(settings);
  const char* name = info.domain_attr != nullptr ? info.domain_attr->name : nullptr;
  if (name == nullptr) return nics.front();
  const auto interface = interface_domain_address(name, source_of(info).family);
  const auto nic = std::ranges::find_if(nics, [&](const Nic& each) {
    return interface ? each.source_for(*interface, settings).has_value() : each.name() == name;
  });
  if (nic == nics.end()) throw Refusal(FI_EINVAL, std::string("there is no domain named ") + name);
  return *nic;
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

std::vector<Nic> list_nics(const Settings& settings) {
  node_interfaces();  // so that is_on_this_node knows an address that has just been added or removed
  std::vector<Nic> nics;
  if (settings.link != LinkChoice::local) {
    for (Adapter& adapter : list_adapters(settings)) nics.push_back({std::move(adapter)});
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
  if (nic_.adapter) verbs_ = VerbsDomain::open({*nic_.adapter}, settings);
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

LinkSet PortReservation::take() {
  if (!links_) throw Refusal(FI_EOPBADSTATE, "the endpoint has lost its port: call fi_setname");
  LinkSet links = std::move(*links_);
  links_.reset();
  return links;
}

}  // namespace pinion
