// Channel::wake_peer on the local link.
#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

bool wakes(Channel& channel, const Endpoint& peer) {
  const size_t before = peer.wake_requests;
  return eventually([&] {
    channel.wake_peer();
    return peer.wake_requests > before;
  });
}

TEST(Wake, ReachesAPeerThatHasNeverPolledThroughAFullRing) {
  Endpoint asker, busy;
  Channel& channel = asker.connect(busy.port());
  while (Endpoint::try_send(channel, pattern(8, 1))) {
  }
  // One request is enough each time, and more of them fit than a socket holds.
  for (size_t count = 1; count <= 1000; ++count) {
    channel.wake_peer();
    ASSERT_TRUE(eventually([&] { return busy.wake_requests == count; }));
  }
  EXPECT_EQ(busy.opened, 0U);
  EXPECT_EQ(asker.wake_requests, 0U);
}

TEST(Wake, SleepersAndTheControlThreadDoNotHearEachOther) {
  Endpoint asker, sleeper;
  Channel& channel = asker.connect(sleeper.port());
  for (uint32_t round = 0; round < 200; ++round) {
    ASSERT_TRUE(sleeper.until([&] { return sleeper.link->prepare_sleep(); }));
    asker.send(channel, pattern(8, round));
    ASSERT_TRUE(is_readable(sleeper.link->wait_fd(), 20'000));
    ASSERT_EQ(sleeper.receive(), pattern(8, round));
  }
  EXPECT_EQ(sleeper.wake_requests, 0U);
  // A sleep that nobody has ended looks the same as one whose thread has gone off to compute.
  ASSERT_TRUE(sleeper.until([&] { return sleeper.link->prepare_sleep(); }));
  EXPECT_TRUE(wakes(channel, sleeper));
  EXPECT_FALSE(is_readable(sleeper.link->wait_fd()));
}

TEST(Wake, RequestsToAStoppedPeerHinderNoOthers) {
  Child child([](Pipe& parent) {
    Endpoint endpoint;
    parent.put(endpoint.port());
    EXPECT_TRUE(eventually([&] { return endpoint.wake_requests != 0; }));
    parent.get();
    EXPECT_EQ(endpoint.wake_requests, 1U);
  });
  Endpoint asker, busy;
  Channel& to_stopped = asker.connect(child.get());
  child.stop();
  for (int count = 0; count < 10'000; ++count) to_stopped.wake_peer();
  EXPECT_TRUE(wakes(asker.connect(busy.port()), busy));
  child.resume();
  child.put();
  EXPECT_TRUE(child.succeeds());
}

TEST(Wake, NothingIsHeardOnceTheLinkIsGone) {
  Endpoint asker, closed, witness;
  Channel& to_witness = asker.connect(witness.port());
  Channel& to_closed = asker.connect(closed.port());
  to_closed.wake_peer();
  closed.link.reset();
  const size_t heard = closed.wake_requests;
  to_closed.wake_peer();
  ASSERT_TRUE(wakes(to_witness, witness));
  EXPECT_EQ(closed.wake_requests, heard);
}

}  // namespace
}  // namespace pinion::test
