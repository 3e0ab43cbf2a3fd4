// First connections through an overloaded fabric, to a slow peer, and with too few queue pairs.
#include "test/sim/cluster.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

void post_message(Cluster& cluster, Seat& from, Seat& to) {
  ASSERT_TRUE(cluster.ledger.receive(*to.rank, {.from = &from}));
  ASSERT_TRUE(cluster.ledger.send(*from.rank, to, {.flags = FI_COMPLETION | FI_DELIVERY_COMPLETE}));
}

void pass_message(Cluster& cluster, Seat& from, Seat& to) {
  post_message(cluster, from, to);
  ASSERT_TRUE(cluster.settle());
}

// Returns how long the send took to fail.
uint64_t fail_to_send(Cluster& cluster, Seat& from, Seat& to) {
  const uint64_t began_ns = cluster.world.now();
  const uint64_t failed = cluster.ledger.tally().failed;
  cluster.ledger.excuse(from, to);
  cluster.ledger.send(*from.rank, to);
  cluster.settle(400 * second_ns);
  EXPECT_EQ(cluster.ledger.tally().failed, failed + 1);
  return cluster.world.now() - began_ns;
}

uint64_t connected(const Seat& seat) { return seat.rank->stats().connected_peers.get(); }

SCENARIO(Dial, TheSubnetManagerIsAskedOnceForEachNode) {
  Seat& sender = cluster.add(infiniband);
  for (int node = 0; node < 2; ++node) {
    Node& far = cluster.world.add_node(infiniband);
    for (int rank = 0; rank < 4; ++rank) post_message(cluster, sender, cluster.add(far));
  }
  ASSERT_TRUE(cluster.settle());
  cluster.ledger.rma(*sender.rank, cluster.seats.back());
  ASSERT_TRUE(cluster.settle());
  EXPECT_EQ(cluster.world.totals.path_queries, 2U);
}

// The fake objects to one that is.
SCENARIO(Dial, ARocePathIsNotShared) {
  Seat& sender = cluster.add();
  Node& far = cluster.world.add_node(mlx5_like);
  for (int rank = 0; rank < 2; ++rank) pass_message(cluster, sender, cluster.add(far));
}

SCENARIO(Dial, AStalePathIsDroppedAndAskedForAgain) {
  Seat& sender = cluster.add(infiniband);
  Node& far = cluster.world.add_node(infiniband);
  pass_message(cluster, sender, cluster.add(far));
  far.nics.front().lid += 100;
  pass_message(cluster, sender, cluster.add(far));
  EXPECT_EQ(cluster.world.totals.path_queries, 2U);
}

// Neither alone lasts long enough to end a dial, and a short timeout applies to neither.
SCENARIO(Dial, EachKindOfOverloadHasItsOwnClock) {
  cluster.settings.peer_timeout_ns = 2 * second_ns;
  Seat& sender = cluster.add(infiniband);
  Seat& receiver = cluster.add(infiniband);
  int& limit = receiver.node.nics.front().profile.max_queue_pairs;
  limit = 0;
  cluster.world.faults.busy_subnet_manager = 1;
  post_message(cluster, sender, receiver);
  cluster.run_for(100 * second_ns);
  cluster.world.faults = {};
  cluster.run_for(100 * second_ns);
  limit = 1;
  ASSERT_TRUE(cluster.settle());
  EXPECT_GT(cluster.world.totals.route_errors, 50U);
  EXPECT_LT(cluster.world.totals.route_errors, 200U);
}

SCENARIO(Dial, OverloadThatNeverEndsIsReportedByItsCause) {
  Seat& sender = cluster.add(infiniband);
  cluster.world.faults.busy_subnet_manager = 1;
  EXPECT_GE(fail_to_send(cluster, sender, cluster.add(infiniband)), 120 * second_ns);
  EXPECT_TRUE(cluster.warnings.mention("the subnet manager"));
  cluster.world.faults = {};
  sender.node.nics.front().profile.max_queue_pairs = 0;
  EXPECT_GE(fail_to_send(cluster, sender, cluster.add(infiniband)), 120 * second_ns);
  EXPECT_TRUE(cluster.warnings.mention("cannot make another queue pair"));
}

SCENARIO(Dial, ALostNodeTakesTheTimeoutAndNoMultipleOfIt) {
  Seat& sender = cluster.add();
  Seat& lost = cluster.add();
  cluster.lose(lost.node);
  const uint64_t took_ns = fail_to_send(cluster, sender, lost);
  EXPECT_GE(took_ns, cluster.settings.peer_timeout_ns);
  EXPECT_LT(took_ns, cluster.settings.peer_timeout_ns + 15 * second_ns);
}

SCENARIO(Dial, ARequestToAStoppedProcessIsKeptAndDelaysNoOther) {
  cluster.settings.peer_timeout_ns = 2 * second_ns;
  Seat& sender = cluster.add();
  Node& node = cluster.world.add_node({.max_cqe = 63, .max_queue_depth = 16});
  for (int i = 0; i < 70; ++i) {
    Seat& stopped = cluster.add(node);
    post_message(cluster, sender, stopped);
    stopped.rank->process.state = Process::State::stopped;
  }
  post_message(cluster, sender, cluster.add());
  cluster.run_for(10 * second_ns);
  EXPECT_EQ(cluster.ledger.tally().received, 1U);
  cluster.run_for(200 * second_ns);
  EXPECT_EQ(cluster.world.totals.abandoned_requests, 0U);
  for (Process* process : node.processes) process->state = Process::State::running;
  ASSERT_TRUE(cluster.settle());
  EXPECT_EQ(cluster.ledger.tally().received, 71U);
}

SCENARIO(Dial, AFullBacklogIsWaitedOut) {
  cluster.settings.peer_timeout_ns = 2 * second_ns;
  Seat& root = cluster.add({.max_backlog = 2});
  for (int i = 0; i < 6; ++i) post_message(cluster, cluster.add(), root);
  root.rank->process.state = Process::State::stopped;
  cluster.run_for(60 * second_ns);
  root.rank->process.state = Process::State::running;
  ASSERT_TRUE(cluster.settle());
  EXPECT_GT(cluster.world.totals.backlog_rejections, 0U);
}

SCENARIO(Dial, ARefusalOnASharedSubnetMentionsArp) {
  Seat& receiver = cluster.add(cluster.world.add_node(infiniband, 2), 1);
  receiver.node.answers_arp_anywhere = true;
  fail_to_send(cluster, cluster.add(infiniband), receiver);
  EXPECT_FALSE(cluster.warnings.mention("arp_ignore"));
  fail_to_send(cluster, cluster.add(infiniband, 2), receiver);
  EXPECT_TRUE(cluster.warnings.mention("arp_ignore"));
}

SCENARIO(IdlePeers, StayWhileQueuePairsArePlentiful) {
  Seat& hub = cluster.add({.max_queue_pairs = 16});
  for (int i = 0; i < 12; ++i) pass_message(cluster, hub, cluster.add());
  cluster.run_for(60 * second_ns);
  EXPECT_EQ(connected(hub), 12U);
}

SCENARIO(IdlePeers, GoNearTheShareAndComeBackOnUse) {
  cluster.world.cores = 4;
  cluster.sleep_chance = 1;
  Seat& hub = cluster.add({.max_queue_pairs = 32});
  for (int i = 0; i < 12; ++i) pass_message(cluster, hub, cluster.add());
  cluster.run_for(5 * second_ns);
  EXPECT_EQ(connected(hub), 12U);
  cluster.run_for(10 * second_ns);
  EXPECT_EQ(hub.rank->process.count("queue pair"), 6U);
  cluster.sleep_chance = 0;
  for (size_t i = 1; i <= 12; ++i) pass_message(cluster, hub, cluster.seats[i]);
  EXPECT_EQ(hub.rank->stats().failed_peers.get(), 0U);
  EXPECT_EQ(cluster.warnings.shown, std::vector<std::string>{});
}

// The hub is far below its share, as when other processes hold the rest, so it sleeps with no timer.
void expect_room_for_one_more(Cluster& cluster, const Profile& profile) {
  Seat& hub = cluster.add(profile);
  for (int i = 0; i < 4; ++i) pass_message(cluster, cluster.add(), hub);
  Seat& late = cluster.add();
  hub.node.nics.front().profile.max_queue_pairs = 4;
  ASSERT_TRUE(cluster.ledger.receive(*hub.rank));
  cluster.sleep_chance = 1;
  cluster.run_for(30 * second_ns);
  cluster.sleep_chance = 0;
  ASSERT_TRUE(hub.rank->is_asleep());
  ASSERT_TRUE(cluster.ledger.send(*late.rank, hub));
  ASSERT_TRUE(cluster.settle(10 * second_ns));
  EXPECT_EQ(cluster.ledger.tally().received, 5U);
}

SCENARIO(IdlePeers, GoWhenASleepingEndpointHasToRefuseADial) { expect_room_for_one_more(cluster, mlx5_like); }

SCENARIO(IdlePeers, GoWhateverErrorTheDriverRefusesWith) { expect_room_for_one_more(cluster, no_srq); }

SCENARIO(IdlePeers, OneThatIsBusyOrThatAReceiveNamesIsSpared) {
  cluster.world.cores = 64;
  Seat& hub = cluster.add({.max_queue_pairs = 64});
  Seat& idle = cluster.add();
  Seat& named = cluster.add();
  Seat& busy = cluster.add();
  for (Seat* peer : {&idle, &named, &busy}) pass_message(cluster, *peer, hub);
  cluster.ledger.receive(*hub.rank, {.from = &named});
  for (int i = 0; i < 15; ++i) {
    pass_message(cluster, hub, busy);
    cluster.run_for(2 * second_ns);
  }
  EXPECT_EQ(connected(idle), 0U);
  EXPECT_EQ(connected(hub), 2U);
  EXPECT_EQ(hub.rank->stats().traffic[static_cast<size_t>(LinkKind::verbs)].connections.get(), 3U);
  ASSERT_TRUE(cluster.drain());
}

SCENARIO(IdlePeers, OneWhoseHomeRailIsDownIsSpared) {
  cluster.world.cores = 64;
  Seat& hub = cluster.add({.max_queue_pairs = 64}, 2, Wiring::separate);
  Seat& peer = cluster.add(mlx5_like, 2, Wiring::separate);
  pass_message(cluster, hub, peer);
  peer.node.nics.front().lose_carrier();
  pass_message(cluster, hub, peer);
  cluster.run_for(30 * second_ns);
  pass_message(cluster, hub, peer);
  EXPECT_EQ(cluster.ledger.tally().received, 3U);
}

SCENARIO(IdlePeers, OneWhoseHomeRailWentDownUnnoticedIsSpared) {
  cluster.world.cores = 64;
  Seat& hub = cluster.add({.max_queue_pairs = 64}, 2, Wiring::separate);
  Seat& peer = cluster.add(mlx5_like, 2, Wiring::separate);
  pass_message(cluster, hub, peer);
  cluster.run_for(2 * second_ns);
  peer.node.nics.front().lose_carrier();
  cluster.run_for(30 * second_ns);
  EXPECT_EQ(connected(hub), 1U);
  pass_message(cluster, hub, peer);
  EXPECT_EQ(cluster.ledger.tally().received, 2U);
}

SCENARIO(IdlePeers, AGoodbyeOutlastsAPauseOfTheNetwork) {
  cluster.world.cores = 64;
  Seat& hub = cluster.add({.max_queue_pairs = 64});
  Seat& peer = cluster.add();
  pass_message(cluster, hub, peer);
  cluster.run_for(2 * second_ns);
  // The hub's request waits in its queue until the carrier has gone.
  peer.rank->busy_until_ns = cluster.world.now() + 16 * second_ns;
  cluster.run_for(15 * second_ns);
  peer.node.nics.front().lose_carrier();
  ASSERT_TRUE(cluster.ledger.send(*hub.rank, peer));
  cluster.run_for(8 * second_ns);
  peer.node.nics.front().restore_carrier();
  ASSERT_TRUE(cluster.drain());
  EXPECT_EQ(cluster.ledger.tally().received, 2U);
  EXPECT_EQ(hub.rank->stats().traffic[static_cast<size_t>(LinkKind::verbs)].connections.get(), 2U);
}

SCENARIO(IdlePeers, AReceiveStillLearnsOfADeath) {
  cluster.world.cores = 64;
  Seat& hub = cluster.add({.max_queue_pairs = 64});
  Seat& peer = cluster.add();
  pass_message(cluster, peer, hub);
  cluster.ledger.receive(*peer.rank, {.from = &hub});
  ASSERT_TRUE(cluster.run_until([&] { return connected(peer) == 0; }, 15 * second_ns, "part"));
  cluster.kill(hub);
  ASSERT_TRUE(cluster.run_until([&] { return cluster.ledger.tally().failed == 1; }, 16 * second_ns, "fail"));
}

// Connections are given up all the time, in the middle of every kind of traffic.
SCENARIO(IdlePeers, NothingIsLostInAConstantShortage) {
  constexpr size_t count = 10;
  for (size_t i = 0; i < count; ++i) {
    Profile profile = i % 2 == 0 ? mlx5_like : no_srq;
    profile.max_queue_pairs = 5;
    cluster.add(profile);
  }
  Random& random = cluster.world.random;
  cluster.world.faults.preemption = 0.01;
  for (int i = 0; i < 400 && cluster.ok(); ++i) {
    Seat& from = cluster.seats[random.below(count)];
    Seat& to = cluster.seats[(from.number + random.between(1, count - 1)) % count];
    const size_t length = random.pick<size_t>({8, 3000, 100'000});
    if (random.chance(0.3)) {
      random.chance(0.5) ? cluster.ledger.atomic(*from.rank, to) : cluster.ledger.rma(*from.rank, to);
    } else {
      cluster.ledger.receive(*to.rank, {.capacity = length, .tag = i});
      cluster.ledger.send(*from.rank, to, {.length = length, .tag = i});
    }
    cluster.run_for(random.pick({microsecond_ns, millisecond_ns, 100 * millisecond_ns}));
  }
  ASSERT_TRUE(cluster.drain());
  EXPECT_EQ(cluster.ledger.tally().failed, 0U);
  EXPECT_GT(cluster.world.totals.refused_queue_pairs, 50U);
}

SCENARIO(OwnReceives, APeerThatStreamsGetsEnoughOfThem) {
  Profile profile = no_srq;
  profile.gigabits = 100;
  Seat& sender = cluster.add(profile);
  Seat& receiver = cluster.add(profile);
  uint64_t not_ready = 0;
  for (int burst = 0; burst < 30; ++burst) {
    if (burst == 10) not_ready = cluster.world.totals.receiver_not_ready;
    for (int i = 0; i < 40; ++i) {
      cluster.ledger.receive(*receiver.rank);
      cluster.ledger.send(*sender.rank, receiver);
    }
    ASSERT_TRUE(cluster.settle());
  }
  EXPECT_GT(not_ready, 0U);
  EXPECT_EQ(cluster.world.totals.receiver_not_ready, not_ready);
}

}  // namespace
}  // namespace pinion::sim
