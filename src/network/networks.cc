#include "network/networks.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "config/device_list.h"

namespace pinion {
namespace {

bool fits(const DeviceName& name, const std::string& text) {
  return !name.subnet && !text.empty() && fnmatch(name.text.c_str(), text.c_str(), FNM_CASEFOLD) == 0;
}

bool names_whole(const DeviceName& name, const Port& port) {
  // An interface without an address still stands for its port.
  return fits(name, port.device) || fits(name, port.name()) ||
         (port.interfaces.empty() && fits(name, port.interface));
}

bool names(const DeviceName& name, const Port& port, const Interface& interface) {
  if (name.subnet) return name.subnet->contains(interface.address);
  return names_whole(name, port) || fits(name, interface.name) || fits(name, without_label(interface.name));
}

bool names_any_of(const DeviceName& name, const Port& port) {
  return names_whole(name, port) ||
         std::ranges::any_of(port.interfaces, [&](const Interface& each) { return names(name, port, each); });
}

// Applies FI_PINION_DEVICE.
class Filter {
 public:
  explicit Filter(const std::string& setting) {
    for (DeviceName& name : parse_device_list(setting).value_or(DeviceList{}))
      (name.excluded ? excluded_ : wanted_).push_back(std::move(name));
  }

  [[nodiscard]] const DeviceList& wanted() const noexcept { return wanted_; }

  // Of the first name that asks for it.
  [[nodiscard]] size_t place_of(const Port& port, const Interface& interface) const {
    return static_cast<size_t>(
        std::ranges::find_if(wanted_, [&](const DeviceName& name) { return names(name, port, interface); }) -
        wanted_.begin());
  }

  // Takes away the interfaces that it does not allow, and says whether it allows the port.
  bool narrow(Port& port) const {
    const auto is_whole = [&](const DeviceName& name) { return names_whole(name, port); };
    if (port.interfaces.empty())
      return std::ranges::none_of(excluded_, is_whole) &&
             (wanted_.empty() || std::ranges::any_of(wanted_, is_whole));
    const Port whole = port;
    std::erase_if(port.interfaces, [&](const Interface& each) {
      return std::ranges::any_of(excluded_,
                                 [&](const DeviceName& name) { return names(name, whole, each); }) ||
             (!wanted_.empty() && place_of(whole, each) == wanted_.size());
    });
    return !port.interfaces.empty();
  }

 private:
  DeviceList wanted_;
  DeviceList excluded_;
};

Address first_address_of(const Subnet& subnet) noexcept {
  Address first{.ip = subnet.address.ip, .family = subnet.address.family};
  for (size_t bit = subnet.prefix_bits; bit < 8 * first.ip.size(); ++bit)
    first.ip[bit / 8] &= static_cast<uint8_t>(~(0x80U >> bit % 8));
  return first;
}

// Every link has the same link-local subnet.
bool share_subnet(const Interface& a, const Interface& b) noexcept {
  return !a.address.is_link_local() && subnet_of(a).contains(b.address) && subnet_of(b).contains(a.address);
}

// Of one address of one port; the lowest wins. It has nothing that differs between the ranks of a node, and
// between like nodes only what makes no difference.
struct Rank {
  bool lacks_source;
  bool link_local;
  size_t place;
  bool ethernet;
  uint64_t slowness;
  uint16_t family;
  std::array<uint8_t, 16> subnet;

  auto operator<=>(const Rank&) const = default;
};

const char* why_above(const Rank& own, const std::optional<Rank>& next, bool named) {
  if (!own.lacks_source) return "it has the address that the program needs";
  if (named) return "FI_PINION_DEVICE names it";
  if (!next) return "it is the only one";
  if (own.link_local != next->link_local) return "the others have only link-local addresses";
  if (own.ethernet != next->ethernet) return "InfiniBand comes before Ethernet";
  if (own.slowness != next->slowness) return "it has the highest rate";
  return own.link_local ? "its name comes first" : "it has the lowest subnet among equals";
}

class Grouping {
 public:
  Grouping(const Filter& filter, const std::optional<Address>& source, const RouteTest& has_route)
      : filter_(filter), source_(source), has_route_(has_route) {}

  // `ports` are usable.
  [[nodiscard]] std::vector<Network> networks_of(std::vector<Port> ports) const {
    for (Port& port : ports) {
      const Port unsorted = port;
      std::ranges::stable_sort(port.interfaces, {},
                               [&](const Interface& each) { return rank_of(unsorted, each); });
    }
    std::ranges::stable_sort(ports, {}, [this](const Port& port) { return rank_of(port); });
    std::vector<Network> networks;
    while (!ports.empty()) {
      const Port lead = ports.front();
      Network& network = networks.emplace_back();
      std::vector<Port> rest;
      for (Port& port : ports) {
        const bool is_rail = network.rails.empty() || join(lead, port);
        (is_rail ? network.rails : rest).push_back(std::move(port));
      }
      ports = std::move(rest);
      network.subnet = subnet_of(std::ranges::min(network.rails, {}, [](const Port& rail) {
                                   return first_address_of(subnet_of(rail.interfaces.front()));
                                 }).interfaces.front());
      network.reason =
          why_above(rank_of(lead), ports.empty() ? std::nullopt : std::optional(rank_of(ports[0])),
                    !filter_.wanted().empty());
      std::ranges::stable_sort(network.rails, {}, [](const Port& rail) {
        return std::pair(UINT64_MAX - rail.bits_per_second, rail.distance);
      });
    }
    return networks;
  }

 private:
  [[nodiscard]] Rank rank_of(const Port& port, const Interface& interface) const {
    return {!source_ || !source_->same_ip(interface.address),
            interface.address.is_link_local(),
            filter_.place_of(port, interface),
            !port.infiniband,
            UINT64_MAX - port.bits_per_second,
            interface.address.family,
            first_address_of(subnet_of(interface)).ip};
  }
  [[nodiscard]] Rank rank_of(const Port& port) const { return rank_of(port, port.interfaces.front()); }

  // Whether `port` reaches the peers of `lead`. If so, the interface by which it does becomes its first.
  bool join(const Port& lead, Port& port) const {
    const Interface& own = lead.interfaces.front();
    const auto join_by = [&port](const auto& reaches) {
      const auto found = std::ranges::find_if(port.interfaces, reaches);
      if (found == port.interfaces.end()) return false;
      std::rotate(port.interfaces.begin(), found, found + 1);
      return true;
    };
    if (port.infiniband != lead.infiniband) return false;
    if (join_by([&](const Interface& each) { return share_subnet(own, each); })) return true;
    if (!filter_.wanted().empty())
      return port.interfaces.front().address.is_link_local() == own.address.is_link_local();
    // A slower port behind a router is more likely for management than a rail.
    return port.bits_per_second == lead.bits_per_second && !own.address.is_link_local() &&
           join_by([&](const Interface& each) {
             return !each.address.is_link_local() && has_route_(own, each) && has_route_(each, own);
           });
  }

  const Filter& filter_;
  const std::optional<Address>& source_;
  const RouteTest& has_route_;
};

}  // namespace

std::string Network::subnet_text() const {
  return fmt::format("{}/{}", first_address_of(subnet).ip_text(), subnet.prefix_bits);
}

std::string Network::rails_text() const {
  std::string text;
  for (const Port& rail : rails) text += (text.empty() ? "" : ", ") + rail.name();
  return text;
}

std::optional<std::string> NetworkChoice::faster_port_than(const Network& network) const {
  if (named) return std::nullopt;
  const Port& used = network.rails.front();
  const Port* fastest = &used;
  const auto consider = [&fastest](const Port& port) {
    if (port.bits_per_second > fastest->bits_per_second) fastest = &port;
  };
  for (const Network& other : networks) consider(other.rails.front());
  for (const Port& port : unusable) consider(port);
  if (fastest == &used) return std::nullopt;
  return fmt::format("{} ({}, {}) is used, although {} ({}, {}) is faster{}", used.name(), used.kind(),
                     used.rate_text(), fastest->name(), fastest->kind(), fastest->rate_text(),
                     fastest->problem.empty() ? "" : ": that one " + fastest->problem);
}

NetworkChoice choose_networks(std::vector<Port> ports, const std::string& setting,
                              const std::optional<Address>& source, const RouteTest& has_route) {
  const Filter filter(setting);
  NetworkChoice choice{.named = !filter.wanted().empty()};
  for (const DeviceName& name : filter.wanted()) {
    if (std::ranges::none_of(ports, [&](const Port& port) { return names_any_of(name, port); }))
      choice.unknown_names.push_back(name.text);
  }
  std::vector<Port> usable;
  for (Port& port : ports) {
    if (filter.narrow(port))
      (port.fault == PortFault::none ? usable : choice.unusable).push_back(std::move(port));
  }
  choice.networks = Grouping(filter, source, has_route).networks_of(std::move(usable));
  return choice;
}

}  // namespace pinion
