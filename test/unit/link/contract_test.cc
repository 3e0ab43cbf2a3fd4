// What link.h promises, on the self and the local link alike.
#include <rdma/fi_errno.h>

#include <random>

#include "base/error.h"
#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

class LinkContract : public ::testing::TestWithParam<LinkKind> {
 protected:
  void SetUp() override {
    out = &sender.connect(receiver.port());
    in = &receiver.accept();
  }

  Endpoint sender{GetParam()};
  std::unique_ptr<Endpoint> other = GetParam() == LinkKind::self ? nullptr : std::make_unique<Endpoint>();
  Endpoint& receiver = other ? *other : sender;
  Channel* out = nullptr;
  Channel* in = nullptr;
};

TEST_P(LinkContract, PacketsOfEverySizeArriveInOrder) {
  std::mt19937 random(1);
  std::deque<Bytes> sent;
  for (uint32_t count = 0; count < 5000 || !sent.empty();) {
    for (uint32_t burst = random() % 300; burst > 0 && count < 5000; --burst) {
      const size_t limits[] = {64, 64, min_packet_bytes + 8, out->limits.packet_bytes + 1};
      Bytes packet = pattern(random() % limits[random() % 4], count);
      if (!Endpoint::try_send(*out, packet)) break;
      sent.push_back(std::move(packet));
      ++count;
    }
    receiver.progress();
    for (; !receiver.packets.empty(); sent.pop_front()) ASSERT_EQ(receiver.receive(), sent.at(0));
  }
}

TEST_P(LinkContract, RoomIsBoundedAndComesBack) {
  for (const size_t bytes : {size_t{8}, size_t{out->limits.packet_bytes}}) {
    const Bytes packet = pattern(bytes, 1);
    size_t count = 0;
    while (Endpoint::try_send(*out, packet)) ASSERT_LT(++count * bytes, size_t{1} << 20);
    receiver.packets.clear();
    ASSERT_TRUE(receiver.until([&] { return receiver.packets.size() == count; }));
    EXPECT_TRUE(Endpoint::try_send(*out, packet));
    ASSERT_TRUE(receiver.until([&] { return receiver.packets.size() == count + 1; }));
  }
  EXPECT_EQ(out->reserve(out->limits.packet_bytes + 1), nullptr);
}

TEST_P(LinkContract, ConfirmsOnlyWhatAsks) {
  for (const bool confirm : {true, false, true})
    Endpoint::try_send(*out, pattern(8, 1), {.confirm = confirm});
  EXPECT_EQ(sender.confirmed, 0U);
  sender.progress();
  EXPECT_EQ(sender.confirmed, 2U);
}

TEST_P(LinkContract, ListenerMaySendAndCloseInsideACall) {
  receiver.after_packet = [&](Channel& channel) {
    EXPECT_TRUE(Endpoint::try_send(channel, pattern(8, 2)));
    channel.close();
    EXPECT_EQ(channel.reserve(8), nullptr);
    EXPECT_EQ(channel.room_for(8), nullptr);
  };
  sender.send(*out, pattern(8, 1));
  sender.send(*out, pattern(8, 1));
  ASSERT_TRUE(receiver.until([&] { return !receiver.closed.empty(); }));
  EXPECT_EQ(receiver.closed[0].error, 0);
  EXPECT_EQ(receiver.packets.size(), 1U);
}

TEST_P(LinkContract, ReadsAnyPartOfAnExposure) {
  const Bytes source = pattern((5 << 20) + 3, 1);
  const RemoteBuffer exposed = sender.expose(*out, source);
  for (const size_t length : {size_t{1}, size_t{16384}, size_t{70001}, source.size() - 7}) {
    Bytes into(length);
    ASSERT_EQ(receiver.read(*in, into, {exposed.address + 7, exposed.key}), 0);
    EXPECT_TRUE(into == Bytes(source.begin() + 7, source.begin() + 7 + length));
  }
}

TEST_P(LinkContract, ReadOutsideAnExposureFailsAndPlacesNothing) {
  const Bytes source = pattern(100, 1);
  const RemoteBuffer exposed = sender.expose(*out, source);
  Bytes into(100);
  EXPECT_EQ(receiver.read(*in, into, {exposed.address + 1, exposed.key}), FI_EACCES);
  EXPECT_EQ(receiver.read(*in, into, {exposed.address - 1, exposed.key}), FI_EACCES);
  EXPECT_EQ(receiver.read(*in, into, {exposed.address, exposed.key + 1}), FI_EACCES);
  EXPECT_EQ(receiver.read(*in, into, {exposed.address, 0}), FI_EACCES);
  out->withdraw(sender.last_exposure);
  EXPECT_EQ(receiver.read(*in, into, exposed), FI_EACCES);
  sender.expose(*out, source);
  EXPECT_EQ(receiver.read(*in, into, exposed), FI_EACCES) << "an old key came back to life";
  EXPECT_EQ(into, Bytes(100));
}

TEST_P(LinkContract, CancelledReadReportsNothing) {
  const Bytes source = pattern(100'000, 1);
  const RemoteBuffer exposed = sender.expose(*out, source);
  Bytes into(source.size());
  for (const uint64_t token : {1, 2, 1})
    ASSERT_GT(in->read(into.data(), into.size(), exposed, nullptr, token), 0);
  in->cancel_read(1);
  receiver.progress();
  EXPECT_EQ(receiver.transfers, (std::vector<std::pair<uint64_t, int>>{{2, 0}}));
}

TEST_P(LinkContract, SpeculativeExposuresLeaveRoomForOthers) {
  const Bytes source = pattern(8, 1);
  Exposure exposure;
  size_t count = 0;
  while (out->expose(source.data(), source.size(), true, nullptr, exposure)) ASSERT_LT(++count, 100'000U);
  EXPECT_GT(count, 4000U);
  Bytes into(8);
  EXPECT_EQ(receiver.read(*in, into, sender.expose(*out, source)), 0);
  EXPECT_EQ(into, source);
}

TEST_P(LinkContract, DoesNotSleepOnWork) {
  EXPECT_TRUE(receiver.until([&] { return receiver.link->prepare_sleep(); }));
  sender.send(*out, pattern(8, 1));
  EXPECT_FALSE(receiver.link->prepare_sleep());
}

TEST_P(LinkContract, OpensAgainAfterClose) {
  out->close();
  ASSERT_TRUE(sender.until([&] { return !sender.closed.empty(); }));
  sender.send(sender.connect(receiver.port()), pattern(8, 1));
  EXPECT_EQ(receiver.receive(), pattern(8, 1));
  EXPECT_EQ(receiver.opened, 2U);
  EXPECT_EQ(receiver.closed.size(), 1U);
}

TEST_P(LinkContract, DoesNotReachOtherNodes) {
  // A documentation address; neither link opens a network socket.
  EXPECT_EQ(sender.link->connect({.ip = {192, 0, 2, 77}, .port = 9, .family = AF_INET}), nullptr);
}

INSTANTIATE_TEST_SUITE_P(Links, LinkContract, ::testing::Values(LinkKind::self, LinkKind::local),
                         [](const auto& test) { return name_of(test.param); });

TEST(OpenLinks, APortHasOneOwnerOnEveryLinkChoice) {
  for (const LinkChoice choice : {LinkChoice::automatic, LinkChoice::verbs}) {
    LinkSet first = open_links(loopback(0), nullptr, {.link = choice});
    ASSERT_NE(first.name.port, 0);
    try {
      open_links(first.name, nullptr, {});
      ADD_FAILURE() << "the port was given out twice";
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), FI_EADDRINUSE);
    }
    first.links.clear();
    EXPECT_EQ(open_links(first.name, nullptr, {}).name, first.name);
  }
}

TEST(OpenLinks, AVerbsOnlyEndpointRefusesLocalDials) {
  const LinkSet verbs_only = open_links(loopback(0), nullptr, {.link = LinkChoice::verbs});
  Endpoint dialler;
  EXPECT_EQ(verbs_only.links.at(1)->connect(loopback(dialler.port())), nullptr);
  ASSERT_NE(dialler.link->connect(verbs_only.name), nullptr);
  ASSERT_TRUE(dialler.until([&] { return !dialler.closed.empty(); }));
  EXPECT_EQ(dialler.closed[0].error, FI_ECONNREFUSED);
}

}  // namespace
}  // namespace pinion::test
