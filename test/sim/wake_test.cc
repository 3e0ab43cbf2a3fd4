// Channel::wake_peer on the verbs link, beside sleepers on the same completion queue.
#include <poll.h>

#include "test/sim/cluster.h"
#include "test/sim/isolated.h"
#include "test/sim/link_user.h"

namespace pinion::sim {
namespace {

// The first link asks, and the second does only what the test says.
struct Pair : LinkPair {
  explicit Pair(const Profile& profile = mlx5_like) : LinkPair(profile) {}

  void settle() {
    for (int step = 0; step < 50; ++step) {
      world().advance(200 * microsecond_ns);
      first.progress();
    }
  }
  void send() {
    ASSERT_TRUE(LinkUser::send(*out, ++sent));
    settle();
  }
  // Returns the calls that it caused.
  size_t wake() {
    const size_t before = second.wake_requests;
    out->wake_peer();
    settle();
    return second.wake_requests - before;
  }
  void poll() {
    while (second.call([](Link& link) { return link.poll(); })) {
    }
  }
  void tick() {
    second.call([](Link& link) { link.tick(now_ns()); });
  }
  void sleep() {
    poll();
    ASSERT_TRUE(second.call([](Link& link) { return link.wait_fd() >= 0 && link.prepare_sleep(); }));
    ASSERT_FALSE(sleeper_woke());
  }
  bool sleeper_woke() {
    pollfd readable{.fd = second.call([](Link& link) { return link.wait_fd(); }), .events = POLLIN};
    return ::poll(&readable, 1, 0) > 0;
  }

  uint64_t sent = 0;
};

SCENARIO(Wake, OnlyARequestIsHeardAndEachPollArmsAgain) {
  for (const Profile& profile : {mlx5_like, no_srq}) {
    Pair pair(profile);
    for (size_t round = 0; round < 20; ++round) {
      pair.send();
      ASSERT_EQ(pair.second.wake_requests, round);
      ASSERT_EQ(pair.wake(), 1U);
      pair.poll();
    }
    EXPECT_EQ(pair.second.received[pair.first.name.port].size(), 20U) << "a request is no packet";
    EXPECT_TRUE(pair.second.closings.empty());
  }
  EXPECT_TRUE(cluster.ok());
}

SCENARIO(Wake, ABlockingReceiverNeverInvolvesTheControlThread) {
  Pair pair;
  for (int round = 0; round < 20; ++round) {
    pair.sleep();
    pair.send();
    ASSERT_TRUE(pair.sleeper_woke());
    if (round % 3 == 0) pair.tick();
    ASSERT_TRUE(pair.sleeper_woke()) << "the tick took its wake-up";
    pair.settle();
  }
  EXPECT_EQ(pair.second.wake_requests, 0U);
  EXPECT_TRUE(cluster.ok());
}

SCENARIO(Wake, ASleeperOutlastsAnotherThreadsTick) {
  Pair pair;
  pair.sleep();
  pair.tick();
  ASSERT_FALSE(pair.sleeper_woke());
  pair.send();
  pair.poll();
  EXPECT_TRUE(pair.sleeper_woke());
  EXPECT_TRUE(cluster.ok());
}

SCENARIO(Wake, RequestsAreHeardAgainAfterASleeperHasLeft) {
  for (const bool was_woken : {false, true}) {
    Pair pair;
    pair.sleep();
    if (was_woken) pair.send();
    pair.poll();
    pair.tick();
    EXPECT_EQ(pair.wake(), 1U);
    pair.poll();
    pair.send();
    EXPECT_EQ(pair.second.wake_requests, 1U);
    EXPECT_EQ(pair.wake(), 1U);
  }
  EXPECT_TRUE(cluster.ok());
}

SCENARIO(Wake, UnheededRequestsLeaveThePeerItsReceiveBuffers) {
  Pair pair(no_srq);
  for (int count = 0; count < 20; ++count) pair.wake();
  const size_t upcalls = pair.first.upcalls;
  ASSERT_TRUE(LinkUser::send(*pair.out, 1, {.confirm = true}));
  pair.settle();
  EXPECT_EQ(pair.first.upcalls, upcalls + 1) << "the packet was not confirmed";
  EXPECT_TRUE(cluster.ok());
}

}  // namespace
}  // namespace pinion::sim
