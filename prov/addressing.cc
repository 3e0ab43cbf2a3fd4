#include "prov/addressing.h"

#include <netdb.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "base/os/system.h"
#include "observe/trace.h"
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

// Splits the form that fi_av_straddr writes: fi_sockaddr_in://10.0.0.1:47000 or
// fi_sockaddr_in6://[::1]:47000.
bool split_uri(std::string_view text, std::string& node, std::string& service) {
  const size_t scheme_end = text.find("://");
  if (!text.starts_with("fi_sockaddr") || scheme_end == std::string_view::npos) return false;
  text.remove_prefix(scheme_end + 3);
  const bool bracketed = text.starts_with('[');
  const size_t node_end = std::min(text.find(bracketed ? ']' : ':'), text.size());
  node = bracketed ? text.substr(1, node_end - 1) : text.substr(0, node_end);
  const size_t colon = text.find(':', node_end);
  if (colon != std::string_view::npos) service = text.substr(colon + 1);
  return true;
}

// getaddrinfo takes any number, and cuts it to 16 bits.
bool port_overflows(const std::string& service) {
  char* end = nullptr;
  return std::strtoull(service.c_str(), &end, 10) > UINT16_MAX && *end == '\0';
}

}  // namespace

std::string Site::name() const {
  if (!adapter) return "local";
  return adapter->port == 1 ? adapter->device : adapter->device + ":" + std::to_string(adapter->port);
}

std::optional<Address> Site::place(const Address& wanted, const Settings& settings) const {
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

std::vector<Site> list_sites(const Settings& settings) {
  std::vector<Site> sites;
  if (settings.link != LinkChoice::local) {
    for (Adapter& adapter : list_adapters(settings)) sites.push_back({std::move(adapter)});
  }
  if (settings.link != LinkChoice::verbs) sites.emplace_back();
  if (sites.empty()) {
    throw Error(FI_ENODATA, "FI_PINION_LINK=verbs, but " + host_name() +
                                " has no active RDMA port with an IP address (see `pinion doctor`)");
  }
  return sites;
}

Site site_of(const fi_info& info, const Settings& settings) {
  std::vector<Site> sites = list_sites(settings);
  const char* name = info.domain_attr != nullptr ? info.domain_attr->name : nullptr;
  if (name == nullptr) return sites.front();
  const auto site = std::ranges::find(sites, name, &Site::name);
  if (site == sites.end()) throw Refusal(FI_EINVAL, std::string("there is no domain named ") + name);
  return *site;
}

OpenSite::OpenSite(Site site, const Settings& settings) : site_(std::move(site)), settings_(settings) {
  if (!settings.trace_path.empty()) start_trace(settings.trace_path);
  if (site_.adapter) verbs_ = VerbsDomain::open(*site_.adapter, settings);
}

OpenSite::~OpenSite() {
  if (verbs_ && settings_.stats) print_summary(verbs_->cache().stats());
}

LinkSet OpenSite::open_links(const Address& wanted) const {
  if (const auto name = site_.place(wanted, settings_))
    return pinion::open_links(*name, verbs_.get(), settings_);
  const auto name = settings_.link == LinkChoice::verbs ? std::nullopt : Site{}.place(wanted, settings_);
  if (!name)
    throw Refusal(FI_EADDRNOTAVAIL, wanted.ip_text() + " is not an address of domain " + site_.name());
  PINION_INFO("{} is not an address of {}: the endpoint serves this node only", name->ip_text(),
              site_.name());
  return pinion::open_links(*name, nullptr, settings_);
}

uint16_t family_of(uint32_t address_format) noexcept {
  if (address_format == FI_SOCKADDR_IN) return AF_INET;
  return address_format == FI_SOCKADDR_IN6 ? AF_INET6 : AF_UNSPEC;
}

Address source_of(const fi_info& info) {
  if (info.src_addr == nullptr) return {.family = family_of(info.addr_format)};
  const auto source = Address::from_sockaddr(info.src_addr, info.src_addrlen);
  if (!source) throw Refusal(FI_EINVAL, "src_addr is not a whole IPv4 or IPv6 socket address");
  return *source;
}

std::optional<Address> read_address(const void* data) noexcept {
  return Address::from_sockaddr(data, sizeof(sockaddr_in6));
}

Address resolve(const char* node, const char* service, uint16_t family, bool numeric) {
  std::string host = node != nullptr ? node : "";
  std::string port = service != nullptr && *service != '\0' ? service : "0";
  if (node != nullptr) split_uri(node, host, port);
  const addrinfo hints{.ai_flags = AI_PASSIVE | (numeric ? AI_NUMERICHOST : 0),
                       .ai_family = family,
                       .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int failure = port_overflows(port)
                          ? EAI_SERVICE
                          : getaddrinfo(host.empty() ? nullptr : host.c_str(), port.c_str(), &hints, &first);
  if (failure != 0) {
    throw Refusal(FI_ENODATA,
                  "cannot resolve node '" + host + "', service '" + port + "': " + gai_strerror(failure));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  const addrinfo* best = first;
  while (best != nullptr && best->ai_family != AF_INET) best = best->ai_next;
  if (best == nullptr) best = first;
  Address address = Address::from_sockaddr(best->ai_addr, best->ai_addrlen).value_or(Address{});
  if (host.empty()) address.family = family;
  return address;
}

int copy_address(const Address& address, void* into, size_t* length) noexcept {
  if (length == nullptr || (into == nullptr && *length != 0)) return -FI_EINVAL;
  const sockaddr_storage storage = address.to_sockaddr();
  const size_t room = std::exchange(*length, address.sockaddr_bytes());
  if (room != 0) std::memcpy(into, &storage, std::min(room, *length));
  return room < *length ? -FI_ETOOSMALL : 0;
}

void store_address(const Address& address, void*& field, size_t& length) {
  void* copy = std::malloc(address.sockaddr_bytes());
  if (copy == nullptr) throw std::bad_alloc();
  std::free(std::exchange(field, copy));
  length = address.sockaddr_bytes();
  copy_address(address, field, &length);
}

}  // namespace pinion
