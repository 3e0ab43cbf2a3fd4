// Which endpoint of this node an address reaches.
#include "base/error.h"
#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

Address second_loopback(uint16_t port) { return {.ip = {127, 0, 0, 2}, .port = port, .family = AF_INET}; }

Channel& dial(Endpoint& from, const Address& to) {
  from.channels.clear();  // the fixture lists them by port
  EXPECT_NE(from.link->connect(to), nullptr);
  EXPECT_TRUE(from.until([&] { return !from.channels.empty(); }));
  return *from.channels.at(to.port);
}

TEST(Names, TwoAddressesHoldOnePortAndGetTheirOwnPackets) {
  Endpoint first;
  Endpoint second(second_loopback(first.port()));
  Endpoint client;
  Channel& to_first = dial(client, loopback(first.port()));
  Channel& to_second = dial(client, second_loopback(first.port()));
  client.send(to_first, pattern(8, 1));
  client.send(to_second, pattern(8, 2));
  EXPECT_EQ(first.receive(), pattern(8, 1));
  EXPECT_EQ(second.receive(), pattern(8, 2));
  EXPECT_TRUE(client.closed.empty());
}

TEST(Names, EndpointsOnOnePortMayDialEachOtherAtOnce) {
  Endpoint first;
  Endpoint second(second_loopback(first.port()));
  Channel* out = first.link->connect(second_loopback(first.port()));
  Channel* back = second.link->connect(loopback(first.port()));
  ASSERT_TRUE(out != nullptr && back != nullptr);
  ASSERT_TRUE(first.until([&] {
    second.progress();
    return first.opened == 1 && second.opened == 1;
  }));
  first.send(*out, pattern(8, 1));
  EXPECT_EQ(second.receive(), pattern(8, 1));
}

TEST(Names, AnAddressThatNobodyHoldsDoesNotReachAnotherOnItsPort) {
  const Endpoint bystander;
  Endpoint client;
  ASSERT_NE(client.link->connect(second_loopback(bystander.port())), nullptr);
  ASSERT_TRUE(client.until([&] { return !client.closed.empty(); }));
  EXPECT_EQ(client.closed[0].error, FI_ECONNREFUSED);
}

TEST(Names, EveryDefaultAddressIsReachedAsLocalhostAndHoldsItsPortThere) {
  for (const Address& name : default_addresses()) {
    Endpoint server(name);
    Endpoint client;
    client.send(client.connect(server.port()), pattern(8, 1));
    EXPECT_EQ(server.receive(), pattern(8, 1)) << name.text();
    EXPECT_THROW(Endpoint(LinkKind::local, server.port()), Error) << name.text();
  }
}

}  // namespace
}  // namespace pinion::test
