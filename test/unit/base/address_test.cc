// Addresses: their forms, their text and their identity.
#include "base/address.h"

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

namespace pinion::test {
namespace {

Address parsed(const char* ip, uint16_t port = 0) {
  Address address{.port = port, .family = static_cast<uint16_t>(std::strchr(ip, ':') ? AF_INET6 : AF_INET)};
  EXPECT_EQ(inet_pton(address.family, ip, address.ip.data()), 1);
  return address;
}

TEST(Address, SurvivesAnUnalignedSockaddr) {
  Address scoped = parsed("fe80::1", 65535);
  scoped.scope = 3;
  for (const Address& address : {parsed("192.0.2.7", 4700), parsed("2001:db8::1", 1), scoped}) {
    const sockaddr_storage storage = address.to_sockaddr();
    std::array<char, sizeof storage + 1> bytes{};
    std::memcpy(&bytes[1], &storage, sizeof storage);
    EXPECT_EQ(Address::from_sockaddr(&bytes[1], address.sockaddr_bytes()), address);
    EXPECT_FALSE(Address::from_sockaddr(&bytes[1], address.sockaddr_bytes() - 1));
  }
}

TEST(Address, OtherFamiliesAreRefused) {
  const sockaddr_storage local{.ss_family = AF_UNIX};
  EXPECT_FALSE(Address::from_sockaddr(&local, sizeof local));
  EXPECT_FALSE(Address::from_sockaddr(nullptr, sizeof local));
}

TEST(Address, ReadsAsPeopleWriteIt) {
  EXPECT_EQ(parsed("192.0.2.7", 4700).text(), "192.0.2.7:4700");
  EXPECT_EQ(parsed("2001:db8::1", 80).text(), "[2001:db8::1]:80");
  EXPECT_EQ(Address{}.ip_text(), "unknown");
}

TEST(Address, KnowsItsKind) {
  EXPECT_TRUE(parsed("127.9.9.9").is_loopback());
  EXPECT_TRUE(parsed("::1").is_loopback());
  EXPECT_FALSE(parsed("7f00::").is_loopback());
  EXPECT_TRUE(parsed("169.254.0.1").is_link_local());
  EXPECT_TRUE(parsed("febf::1").is_link_local());
  EXPECT_FALSE(parsed("fec0::1").is_link_local());
  EXPECT_TRUE(parsed("::").is_wildcard());
  EXPECT_FALSE(parsed("1.0.0.0").same_ip(parsed("100::")));
}

TEST(Address, ThisNodesDefaultAddressesAreOnePeerAndOthersTheirOwn) {
  const Address own = parsed("127.0.0.1", 9).identity();
  EXPECT_EQ(parsed("::1", 9).identity(), own);
  EXPECT_EQ(parsed("0.0.0.0", 9).identity(), own);
  for (Address address : default_addresses()) {
    address.port = 9;
    EXPECT_EQ(address.identity(), own) << address.text();
    EXPECT_EQ(AddressHash{}(address.identity()), AddressHash{}(own));
  }
  EXPECT_NE(parsed("127.0.0.2", 9).identity(), own);
  EXPECT_NE(parsed("127.0.0.1", 10).identity(), own);
  EXPECT_NE(parsed("2001:db8::dead", 9).identity(), own);
}

TEST(Address, LoopbackInterfacesComeLast) {
  EXPECT_TRUE(std::ranges::is_sorted(
      node_interfaces(), {}, [](const Interface& interface) { return interface.address.is_loopback(); }));
}

}  // namespace
}  // namespace pinion::test
