#include "base/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <boost/container/static_vector.hpp>
#include <chrono>
#include <cstring>
#include <memory>
#include <string_view>
#include <tuple>

#include "base/error.h"

namespace pinion {
namespace {

uint8_t prefix_bits_of(const sockaddr* netmask) noexcept {
  const Address mask = Address::from_sockaddr(netmask, sizeof(sockaddr_in6)).value_or(Address{});
  int bits = 0;
  for (const uint8_t byte : mask.ip) bits += std::popcount(byte);
  return static_cast<uint8_t>(bits);
}

std::vector<Interface> read_interfaces() {
  std::vector<Interface> found;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return found;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (auto address = Address::from_sockaddr(entry->ifa_addr, sizeof(sockaddr_in6))) {
      found.push_back({entry->ifa_name, *address, prefix_bits_of(entry->ifa_netmask)});
    }
  }
  std::ranges::stable_sort(found, {}, [](const Interface& interface) {
    if (interface.address.is_loopback()) return 2;
    return interface.address.is_link_local() ? 1 : 0;
  });
  return found;
}

// Reads the interfaces, unless the last reading is younger than `age`. Each distinct reading is kept for
// ever, so readers need no lock, and libfabric may call the provider after static destructors have run.
const std::vector<Interface>& recent_interfaces(std::chrono::milliseconds age) {
  using Clock = std::chrono::steady_clock;
  struct Reading {
    std::vector<Interface> interfaces;
    const Reading* earlier;
  };
  static std::atomic<const Reading*> latest{nullptr};
  static std::atomic<Clock::time_point> read_at{Clock::time_point{}};
  const Reading* last = latest;
  if (last != nullptr && Clock::now() - read_at.load() < age) return last->interfaces;
  std::vector<Interface> interfaces = read_interfaces();
  read_at = Clock::now();
  if (last != nullptr && last->interfaces == interfaces) return last->interfaces;
  auto* reading = new Reading{std::move(interfaces), last};
  while (!latest.compare_exchange_weak(reading->earlier, reading)) continue;
  return reading->interfaces;
}

using DefaultAddresses = boost::container::static_vector<Address, 7>;

bool has_adapter(const Interface& interface) {
  return access(("/sys/class/net/" + interface.name + "/device/infiniband").c_str(), F_OK) == 0;
}

void add_defaults(const std::vector<Interface>& interfaces, DefaultAddresses& defaults) {
  for (const uint16_t family : {AF_INET, AF_INET6}) {
    for (const bool on_adapter : {false, true}) {
      const auto first = std::ranges::find_if(interfaces, [&](const Interface& each) {
        return each.address.family == family && (!on_adapter || has_adapter(each));
      });
      if (first == interfaces.end()) continue;
      const Address ip{.ip = first->address.ip, .family = family};
      if (std::ranges::find(defaults, ip) == defaults.end()) defaults.push_back(ip);
    }
  }
}

DefaultAddresses find_defaults() noexcept {
  DefaultAddresses defaults;
  defaults.push_back(localhost);
  defaults.push_back(localhost6);
  defaults.push_back({.ip = {127, 0, 1, 1}, .family = AF_INET});  // Debian's for the host's own name
  // Without memory, the others are reached by their own address only.
  try_allocating([&] { add_defaults(read_interfaces(), defaults); });
  return defaults;
}

}  // namespace

std::span<const Address> default_addresses() noexcept {
  static const DefaultAddresses defaults = find_defaults();
  return {defaults.data(), defaults.size()};
}

bool is_lower(const Address& a, const Address& b) noexcept {
  return std::tie(a.family, a.ip, a.port, a.connection) < std::tie(b.family, b.ip, b.port, b.connection);
}

const std::vector<Interface>& node_interfaces() { return recent_interfaces({}); }

std::optional<Address> Address::from_sockaddr(const void* data, size_t length) noexcept {
  if (data == nullptr || length < sizeof(sockaddr_in)) return std::nullopt;
  Address address;
  std::memcpy(&address.family, data, sizeof address.family);
  if (address.family == AF_INET) {
    sockaddr_in v4{};
    std::memcpy(&v4, data, sizeof v4);
    std::memcpy(address.ip.data(), &v4.sin_addr, sizeof v4.sin_addr);
    address.port = ntohs(v4.sin_port);
    return address;
  }
  if (address.family != AF_INET6 || length < sizeof(sockaddr_in6)) return std::nullopt;
  sockaddr_in6 v6{};
  std::memcpy(&v6, data, sizeof v6);
  std::memcpy(address.ip.data(), &v6.sin6_addr, sizeof v6.sin6_addr);
  address.port = ntohs(v6.sin6_port);
  address.scope = v6.sin6_scope_id;
  return address;
}

sockaddr_storage Address::to_sockaddr() const noexcept {
  sockaddr_storage storage{};
  if (family == AF_INET6) {
    sockaddr_in6 v6{.sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_scope_id = scope};
    std::memcpy(&v6.sin6_addr, ip.data(), sizeof v6.sin6_addr);
    std::memcpy(&storage, &v6, sizeof v6);
  } else {
    sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(port)};
    std::memcpy(&v4.sin_addr, ip.data(), sizeof v4.sin_addr);
    std::memcpy(&storage, &v4, sizeof v4);
  }
  return storage;
}

socklen_t Address::sockaddr_bytes() const noexcept {
  return family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
}

std::string Address::ip_text() const {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  return inet_ntop(family, ip.data(), buffer.data(), buffer.size()) != nullptr ? buffer.data() : "unknown";
}

std::string Address::text() const {
  return (family == AF_INET6 ? "[" + ip_text() + "]:" : ip_text() + ":") + std::to_string(port);
}

bool Address::is_wildcard() const noexcept { return ip == decltype(ip){}; }

bool Address::is_loopback() const noexcept {
  if (family == AF_INET) return ip[0] == 127;
  return ip == localhost6.ip;
}

bool Address::is_link_local() const noexcept {
  if (family == AF_INET) return ip[0] == 169 && ip[1] == 254;
  return ip[0] == 0xfe && (ip[1] & 0xc0) == 0x80;
}

bool Address::is_on_this_node() const noexcept {
  if (is_wildcard() || is_loopback()) return true;
  try {
    // A job that dials thousands of nodes must not read the interfaces for each.
    return std::ranges::any_of(recent_interfaces(std::chrono::milliseconds(100)),
                               [this](const Interface& own) { return same_ip(own.address); });
  } catch (const std::bad_alloc&) {
    return false;
  }
}

Address Address::identity() const noexcept {
  const bool is_default =
      is_wildcard() ||
      std::ranges::any_of(default_addresses(), [this](const Address& own) { return same_ip(own); });
  const Address& host = is_default ? localhost : *this;
  return {.ip = host.ip, .port = port, .family = host.family, .connection = connection};
}

size_t AddressHash::operator()(const Address& address) const noexcept {
  static_assert(std::has_unique_object_representations_v<Address>);
  return std::hash<std::string_view>{}({reinterpret_cast<const char*>(&address), sizeof address});
}

bool is_address_up(const Address& address) {
  return std::ranges::any_of(read_interfaces(),
                             [&](const Interface& own) { return own.address.same_ip(address); });
}

}  // namespace pinion
