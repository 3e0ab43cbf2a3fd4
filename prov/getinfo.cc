#include "prov/getinfo.h"

#include <cstring>
#include <ranges>
#include <string>
#include <vector>

#include "prov/address_format.h"
#include "prov/mr_modes.h"
#include "prov/nic.h"
#include "prov/nic_attributes.h"
#include "prov/objects/domain.h"
#include "prov/objects/fabric.h"
#include "prov/offer.h"

namespace pinion {
namespace {

// libfabric's private flag for a utility provider, such as ofi_rxm, that looks for one to layer over.
constexpr uint64_t asked_by_utility_provider = uint64_t{1} << 59;
constexpr const char* other_fabric_prefix = "pinion-";

struct Route {
  Address source;
  std::optional<Address> destination;
};

Route choose_route(const char* node, const char* service, uint64_t flags, const fi_info& hints) {
  const AddressFormat format(hints.addr_format);
  if (!format.is_offered()) unmet("addr_format must be FI_ADDR_STR or a socket address of IPv4 or IPv6");
  uint16_t family = format.family();
  const auto hinted = [&](const char* field, const void* data, size_t length) {
    const auto address = format.read(data, length);
    if (data != nullptr && (!address || (family != AF_UNSPEC && address->family != family))) {
      unmet(std::string(field) + " is not an address of the format in use");
    }
    if (address) family = address->family;
    return address;
  };
  const bool named = node != nullptr || service != nullptr;
  const bool names_source = named && (flags & FI_SOURCE) != 0;
  std::optional<Address> source;
  std::optional<Address> destination;
  if (!names_source) source = hinted("src_addr", hints.src_addr, hints.src_addrlen);
  if (names_source || !named) destination = hinted("dest_addr", hints.dest_addr, hints.dest_addrlen);
  if (named) {
    const auto address = resolve(node, service, family, (flags & FI_NUMERICHOST) != 0);
    if (!address) unmet("the node or service cannot be resolved");
    family = address->family;
    if (node != nullptr && !names_source) {
      destination = address;
    } else if (source) {
      source->port = address->port;  // a service without a node is our own
    } else {
      source = address;
    }
  }
  return {source.value_or(Address{.family = family}), destination};
}

struct Candidate {
  Nic nic;
  Route route;
  std::string domain_name;
  std::string fabric_name;
  bool on_first_network = true;
};

Address preferred_source(const Route& route, const Settings& settings) {
  if (!route.source.is_wildcard() || !route.destination || settings.link == LinkChoice::local)
    return route.source;
  return source_of_route_to(*route.destination).value_or(route.source);
}

std::string fabric_name_of(const Network& network) {
  const bool is_unique = !network.subnet.address.is_link_local();
  return other_fabric_prefix + (is_unique ? network.subnet_text() : network.rails.front().name());
}

// Open MPI deals its ranks over the entries that have the fabric name of the first, so each network has a
// name of its own. That of the first is the provider's.
void name_fabrics(std::vector<Candidate>& candidates, const char* wanted) {
  const bool wants_other = wanted != nullptr && std::strcmp(wanted, provider_name) != 0;
  for (Candidate& each : candidates) {
    const bool is_first = each.nic.network == candidates.front().nic.network;
    each.fabric_name = each.nic.network == nullptr || (is_first && !wants_other)
                           ? provider_name
                           : fabric_name_of(*each.nic.network);
    each.on_first_network = is_first || wanted != nullptr;
  }
  if (wanted == nullptr) return;
  std::erase_if(candidates, [wanted](const Candidate& each) { return each.fabric_name != wanted; });
  if (candidates.empty()) unmet(std::string("there is no fabric named ") + wanted);
}

// Shared memory is listed only where no adapter will do: a launcher that deals entries out to its ranks must
// not hand one of them a domain that cannot leave the node.
std::vector<Candidate> choose_nics(std::string name, Route route, const Settings& settings) {
  if (const auto address = interface_domain_address(name, route.source.family)) {
    if (route.source.is_wildcard())
      route.source = {address->ip, route.source.port, address->family, address->scope};
    if (interface_domain_name(route.source) == name) name.clear();
  }
  std::vector<Candidate> candidates;
  for (Nic& nic : list_nics(settings, preferred_source(route, settings))) {
    if ((!name.empty() && name != nic.name()) || (!nic.adapter && !candidates.empty())) continue;
    const auto source = nic.source_for(route.source, settings);
    if (!source) continue;
    Route own{*source, route.destination};
    if (route.destination && route.destination->is_loopback()) {
      own.destination = nic.source_for(*route.destination, settings).value_or(*route.destination);
    }
    std::string domain_name = interface_domain_name(*source).value_or(nic.name());
    candidates.push_back({std::move(nic), own, std::move(domain_name)});
  }
  if (candidates.empty()) {
    unmet(
        "no domain" + (name.empty() ? "" : " named " + name) + " has " +
        (route.source.is_wildcard() ? "an address of that format" : "the address " + route.source.ip_text()));
  }
  return candidates;
}

char* copy_text(const std::string& text) {
  char* copy = strdup(text.c_str());
  if (copy == nullptr) throw std::bad_alloc();
  return copy;
}

// Only RMA depends on it.
bool has_mode_of(const Domain& domain, const fi_info& info) noexcept {
  return (info.caps & memory_caps) == 0 || domain.regions().mode() == mr_mode_of(info.domain_attr->mr_mode);
}

// An open domain keeps the mode that it has.
void adopt_mode(const Domain& domain, const Hints& hints, fi_info& info) {
  if (has_mode_of(domain, info)) return;
  const int needed = mr_bits_of(domain.regions().mode());
  if ((needed & ~hints.domain.mr_mode) != 0 || hints.domain.mr_mode == mr_basic)
    unmet("the open domain has another mr_mode");
  info.domain_attr->mr_mode = needed | (info.domain_attr->mr_mode & FI_MR_HMEM);
}

// The open instances that the hints name. One that has been closed since names nothing.
struct Instances {
  explicit Instances(const Hints& hints)
      : domain(OpenObjects<Domain>::first([&](const Domain& open) { return &open == hints.domain.domain; })),
        fabric(OpenObjects<Fabric>::first([&](const Fabric& open) { return &open == hints.fabric.fabric; })) {
  }

  // By fi_fabric(3) and fi_domain(3), an answer names those or else the first that were opened.
  void report_in(const Nic& nic, fi_info& info) const {
    Domain* named = domain != nullptr ? domain : OpenObjects<Domain>::first([&](const Domain& open) {
      return open.nic().name() == nic.name() && (fabric == nullptr || &open.fabric() == fabric) &&
             has_mode_of(open, info);
    });
    info.domain_attr->domain = named;
    info.fabric_attr->fabric = domain != nullptr ? &domain->fabric() : fabric;
    if (info.fabric_attr->fabric == nullptr) info.fabric_attr->fabric = OpenObjects<Fabric>::first();
  }

  Domain* domain;
  Fabric* fabric;
};

void fill_in(const Candidate& candidate, AddressFormat format, fi_info& info) {
  const Route& route = candidate.route;
  info.fabric_attr->name = copy_text(candidate.fabric_name);
  info.domain_attr->name = copy_text(candidate.domain_name);
  if (candidate.nic.adapter) {
    info.caps |= FI_REMOTE_COMM;
    // MPICH deals its ranks over all entries that have a PCI address, whatever their fabric.
    info.nic = describe_nic(*candidate.nic.port, candidate.on_first_network);
  }
  info.domain_attr->caps = info.caps & domain_caps;
  info.addr_format = format.answer_for(route.source);
  format.store(route.source, info.src_addr, info.src_addrlen);
  if (route.destination) format.store(*route.destination, info.dest_addr, info.dest_addrlen);
}

}  // namespace

bool is_fabric_name(std::string_view name) noexcept {
  return name == provider_name || name.starts_with(other_fabric_prefix);
}

InfoPtr get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
                 const fi_info* given) {
  if ((flags & asked_by_utility_provider) != 0) return nullptr;
  const Hints hints(version, given);
  if (hints.fabric.name != nullptr && !is_fabric_name(hints.fabric.name)) {
    unmet(std::string("there is no fabric named ") + hints.fabric.name);
  }
  const Settings settings = read_settings();
  std::vector<InfoPtr> offers;
  for (const fi_ep_type type : {FI_EP_RDM, FI_EP_MSG}) {
    const bool may_serve = type == FI_EP_RDM || !hints.want_scalable_endpoints();
    if (hints.ep.type == type || (hints.ep.type == FI_EP_UNSPEC && may_serve))
      offers.push_back(match_attributes(hints, type, settings));
  }
  if (offers.empty()) unmet("ep_attr->type must be FI_EP_RDM or FI_EP_MSG");
  const Instances instances(hints);
  std::string name = hints.domain.name != nullptr ? hints.domain.name : "";
  if (instances.domain != nullptr) {
    name = instances.domain->nic().name();
    for (const InfoPtr& offer : offers) adopt_mode(*instances.domain, hints, *offer);
  }
  auto candidates = choose_nics(name, choose_route(node, service, flags, hints.info), settings);
  name_fabrics(candidates, hints.fabric.name);
  InfoPtr first;
  for (const InfoPtr& offer : std::views::reverse(offers)) {
    for (const Candidate& candidate : std::views::reverse(candidates)) {
      InfoPtr info = copy_info(offer.get());
      fill_in(candidate, AddressFormat(hints.info.addr_format), *info);
      instances.report_in(candidate.nic, *info);
      info->next = first.release();
      first = std::move(info);
    }
  }
  return first;
}

}  // namespace pinion
