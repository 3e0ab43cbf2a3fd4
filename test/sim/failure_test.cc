// Failures that users of RDMA stacks have reported, one scenario each.
#include <rdma/rdma_cma.h>

#include "base/error.h"
#include "link/verbs/connect/handshake.h"
#include "observe/log.h"
#include "test/sim/cluster.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

constexpr uint64_t delivered = FI_COMPLETION | FI_DELIVERY_COMPLETE;
constexpr size_t large = 300'000;

void exchange(Cluster& cluster, Seat& from, Seat& to, size_t length = 8) {
  const uint64_t received = cluster.ledger.tally().received;
  ASSERT_TRUE(cluster.ledger.receive(*to.rank, {.capacity = length, .tag = 99}));
  ASSERT_TRUE(cluster.ledger.send(*from.rank, to, {.length = length, .tag = 99, .flags = delivered}));
  ASSERT_TRUE(cluster.run_until([&] { return cluster.ledger.tally().received > received; }, 100 * second_ns,
                                "exchange a message"));
  ASSERT_TRUE(cluster.settle());
}

// Each leaves one operation that waits on the peer in a different way.
using Wait = bool (*)(Ledger& ledger, Rank& rank, Seat& peer);
constexpr Wait ways_to_wait[] = {
    [](Ledger& ledger, Rank& rank, Seat& peer) { return ledger.receive(rank, {.from = &peer}); },
    [](Ledger& ledger, Rank& rank, Seat& peer) { return ledger.send(rank, peer, {.flags = delivered}); },
    [](Ledger& ledger, Rank& rank, Seat& peer) { return ledger.send(rank, peer, {.length = large}); },
    [](Ledger& ledger, Rank& rank, Seat& peer) {
      return ledger.atomic(rank, peer, {AtomicPlan::Form::fetch_add});
    },
    [](Ledger& ledger, Rank& rank, Seat& peer) { return ledger.rma(rank, peer, {.length = large}); },
    [](Ledger& ledger, Rank& rank, Seat& peer) {
      return ledger.rma(rank, peer, {.flags = FI_READ, .pinned = false});
    },
};

void expect_death_noticed(Cluster& cluster, bool whole_node, uint64_t limit_ns) {
  for (const Profile& profile : {mlx5_like, no_srq}) {
    Seat& survivor = cluster.add(profile);
    Seat& bystander = cluster.add(profile);
    Seat& victim = cluster.add(profile);
    for (const Wait wait : ways_to_wait) {
      for (const uint64_t head_start_ns : {uint64_t{0}, 3 * second_ns}) {
        exchange(cluster, survivor, victim);
        victim.rank->busy_until_ns = UINT64_MAX;
        ASSERT_TRUE(wait(cluster.ledger, *survivor.rank, victim));
        cluster.run_for(head_start_ns);
        const uint64_t failures = cluster.ledger.tally().failed + cluster.ledger.live_operations();
        whole_node ? cluster.lose(victim.node) : cluster.kill(victim);
        ASSERT_TRUE(cluster.run_until([&] { return cluster.ledger.live_operations() == 0; }, limit_ns,
                                      "notice the death"));
        EXPECT_EQ(cluster.ledger.tally().failed, failures);
        exchange(cluster, survivor, bystander, large);
        cluster.start(victim);
        cluster.ledger.send(*survivor.rank, victim, {.flags = delivered});  // may meet the old connection
        ASSERT_TRUE(cluster.drain());
      }
    }
  }
}

SCENARIO(DeadPeer, ALostNodeFailsItsOperationsAtTheTimeout) {
  cluster.settings.peer_timeout_ns = 5 * second_ns;
  expect_death_noticed(cluster, true, 6 * second_ns);
}

SCENARIO(DeadPeer, AKilledProcessFailsItsOperationsWithinASecond) {
  expect_death_noticed(cluster, false, second_ns);
}

SCENARIO(DeadPeer, ExceededRetriesFailNothing) {
  Seat& sender = cluster.add();
  Seat& unlucky = cluster.add();
  exchange(cluster, sender, unlucky);
  cluster.ledger.send(*sender.rank, unlucky, {.flags = delivered});
  ASSERT_EQ(cluster.world.exhaust_retries(sender.rank->process), &unlucky.node);
  ASSERT_TRUE(cluster.drain());
  EXPECT_EQ(cluster.ledger.tally().received, 2U);
  EXPECT_TRUE(cluster.warnings.mention(unlucky.address.text() + " broke on sim0:1"));
}

// On error, unsignalled requests complete too, and all at once.
SCENARIO(DeadPeer, LosingManyAtOnceOverrunsNoCompletionQueue) {
  constexpr size_t peer_count = 64, sends_each = 100;
  Seat& sender = cluster.add({.max_cqe = 1023});
  Node& rack = cluster.world.add_node(mlx5_like);
  std::vector<Seat*> peers;
  while (peers.size() < peer_count) exchange(cluster, sender, *peers.emplace_back(&cluster.add(rack)));
  cluster.lose(rack);
  for (Seat* peer : peers) {
    for (size_t i = 0; i < sends_each; ++i)
      ASSERT_TRUE(cluster.ledger.send(*sender.rank, *peer, {.flags = delivered}));
  }
  sender.rank->busy_until_ns = cluster.world.now() + 10 * second_ns;
  ASSERT_TRUE(cluster.drain());
  EXPECT_EQ(cluster.ledger.tally().failed, peer_count * sends_each);
}

SCENARIO(DeadPeer, AStoppedProcessIsNotDead) {
  for (const Profile& profile : {mlx5_like, no_srq}) {
    Seat& sender = cluster.add(profile);
    Seat& sleeper = cluster.add(profile);
    exchange(cluster, sender, sleeper);
    for (int i = 0; i < 3000; ++i) {
      ASSERT_TRUE(cluster.ledger.send(*sender.rank, sleeper,
                                      {.length = i % 500 == 0 ? large : 8, .flags = delivered}));
      if (i < 100) cluster.step();
      if (i == 100) sleeper.rank->process.state = Process::State::stopped;
    }
    cluster.run_for(30 * second_ns);
    sleeper.rank->process.state = Process::State::running;
    ASSERT_TRUE(cluster.drain());
  }
  EXPECT_EQ(cluster.ledger.tally().received, 2 * 3001U);
  EXPECT_EQ(cluster.warnings.shown, std::vector<std::string>{});
}

SCENARIO(Close, LetsAcceptedInjectsLeave) {
  uint64_t sent = 0;
  for (const Profile& profile : {mlx5_like, no_srq, frugal}) {
    Seat& receiver = cluster.add(profile);
    for (int round = 0; round < 20; ++round) {
      Seat& sender = cluster.add(profile);
      exchange(cluster, sender, receiver);
      ++sent;
      const SendPlan inject{.length = cluster.world.random.between(8, 600), .flags = FI_INJECT};
      for (int i = 0; i <= round && cluster.ledger.send(*sender.rank, receiver, inject); ++i) ++sent;
      receiver.rank->busy_until_ns = cluster.world.now() + round % 2 * 50 * millisecond_ns;
      cluster.close(sender);
      ASSERT_TRUE(cluster.drain());
      ASSERT_EQ(cluster.ledger.tally().received, sent);
    }
  }
  EXPECT_GT(sent, 300U);
}

// Asks for a connection with this private data, and returns how that ended.
rdma_cm_event_type intrude(Cluster& cluster, const Seat& target, std::span<const std::byte> data) {
  const RunAs stranger(cluster.world.spawn(cluster.world.add_node(mlx5_like)));
  rdma_event_channel* channel = rdma_create_event_channel();
  const auto next_event = [&] {
    cluster.run_for(second_ns);
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(channel, &event) != 0) return RDMA_CM_EVENT_UNREACHABLE;
    const rdma_cm_event_type type = event->event;
    rdma_ack_cm_event(event);
    return type;
  };
  rdma_cm_id* id = nullptr;
  sockaddr_storage address = target.address.to_sockaddr();
  rdma_conn_param request{.private_data = data.data(), .private_data_len = static_cast<uint8_t>(data.size())};
  rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP);
  rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&address), 1000);
  next_event();
  rdma_resolve_route(id, 1000);
  next_event();
  rdma_connect(id, &request);
  const rdma_cm_event_type outcome = next_event();
  rdma_destroy_id(id);
  rdma_destroy_event_channel(channel);
  return outcome;
}

SCENARIO(Stranger, IsRefusedWithOneLineAndDisturbsNobody) {
  Seat& server = cluster.add();
  Seat& client = cluster.add();
  exchange(cluster, client, server);
  auto hello = verbs::encode(verbs::Hello{.name = client.address, .packet_bytes = min_packet_bytes});
  // Even a request in the client's name replaces nothing before it is confirmed.
  EXPECT_EQ(intrude(cluster, server, hello), RDMA_CM_EVENT_CONNECT_RESPONSE);
  hello[2] = std::byte{wire_version + 1};
  EXPECT_EQ(intrude(cluster, server, hello), RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(intrude(cluster, server, pattern(1, 20)), RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(cluster.warnings.shown.size(), 1U);
  EXPECT_TRUE(cluster.warnings.mention("another version"));
  exchange(cluster, server, client, large);
  EXPECT_EQ(server.rank->process.count("queue pair"), 1U);
}

// At the 655 ms that rdma_cm leaves, each shortage of receive buffers would cost that long.
SCENARIO(ReceiverNotReady, CostsMillisecondsAtMost) {
  Seat& sender = cluster.add(no_srq);
  Seat& receiver = cluster.add(no_srq);
  exchange(cluster, sender, receiver);
  for (int i = 0; i < 50; ++i) {
    cluster.ledger.receive(*receiver.rank);
    cluster.ledger.send(*sender.rank, receiver);
  }
  receiver.rank->busy_until_ns = cluster.world.now() + millisecond_ns;
  EXPECT_TRUE(cluster.settle(100 * millisecond_ns));
  EXPECT_GT(cluster.world.totals.receiver_not_ready, 0U);
}

SCENARIO(WrongGid, TheRoutableAddressIsChosenOverTheLinkLocalOne) {
  Node& home = cluster.world.add_home_node(mlx5_like);
  // Packets from GID 0 reach no other node, on the queue pair for RMA as little as on the first.
  Seat& near = cluster.add(home);
  Seat& far = cluster.add();
  exchange(cluster, near, far, large);
  cluster.ledger.rma(*near.rank, far);
  cluster.ledger.rma(*far.rank, near);
  EXPECT_TRUE(cluster.settle(second_ns));
}

SCENARIO(RegistrationExhaustion, EverythingArrivesThroughSixtyFourKeysAnd32MiB) {
  constexpr Profile cramped{.max_keys = 64, .max_pinned_bytes = 32 << 20};
  constexpr size_t count = 10'000 / slowdown, window = 100, length = 40'000;
  Seat& sender = cluster.add(cramped);
  Seat& receiver = cluster.add(cramped);
  sender.rank->buffers.reuses_blocks = receiver.rank->buffers.reuses_blocks = false;
  for (size_t i = 1; i <= count; ++i) {
    cluster.ledger.receive(*receiver.rank, {.capacity = length});
    cluster.ledger.send(*sender.rank, receiver, {.length = length});
    if (i % window == 0 && !cluster.settle()) return;
  }
  ASSERT_TRUE(cluster.settle());
  exchange(cluster, sender, receiver, (size_t{256} << 20) / slowdown);
  EXPECT_EQ(cluster.ledger.tally().received, count + 1);
  EXPECT_GT(cluster.world.totals.failed_registrations, 0U);
  log_repeat_counts();
  EXPECT_LE(cluster.warnings.shown.size(), 10U);
}

SCENARIO(LogFlood, RefusedConnectionsWriteAFewLinesAndACount) {
  constexpr uint64_t count = 20'000 / slowdown;
  Seat& caller = cluster.add();
  Seat& nobody = cluster.add_empty(cluster.world.add_node(mlx5_like));
  for (uint64_t i = 0; i < count; ++i) {
    cluster.ledger.excuse(nobody);
    ASSERT_TRUE(cluster.ledger.send(*caller.rank, nobody));
    ASSERT_TRUE(cluster.settle());
    cluster.ledger.close_books();
  }
  EXPECT_EQ(cluster.world.totals.connection_requests, count);
  log_repeat_counts();
  const std::vector<std::string>& lines = cluster.warnings.shown;
  ASSERT_FALSE(lines.empty());
  EXPECT_LE(lines.size(), 10U);
  EXPECT_NE(lines.front().find(error_text(ECONNREFUSED)), std::string::npos) << lines.front();
  EXPECT_NE(lines.back().find("seen " + std::to_string(count) + " times"), std::string::npos) << lines.back();
}

SCENARIO(UnexpectedGrowth, AStrictBudgetHoldsAndTheMemoryGoesBack) {
  constexpr int64_t budget = 8 << 20;
  cluster.settings.unexpected_max_bytes = budget;
  cluster.settings.unexpected_strict = true;
  Seat& receiver = cluster.add();
  const Process& process = receiver.rank->process;
  std::vector<Seat*> senders;
  while (senders.size() < 4) exchange(cluster, *senders.emplace_back(&cluster.add()), receiver);
  const int64_t bytes_at_first = process.own_bytes;
  uint64_t sent = 0;
  for (const uint64_t end = cluster.world.now() + 3 * second_ns; cluster.ok() && cluster.world.now() < end;) {
    for (Seat* sender : senders) {
      while (cluster.ledger.send(*sender->rank, receiver, {.flags = FI_INJECT})) ++sent;
    }
    cluster.step();
  }
  EXPECT_GT(receiver.rank->stats().unexpected_bytes.get(), budget / 4U);
  EXPECT_LE(process.own_bytes - bytes_at_first, budget * 3 / 2);
  EXPECT_TRUE(cluster.warnings.mention("is stalled"));
  for (; sent != 0; --sent) {
    ASSERT_TRUE(cluster.ledger.receive(*receiver.rank));
    cluster.ledger.reap(*receiver.rank);
  }
  ASSERT_TRUE(cluster.settle());
  cluster.run_for(3 * second_ns);
  // Four empty slabs of 1 MiB are kept for the next burst.
  EXPECT_LE(process.own_bytes - bytes_at_first, (4 << 20) + (256 << 10));
}

// A floods B and then sends to C, while B waits for C, who waits for A.
SCENARIO(UnexpectedGrowth, LoansBreakACycleOfThreeRanks) {
  cluster.settings.unexpected_max_bytes = 1 << 20;
  Seat& a = cluster.add();
  Seat& b = cluster.add();
  Seat& c = cluster.add();
  for (int i = 0; i < 400; ++i) ASSERT_TRUE(cluster.ledger.send(*a.rank, b, {.length = 4096}));
  ASSERT_TRUE(
      cluster.run_until([&] { return cluster.ledger.live_operations() == 0; }, 30 * second_ns, "flood"));
  EXPECT_GT(b.rank->stats().loaned_bytes.get(), 0U);
  EXPECT_TRUE(cluster.warnings.mention("FI_PINION_UNEXPECTED_MAX"));
  for (const auto& [from, to] : {std::pair(&a, &c), std::pair(&c, &b)}) {
    const uint64_t received = cluster.ledger.tally().received;
    cluster.ledger.receive(*to->rank, {.from = from});
    cluster.ledger.send(*from->rank, *to);
    ASSERT_TRUE(cluster.run_until([&] { return cluster.ledger.tally().received > received; }, 30 * second_ns,
                                  "go round"));
  }
  ASSERT_TRUE(cluster.drain());
  EXPECT_EQ(b.rank->stats().loaned_bytes.get(), 0U);
}

}  // namespace
}  // namespace pinion::sim
