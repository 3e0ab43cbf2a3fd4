// Sessions that outlive their connections, and messages that share rails.
#include <fmt/format.h>

#include "test/sim/cluster.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

constexpr uint64_t delivered = FI_COMPLETION | FI_DELIVERY_COMPLETE;

struct Pair {
  Pair(Cluster& job, Node& one, Node& other) : cluster(job), a(job.add(one)), b(job.add(other)) {
    cluster.world.faults.hang = 0.5;
    post();
    cluster.settle();
  }
  explicit Pair(Cluster& job, size_t rails = 1, const Profile& profile = mlx5_like)
      : Pair(job, job.world.add_node(profile, rails, Wiring::separate),
             job.world.add_node(profile, rails, Wiring::separate)) {}

  // Some of everything, both ways.
  void post() {
    for (const auto& [from, to] : {std::pair(&a, &b), std::pair(&b, &a)}) {
      for (const size_t length : {8, 3000, 20'000, 300'000}) {
        cluster.ledger.receive(*to->rank, {.capacity = length, .from = from});
        cluster.ledger.send(*from->rank, *to,
                            {.length = length, .flags = FI_COMPLETION | FI_TRANSMIT_COMPLETE});
      }
      cluster.ledger.atomic(*from->rank, *to, {AtomicPlan::Form::fetch_add});
      cluster.ledger.rma(*from->rank, *to, {.length = 65});
      cluster.ledger.rma(*from->rank, *to, {.length = 50'000, .flags = FI_READ});
    }
  }
  // Leaves operations at every stage.
  void get_busy() {
    post();
    for (uint64_t steps = cluster.world.random.below(30); steps != 0; --steps) cluster.step();
    post();
  }
  [[nodiscard]] const RailStats& rail(size_t index) const { return a.rank->stats().rail[index]; }
  [[nodiscard]] RailState state(size_t index) const {
    return static_cast<RailState>(rail(index).state.get());
  }

  // The rail that carries a small message from `a`.
  size_t packet_rail() {
    const uint64_t before = rail(1).bytes.get();
    cluster.ledger.receive(*b.rank);
    cluster.ledger.send(*a.rank, b, {.flags = delivered});
    cluster.settle();
    return rail(1).bytes.get() != before ? 1 : 0;
  }

  Cluster& cluster;
  Seat& a;
  Seat& b;
};

SCENARIO(Outage, OfTwoOrTwentySecondsFailsNothing) {
  for (const Profile& profile : {mlx5_like, no_srq, frugal}) {
    Pair pair(cluster, 1, profile);
    for (const uint64_t seconds : {2, 20}) {
      pair.get_busy();
      pair.b.node.nics[0].lose_carrier();
      cluster.run_for(seconds * second_ns);
      pair.b.node.nics[0].restore_carrier();
      ASSERT_TRUE(cluster.settle(12 * second_ns));
    }
    EXPECT_GT(pair.rail(0).breaks.get(), 0U);
    EXPECT_EQ(pair.state(0), RailState::working);
  }
  EXPECT_TRUE(cluster.warnings.mention("has been unreachable for 5 s"));
  EXPECT_TRUE(cluster.warnings.mention("broke on sim0:1, and has resumed on sim0:1"));
  EXPECT_TRUE(cluster.drain());
}

// Another thread sleeps on the idle endpoint, with no timer, and the send asks for no completion from the
// peer.
SCENARIO(Outage, IsNoticedThoughTheSenderSleeps) {
  Pair pair(cluster);
  cluster.world.faults.hang = 1;
  cluster.sleep_chance = 1;
  cluster.run_for(5 * second_ns);
  ASSERT_TRUE(pair.a.rank->is_asleep());
  pair.b.node.nics[0].lose_carrier();
  cluster.ledger.receive(*pair.b.rank);
  const uint64_t received = cluster.ledger.tally().received;
  cluster.ledger.send(*pair.a.rank, pair.b);
  cluster.run_for(5 * second_ns);
  pair.b.node.nics[0].restore_carrier();
  cluster.run_for(10 * second_ns);
  EXPECT_EQ(cluster.ledger.tally().received, received + 1);
}

SCENARIO(Outage, OfOneRailMovesTheSessionAwayAndBack) {
  Pair pair(cluster, 2);
  ASSERT_EQ(pair.packet_rail(), 0U);
  pair.get_busy();
  pair.a.node.nics[0].lose_carrier();
  ASSERT_TRUE(cluster.settle(8 * second_ns));
  EXPECT_EQ(pair.packet_rail(), 1U);
  EXPECT_EQ(pair.state(0), RailState::broken);
  cluster.run_for(100 * second_ns);
  pair.post();
  ASSERT_TRUE(cluster.settle(4 * second_ns));

  pair.a.node.nics[0].restore_carrier();
  cluster.run_for(10 * second_ns);
  EXPECT_EQ(pair.packet_rail(), 0U);
  EXPECT_EQ(pair.state(0), RailState::working);
  EXPECT_EQ(pair.rail(1).breaks.get(), 0U);
  EXPECT_TRUE(cluster.warnings.mention("is back on sim0:1"));
  EXPECT_TRUE(cluster.drain());
}

SCENARIO(Outage, ARailThatFlapsIsLeftAloneForLonger) {
  Pair pair(cluster, 2);
  for (int flap = 0; flap < 20; ++flap) {
    pair.a.node.nics[0].lose_carrier();
    pair.packet_rail();
    cluster.run_for(second_ns);
    pair.a.node.nics[0].restore_carrier();
    cluster.run_for(4 * second_ns);
  }
  EXPECT_GE(pair.rail(0).resumptions.get(), 2U);
  EXPECT_LE(pair.rail(0).resumptions.get(), 7U);
}

SCENARIO(Outage, ARemovedDeviceIsReplacedByTheOther) {
  for (const bool flushes : {true, false}) {
    Pair pair(cluster, 2);
    pair.get_busy();
    pair.a.node.nics[0].remove({.flushes = flushes});
    ASSERT_TRUE(cluster.settle(10 * second_ns));
    EXPECT_EQ(pair.packet_rail(), 1U);
    EXPECT_EQ(pair.state(0), RailState::removed);
    pair.post();
    ASSERT_TRUE(cluster.drain());
  }
}

SCENARIO(Outage, AFailureOnEachNodeLeavesTheCrossedPath) {
  Pair pair(cluster, cluster.world.add_node(mlx5_like, 2), cluster.world.add_node(mlx5_like, 2));
  pair.get_busy();
  pair.a.node.nics[0].lose_carrier();
  pair.b.node.nics[1].lose_carrier();
  EXPECT_TRUE(cluster.settle(10 * second_ns));
}

SCENARIO(Outage, OfEveryRailFailsInTimeAndThePairWorksAfterRepair) {
  Pair pair(cluster, 2);
  pair.get_busy();
  for (Nic& nic : pair.b.node.nics) nic.lose_carrier();
  cluster.run_for(57 * second_ns);
  const size_t live = cluster.ledger.live_operations();
  cluster.ledger.excuse(pair.a, pair.b);
  ASSERT_TRUE(
      cluster.run_until([&] { return cluster.ledger.live_operations() == 0; }, 3 * second_ns, "give up"));
  EXPECT_GT(live, 0U);
  EXPECT_TRUE(
      cluster.warnings.mention(pair.b.address.text() + ": it was unreachable for FI_PINION_PEER_TIMEOUT"));
  for (Nic& nic : pair.b.node.nics) nic.restore_carrier();
  ASSERT_TRUE(cluster.drain());
  pair.post();
  EXPECT_TRUE(cluster.settle(second_ns));
}

SCENARIO(Outage, OneThatHasGivenUpRefusesToResume) {
  cluster.settings.peer_timeout_ns = 3 * second_ns;
  Seat& hasty = cluster.add();
  cluster.settings = simulated_settings();
  Seat& patient = cluster.add();
  cluster.ledger.atomic(*hasty.rank, patient);
  ASSERT_TRUE(cluster.settle());
  cluster.ledger.excuse(hasty, patient);
  hasty.node.nics[0].lose_carrier();
  cluster.ledger.send(*hasty.rank, patient, {.flags = delivered});
  cluster.ledger.send(*patient.rank, hasty, {.flags = delivered});
  cluster.run_for(10 * second_ns);
  EXPECT_EQ(cluster.ledger.tally().failed, 1U);
  hasty.node.nics[0].restore_carrier();
  ASSERT_TRUE(cluster.settle(6 * second_ns));
  EXPECT_EQ(cluster.ledger.tally().failed, 2U);
}

SCENARIO(Outage, ClosingWaitsOnlyForWhatTheApplicationSent) {
  Pair idle(cluster);
  cluster.run_for(second_ns);
  idle.b.node.nics[0].lose_carrier();
  const uint64_t began_ns = cluster.world.now();
  cluster.close(idle.a);
  EXPECT_LT(cluster.world.now() - began_ns, 2 * second_ns);

  Pair busy(cluster);
  const uint64_t received = cluster.ledger.tally().received;
  busy.b.node.nics[0].lose_carrier();
  cluster.world.schedule(10 * second_ns, [&] { busy.b.node.nics[0].restore_carrier(); });
  cluster.ledger.receive(*busy.b.rank);
  cluster.ledger.send(*busy.a.rank, busy.b, {.flags = FI_INJECT});
  cluster.close(busy.a);
  cluster.run_for(second_ns);
  EXPECT_EQ(cluster.ledger.tally().received, received + 1);
}

SCENARIO(Outage, APeerStoppedForLongerThanTheTimeoutIsNotDeadAndOneKilledIs) {
  cluster.settings.peer_timeout_ns = 3 * second_ns;
  for (const bool is_killed : {false, true}) {
    Pair pair(cluster, 2, no_srq);
    pair.b.rank->process.state = Process::State::stopped;
    for (int i = 0; i < 30; ++i) cluster.ledger.send(*pair.a.rank, pair.b, {.flags = delivered});
    cluster.run_for(200 * second_ns);
    ASSERT_EQ(cluster.ledger.live_operations(), 30U);
    pair.b.rank->process.state = Process::State::running;
    if (is_killed) cluster.kill(pair.b);
    ASSERT_TRUE(cluster.run_until([&] { return cluster.ledger.live_operations() == 0; }, second_ns, "end"));
    EXPECT_EQ(pair.rail(0).breaks.get(), 0U);
    ASSERT_TRUE(cluster.drain());
  }
  EXPECT_EQ(cluster.ledger.tally().failed, 30U);
}

SCENARIO(Outage, ADeathIsSeenWithinASecondThoughARailIsSilent) {
  Pair pair(cluster, 2);
  pair.b.node.nics[1].lose_carrier();
  cluster.ledger.receive(*pair.a.rank, {.from = &pair.b});
  cluster.kill(pair.b);
  EXPECT_TRUE(cluster.run_until([&] { return cluster.ledger.live_operations() == 0; }, second_ns, "notice"));
}

SCENARIO(Outage, APathThatCarriesOnlySmallPacketsIsLeftOrGivenUp) {
  for (const size_t rails : {2, 1}) {
    Pair pair(cluster, rails);
    if (rails == 1) cluster.ledger.excuse(pair.a, pair.b);
    pair.a.node.nics[0].longest_request = 1500;
    cluster.ledger.receive(*pair.b.rank, {.capacity = 3000});
    cluster.ledger.send(*pair.a.rank, pair.b, {.length = 3000, .flags = delivered});
    ASSERT_TRUE(cluster.settle(rails == 1 ? 90 * second_ns : 10 * second_ns));
    EXPECT_EQ(cluster.ledger.tally().failed, rails == 1 ? 1U : 0U);
    ASSERT_TRUE(cluster.drain());
  }
}

SCENARIO(Outage, AStoppedPeerWithAFullBacklogOutlivesABreak) {
  cluster.settings.peer_timeout_ns = 20 * second_ns;
  Profile profile = no_srq;
  profile.max_backlog = 2;
  Pair pair(cluster, 1, profile);
  cluster.world.faults.hang = 0;
  pair.b.rank->process.state = Process::State::stopped;
  for (int i = 0; i < 30; ++i) cluster.ledger.send(*pair.a.rank, pair.b, {.flags = delivered});
  cluster.run_for(100 * second_ns);
  ASSERT_GT(cluster.world.totals.backlog_rejections, 0U);
  pair.b.node.nics[0].lose_carrier();
  cluster.run_for(10 * second_ns);
  pair.b.node.nics[0].restore_carrier();
  cluster.run_for(100 * second_ns);
  pair.b.rank->process.state = Process::State::running;
  EXPECT_TRUE(cluster.drain());
}

SCENARIO(Close, WaitsForASlowPeerThoughTheClockMovesMeanwhile) {
  Pair pair(cluster, 1, no_srq);
  const uint64_t received = cluster.ledger.tally().received;
  pair.b.rank->busy_until_ns = cluster.world.now() + 100 * millisecond_ns;
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(cluster.ledger.send(*pair.a.rank, pair.b, {.flags = FI_INJECT}));
  pair.a.rank->process.creep_ns = 4 * millisecond_ns;
  cluster.close(pair.a);
  ASSERT_TRUE(cluster.drain());
  EXPECT_EQ(cluster.ledger.tally().received - received, 20U);
}

SCENARIO(Outage, APacketThatWasAcknowledgedAndLostEndsTheSessionLoudly) {
  Pair pair(cluster, 2);
  cluster.ledger.excuse(pair.a, pair.b);
  pair.b.node.nics[0].remove_after_next_acknowledgement();
  const auto send = [&] {
    cluster.ledger.receive(*pair.b.rank, {.capacity = 3000});
    cluster.ledger.send(*pair.a.rank, pair.b, {.length = 3000, .flags = delivered | FI_TRANSMIT_COMPLETE});
    cluster.step();
  };
  for (int i = 0; i < 1000 && !pair.b.node.nics[0].removed; ++i) send();
  ASSERT_GT(cluster.world.totals.lost_acknowledged, 0U);
  ASSERT_TRUE(cluster.drain());
  // Either the sender still had the packet, or it says that it had not.
  EXPECT_EQ(cluster.ledger.tally().failed != 0,
            cluster.warnings.mention("lost packets that it had acknowledged"));
}

SCENARIO(LostWrite, AShortOneFailsWithWhatIsFencedBehindItUnlessItMayBeRepeated) {
  for (const bool repeats : {false, true}) {
    cluster.settings.repeat_writes = repeats;
    Pair pair(cluster, 2);
    const uint64_t failed = cluster.ledger.tally().failed;
    if (!repeats) cluster.ledger.excuse(pair.a, pair.b);
    pair.b.node.nics[0].lose_carrier();
    cluster.ledger.rma(*pair.a.rank, pair.b,
                       {.length = 64, .flags = FI_WRITE | FI_DELIVERY_COMPLETE | FI_INJECT});
    cluster.ledger.rma(*pair.a.rank, pair.b,
                       {.length = 65, .flags = FI_WRITE | FI_DELIVERY_COMPLETE | FI_INJECT});
    cluster.ledger.atomic(*pair.a.rank, pair.b, {.flags = FI_FENCE});
    ASSERT_TRUE(cluster.drain());
    EXPECT_EQ(cluster.ledger.tally().failed - failed, repeats ? 0U : 2U);
  }
}

SCENARIO(LostWrite, DoesNotLandAfterItsRepeat) {
  constexpr size_t length = 200;
  Pair pair(cluster, 2);
  cluster.world.faults = {.late_request = 1, .lateness_ns = 40 * second_ns};
  Rank& rank = *pair.a.rank;
  Window window(*pair.b.rank, length, Access::local_write | Access::remote_write | Access::remote_read);
  Buffer source(rank.buffers, length);
  const fi_addr_t peer = rank.index_of(pair.b);
  pair.b.node.nics[0].lose_carrier();
  for (const uint64_t round : {1, 2}) {
    source.write(pattern(round, length));
    const RmaOperation write{source.pieces(),  length,    peer, FI_WRITE | FI_DELIVERY_COMPLETE,
                             window.address(), window.key};
    ASSERT_EQ(rank.call([&](Engine& engine) { return engine.rma(engine.member(), write); }), 0);
    ++rank.accepted_transmits;
    ASSERT_TRUE(cluster.run_until([&] { return rank.transmits.value() == rank.accepted_transmits; },
                                  10 * second_ns, "write"));
  }
  cluster.run_for(50 * second_ns);
  EXPECT_TRUE(window.memory.holds(pattern(2, length)));
}

// In simulated time, for a message whose buffers and connections have been used before.
double gigabits_over(Cluster& cluster, const std::vector<Profile>& rails) {
  constexpr size_t length = size_t{64} << 20;
  Seat& from = cluster.add(cluster.world.add_node(rails, Wiring::separate));
  Seat& to = cluster.add(cluster.world.add_node(rails, Wiring::separate));
  uint64_t began_ns = 0;
  for (const size_t bytes : {size_t{1} << 20, length}) {
    cluster.run_for(second_ns);
    began_ns = cluster.world.now();
    cluster.ledger.receive(*to.rank, {.capacity = bytes});
    cluster.ledger.send(*from.rank, to, {.length = bytes});
    cluster.settle();
  }
  return 8.0 * length / static_cast<double>(cluster.world.now() - began_ns);
}

SCENARIO(Striping, TwoRailsNearlyDoubleTheRateAndAnUnequalPairNearlyAddsUp) {
  constexpr Profile fast{.gigabits = 100}, slow{.gigabits = 25};
  const double one = gigabits_over(cluster, {fast});
  const double two = gigabits_over(cluster, {fast, fast});
  const double unequal = gigabits_over(cluster, {fast, slow});
  fmt::print("Gb/s: one rail {:.1f}, two {:.1f}, with a slow second {:.1f}\n", one, two, unequal);
  EXPECT_GT(one, 95);
  EXPECT_GT(two, 1.9 * one);
  EXPECT_GT(unequal, 0.9 * 125);
}

SCENARIO(Striping, EitherSideCanKeepAMessageToOneRail) {
  for (const int limited : {0, 1, 2}) {
    std::array<Seat*, 2> seats{};
    for (int side = 0; side < 2; ++side) {
      cluster.settings.rails = side == limited ? std::optional<size_t>(1) : std::nullopt;
      seats[side] = &cluster.add(mlx5_like, 2);
    }
    for (int round = 0; round < 3; ++round) {
      cluster.ledger.receive(*seats[1]->rank, {.capacity = 1 << 20});
      cluster.ledger.send(*seats[0]->rank, *seats[1], {.length = 1 << 20});
      ASSERT_TRUE(cluster.settle());
    }
    EXPECT_EQ(seats[1]->rank->stats().rail[1].bytes.get() != 0, limited == 2);
  }
}

}  // namespace
}  // namespace pinion::sim
