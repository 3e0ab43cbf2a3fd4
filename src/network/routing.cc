#include "network/routing.h"

#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <net/if.h>

#include <array>
#include <cstring>

#include "base/os/file_descriptor.h"
#include "network/ports.h"

namespace pinion {
namespace {

struct RouteMessage {
  nlmsghdr header;
  rtmsg route;
  std::array<char, 1024> attributes;

  void append(uint16_t type, const void* data, size_t length) {
    const rtattr head{static_cast<uint16_t>(RTA_LENGTH(length)), type};
    char* end = attributes.data() + (header.nlmsg_len - NLMSG_LENGTH(sizeof route));
    std::memcpy(end, &head, sizeof head);
    std::memcpy(end + sizeof head, data, length);
    header.nlmsg_len += RTA_SPACE(length);
  }
};

size_t ip_bytes(const Address& address) noexcept { return address.family == AF_INET ? 4 : 16; }

}  // namespace

std::optional<Address> source_of_route_to(const Address& destination) {
  const FileDescriptor probe(socket(destination.family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage = destination.to_sockaddr();
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = destination.sockaddr_bytes();
  if (connect(probe.get(), address, length) != 0 || getsockname(probe.get(), address, &length) != 0)
    return std::nullopt;
  return Address::from_sockaddr(address, length);
}

bool has_route_between(const Interface& from, const Interface& to) {
  const uint32_t index = if_nametoindex(without_label(from.name).c_str());
  if (index == 0 || from.address.family != to.address.family) return false;
  const size_t bytes = ip_bytes(to.address);
  Address neighbour = to.address;
  neighbour.ip[bytes - 1] ^= 1;
  const auto bits = static_cast<uint8_t>(8 * bytes);
  RouteMessage message{.header = {.nlmsg_len = NLMSG_LENGTH(sizeof(rtmsg)),
                                  .nlmsg_type = RTM_GETROUTE,
                                  .nlmsg_flags = NLM_F_REQUEST},
                       .route = {.rtm_family = static_cast<uint8_t>(to.address.family),
                                 .rtm_dst_len = bits,
                                 .rtm_src_len = bits,
                                 .rtm_flags = RTM_F_FIB_MATCH}};
  message.append(RTA_DST, neighbour.ip.data(), bytes);
  message.append(RTA_SRC, from.address.ip.data(), bytes);
  message.append(RTA_OIF, &index, sizeof index);
  const FileDescriptor kernel(socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE));
  // The kernel has answered when send returns.
  return send(kernel.get(), &message, message.header.nlmsg_len, 0) > 0 &&
         recv(kernel.get(), &message, sizeof message, MSG_DONTWAIT) > 0 &&
         message.header.nlmsg_type == RTM_NEWROUTE && message.route.rtm_type == RTN_UNICAST &&
         message.route.rtm_dst_len != 0;
}

}  // namespace pinion
