// An endpoint's name: an IPv4 or IPv6 address and a port.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace pinion {

struct Address {
  std::array<uint8_t, 16> ip{};  // network order; IPv4 uses the first four bytes
  uint16_t port = 0;             // host order
  uint16_t family = AF_UNSPEC;
  uint32_t scope = 0;  // of a link-local IPv6 address
  // Tells apart the FI_EP_MSG connections that share a port; 0 for anything else. The two ends of one have
  // numbers that differ in the lowest bit, so a port can be connected to itself.
  uint32_t connection = 0;

  // `data` may be unaligned. Empty unless it holds a whole sockaddr_in or sockaddr_in6.
  static std::optional<Address> from_sockaddr(const void* data, size_t length) noexcept;
  [[nodiscard]] sockaddr_storage to_sockaddr() const noexcept;
  [[nodiscard]] socklen_t sockaddr_bytes() const noexcept;
  [[nodiscard]] std::string ip_text() const;
  [[nodiscard]] std::string text() const;  // "10.0.0.1:47000" or "[fd00::1]:47000"

  [[nodiscard]] bool is_wildcard() const noexcept;
  [[nodiscard]] bool is_loopback() const noexcept;
  [[nodiscard]] bool is_link_local() const noexcept;
  [[nodiscard]] bool same_ip(const Address& other) const noexcept {
    return family == other.family && ip == other.ip;
  }
  [[nodiscard]] bool is_on_this_node() const noexcept;
  // What tables of peers are keyed by. The default addresses of this node, with one port, have one identity.
  // Every other address names an endpoint of its own.
  [[nodiscard]] Address identity() const noexcept;
  // The name by which `peer` knows this port.
  [[nodiscard]] Address facing(const Address& peer) const noexcept {
    return {ip, port, family, scope, peer.connection != 0 ? peer.connection ^ 1 : 0};
  }

  friend auto operator<=>(const Address&, const Address&) = default;
};

// The addresses that an endpoint may get when it asks for none, and those that mean "this host": loopback,
// and the first address of each family on the node and on its RDMA adapters. An endpoint on one of them
// answers to them all, so that a program can dial localhost. Read once, since identities must not change.
std::span<const Address> default_addresses() noexcept;

// An order on which all nodes agree: when two endpoints dial each other, the lower one's dial wins.
bool is_lower(const Address& a, const Address& b) noexcept;

inline constexpr Address localhost{.ip = {127, 0, 0, 1}, .family = AF_INET};
inline constexpr Address localhost6{.ip = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1},
                                    .family = AF_INET6};

struct AddressHash {
  size_t operator()(const Address& address) const noexcept;
};

struct Interface {
  std::string name;
  Address address;  // port 0
  uint8_t prefix_bits = 0;

  friend bool operator==(const Interface&, const Interface&) = default;
};

// The addresses of interfaces that are up now: routable ones first, loopback last.
const std::vector<Interface>& node_interfaces();
// Whether one of them has that IP address.
bool is_address_up(const Address& address);

}  // namespace pinion
