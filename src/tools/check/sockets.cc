#include "tools/check/sockets.h"

#include <netdb.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>

#include "base/address.h"
#include "base/error.h"
#include "base/os/system.h"
#include "tools/files.h"

namespace pinion::check {
namespace {

// So that an invitation fits in a value of PMI.
constexpr size_t max_hosts = 16;

std::vector<Address> resolve(const HostAndPort& place) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(place.host.c_str(), place.port.empty() ? "0" : place.port.c_str(), &hints, &first);
  if (error != 0) throw Error(EHOSTUNREACH, "cannot find " + place.host + ": " + gai_strerror(error));
  std::vector<Address> addresses;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    if (const auto address = Address::from_sockaddr(each->ai_addr, each->ai_addrlen))
      addresses.push_back(*address);
  }
  freeaddrinfo(first);
  return addresses;
}

void set_option(const FileDescriptor& socket, int level, int name, const auto& value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

FileDescriptor try_to_listen(const Address& address) {
  FileDescriptor listener(socket(address.family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.family == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const sockaddr_storage name = address.to_sockaddr();
  const bool listening =
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&name), address.sockaddr_bytes()) == 0 &&
      listen(listener.get(), SOMAXCONN) == 0;
  return listening ? std::move(listener) : FileDescriptor();
}

}  // namespace

HostAndPort parse_host_and_port(const std::string& text) {
  HostAndPort place{text, ""};
  const size_t colon = text.rfind(':');
  if (text.find_first_not_of("0123456789") == std::string::npos) {
    place = {"", text};
  } else if (colon != std::string::npos && (text.find(':') == colon || text[colon - 1] == ']')) {
    place = {text.substr(0, colon), text.substr(colon + 1)};
  }
  if (place.host.starts_with('[') && place.host.ends_with(']'))
    place.host = place.host.substr(1, place.host.size() - 2);
  if (!place.port.empty() && (place.port.find_first_not_of("0123456789") != std::string::npos ||
                              first_number(place.port).value_or(UINT64_MAX) > UINT16_MAX)) {
    throw Error(EINVAL, "'" + place.port + "' is not a port number");
  }
  return place;
}

FileDescriptor listen_on(const HostAndPort& place, Invitation& invitation) {
  const auto port = static_cast<uint16_t>(first_number(place.port).value_or(0));
  const std::vector<Address> choices =
      place.host.empty()
          ? std::vector<Address>{{.port = port, .family = AF_INET6}, {.port = port, .family = AF_INET}}
          : resolve(place);
  FileDescriptor listener;
  for (const Address& address : choices) {
    if (!listener) listener = try_to_listen(address);
  }
  sockaddr_storage name{};
  socklen_t length = sizeof name;
  if (!listener || getsockname(listener.get(), reinterpret_cast<sockaddr*>(&name), &length) != 0)
    cannot("listen on " + place.host + ":" + std::to_string(port));
  const Address bound = Address::from_sockaddr(&name, length).value_or(Address{});
  invitation.port = std::to_string(bound.port);
  invitation.hosts = {bound.is_wildcard() ? host_name() : bound.ip_text()};
  for (const Interface& interface : node_interfaces()) {
    const Address& own = interface.address;
    if (bound.is_wildcard() && !own.is_loopback() && !own.is_link_local() &&
        invitation.hosts.size() < max_hosts)
      invitation.hosts.push_back(own.ip_text());
  }
  return listener;
}

// The name comes first, since it usually leads over the management network, which is not under test. An
// address that this node has too, such as that of a bridge for containers, comes last.
std::vector<std::string> hosts_to_try(const Invitation& invitation) {
  std::vector<std::string> hosts = invitation.hosts;
  std::stable_partition(hosts.begin() + 1, hosts.end(), [](const std::string& host) {
    return std::ranges::none_of(node_interfaces(),
                                [&](const Interface& own) { return own.address.ip_text() == host; });
  });
  if (hosts[0] == host_name()) hosts.insert(hosts.begin(), "127.0.0.1");
  return hosts;
}

FileDescriptor connect_to(const HostAndPort& place) {
  for (const Address& address : resolve(place)) {
    FileDescriptor caller(socket(address.family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    set_option(caller, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 3});
    set_option(caller, IPPROTO_TCP, TCP_NODELAY, 1);
    const sockaddr_storage name = address.to_sockaddr();
    if (connect(caller.get(), reinterpret_cast<const sockaddr*>(&name), address.sockaddr_bytes()) == 0)
      return caller;
    if (errno == EINPROGRESS) errno = ETIMEDOUT;
  }
  cannot("connect to " + place.host + ", port " + place.port);
}

}  // namespace pinion::check
