// Many ranks, many peers, and what each of them costs.
#include <fmt/core.h>

#include <cstdio>

#include "test/sim/cluster.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

constexpr Faults startup_faults{.handshake_loss = 0.1, .packet_loss = 0.001, .preemption = 0.001};
constexpr size_t ranks_per_node = 32;
// Short queues keep ten thousand clients small.
constexpr Profile client_adapter{.name = "client", .max_cqe = 63, .max_queue_depth = 16};

void add_ranks(Cluster& cluster, size_t count, std::initializer_list<Profile> profiles) {
  Node* node = nullptr;
  for (size_t i = 0; i < count; ++i) {
    if (i % ranks_per_node == 0)
      node = &cluster.world.add_node(profiles.begin()[i / ranks_per_node % profiles.size()]);
    cluster.add(*node);
  }
}

// Every rank sends to the one that is `distance` seats further on.
void shift(Cluster& cluster, size_t distance, size_t length) {
  const size_t count = cluster.seats.size();
  for (Seat& from : cluster.seats) {
    Seat& to = cluster.seats[(from.number + distance) % count];
    ASSERT_TRUE(cluster.ledger.send(*from.rank, to, {.length = length, .tag = distance}));
    ASSERT_TRUE(cluster.ledger.receive(*to.rank, {.capacity = length, .from = &from, .tag = distance}));
  }
}

void report(const std::string& figure) { std::puts(("             " + figure).c_str()); }

// Bruck's exchange, which MPIs use for short blocks: in step k, half of all blocks move 2^k ranks on.
SCENARIO(Scale, ThousandRanksFinishALogStepAllToAll) {
  constexpr size_t count = 1024 / slowdown;
  add_ranks(cluster, count, {mlx5_like, no_srq});
  cluster.world.faults = startup_faults;
  for (size_t distance = 1; distance < count; distance *= 2) {
    shift(cluster, distance, count / 2 * sizeof(uint64_t));
    ASSERT_TRUE(cluster.settle());
  }
  EXPECT_EQ(cluster.ledger.tally().received, count * std::countr_zero(count));
  EXPECT_GT(cluster.world.totals.lost_handshakes, count);
}

// Half a million connections take minutes and gigabytes: scripts/simulate --all-to-all runs it.
SCENARIO(Scale, DISABLED_ThousandRanksFinishADirectAllToAll) {
  const size_t count = chosen_number("SIM_RANKS", 1024);
  constexpr size_t window = 64;
  add_ranks(cluster, count, {mlx5_like});
  cluster.world.faults = startup_faults;
  for (size_t distance = 1; distance < count; ++distance) {
    shift(cluster, distance, 8);
    if (distance % window != 0 && distance != count - 1) continue;
    ASSERT_TRUE(cluster.settle());
    cluster.ledger.close_books();
  }
  EXPECT_EQ(cluster.ledger.tally().received, count * (count - 1));
  for (const Seat& seat : cluster.seats) ASSERT_EQ(seat.rank->stats().connected_peers.get(), count - 1);
}

SCENARIO(Scale, ConnectionStormLeavesOneConnectionForEachPair) {
  constexpr size_t count = 64;
  add_ranks(cluster, count, {mlx5_like, no_srq});
  cluster.world.faults = startup_faults;
  for (const size_t length : {8, 3000, 16}) {
    for (size_t distance = 1; distance < count; ++distance) shift(cluster, distance, length);
  }
  ASSERT_TRUE(cluster.settle());
  EXPECT_GT(cluster.world.totals.connection_requests, count * (count - 1) / 2) << "no connects crossed";
  // Accepted requests whose senders had given up live until their deadline.
  cluster.run_for(70 * second_ns);
  for (const Seat& seat : cluster.seats) {
    ASSERT_EQ(seat.rank->process.count("queue pair"), count - 1);
    ASSERT_EQ(seat.rank->stats().traffic[static_cast<size_t>(LinkKind::verbs)].connections.get(), count - 1);
  }
  EXPECT_EQ(cluster.warnings.shown, std::vector<std::string>{});
}

// An overloaded InfiniBand fabric, whose firmware makes a thousand queue pairs a second.
Profile crowded_adapter(Profile profile, size_t queue_pairs) {
  profile.max_queue_pairs = static_cast<int>(queue_pairs);
  profile.queue_pair_creation_ns = millisecond_ns;
  profile.is_infiniband = true;
  return profile;
}

// Finishes what was posted, and reports the time and the most that `seat` took for each of its peers.
void measure(Cluster& cluster, const char* what, const Seat& seat, int64_t bytes_before) {
  const uint64_t began_ns = cluster.world.now();
  int64_t peak_bytes = 0;
  const auto is_done = [&] {
    peak_bytes = std::max(peak_bytes, seat.rank->process.own_bytes - bytes_before);
    return cluster.ledger.is_settled();
  };
  ASSERT_TRUE(cluster.run_until(is_done, 300 * second_ns, what));
  const Totals& totals = cluster.world.totals;
  const size_t peers = cluster.seats.size() - 1;
  const double seconds = static_cast<double>(cluster.world.now() - began_ns) / second_ns;
  report(fmt::format(
      "{} with {} peers: {:.1f} s, {:.2f} ms and {} bytes for each; so far {} requests, {} path queries",
      what, peers, seconds, seconds * 1000 / static_cast<double>(peers),
      peak_bytes / static_cast<int64_t>(peers), totals.connection_requests, totals.path_queries));
  EXPECT_EQ(cluster.ledger.tally().failed, 0U);
  EXPECT_GT(totals.route_errors, 0U);
  EXPECT_GT(totals.refused_queue_pairs, 0U);
  EXPECT_EQ(cluster.warnings.shown, std::vector<std::string>{});
}

// A barrier: the root answers once all have reached it. scripts/simulate --crowded runs both at full size.
SCENARIO(Crowded, EveryRankDialsOneRoot) {
  const size_t count = chosen_number("SIM_ROOT_PEERS", 256);
  Profile root_adapter = crowded_adapter(mlx5_like, count / 4);
  root_adapter.max_backlog = std::min(root_adapter.max_backlog, static_cast<int>(count / 4));
  Seat& root = cluster.add(root_adapter);
  add_ranks(cluster, count, {crowded_adapter(client_adapter, 1024)});
  cluster.world.faults.busy_subnet_manager = 0.1;
  const int64_t bytes_before = root.rank->process.own_bytes;
  const std::vector<std::reference_wrapper<Seat>> peers(cluster.seats.begin() + 1, cluster.seats.end());
  for (Seat& peer : peers) {
    ASSERT_TRUE(cluster.ledger.send(*peer.rank, root));
    ASSERT_TRUE(cluster.ledger.receive(*peer.rank, {.from = &root}));
    ASSERT_TRUE(cluster.ledger.receive(*root.rank, {.from = &peer}));
  }
  measure(cluster, "gather", root, bytes_before);
  for (Seat& peer : peers) ASSERT_TRUE(cluster.ledger.send(*root.rank, peer));
  measure(cluster, "broadcast", root, bytes_before);
  const Totals& totals = cluster.world.totals;
  EXPECT_EQ(cluster.ledger.tally().received, 2 * count);
  EXPECT_LE(totals.path_queries - totals.route_errors, count + count / ranks_per_node);
  EXPECT_GT(totals.backlog_rejections, 0U);
}

SCENARIO(Crowded, AllRanksDialEachOther) {
  const size_t count = chosen_number("SIM_RANKS", 48);
  cluster.world.cores = ranks_per_node;
  add_ranks(cluster, count, {crowded_adapter(mlx5_like, std::min(count, ranks_per_node) * (count - 1) / 4)});
  cluster.world.faults.busy_subnet_manager = 0.1;
  const int64_t bytes_before = cluster.seats.front().rank->process.own_bytes;
  for (size_t distance = 1; distance < count; ++distance) shift(cluster, distance, 8);
  measure(cluster, "all-to-all", cluster.seats.front(), bytes_before);
  const Totals& totals = cluster.world.totals;
  EXPECT_EQ(cluster.ledger.tally().received, count * (count - 1));
  // Each rank learns one path to each node. A dial that the peer's own dial overtakes drops its query.
  EXPECT_LE(totals.path_queries - totals.route_errors - totals.abandoned_queries,
            count * ((count - 1) / ranks_per_node + 1));
  EXPECT_LE(totals.abandoned_queries, totals.path_queries / 20);
}

// Mappings count in full, touched or not. The queues that a driver allocates are not Pinion's own.
void hold_peers(Cluster& cluster, const Profile& profile, size_t count) {
  Seat& hub = cluster.add(profile);
  add_ranks(cluster, count, {client_adapter});
  std::vector<std::reference_wrapper<Seat>> peers(cluster.seats.begin() + 1, cluster.seats.end());
  const auto bytes_each = [&, start = hub.rank->process.own_bytes] {
    return (hub.rank->process.own_bytes - start) / static_cast<int64_t>(count);
  };
  for (const Seat& peer : peers) hub.rank->index_of(peer);
  const int64_t unconnected_bytes = bytes_each();

  for (Seat& peer : peers) {
    const bool hub_dials = peer.number % 2 == 0;
    ASSERT_TRUE(hub_dials ? cluster.ledger.send(*hub.rank, peer) : cluster.ledger.send(*peer.rank, hub));
    ASSERT_TRUE(
        cluster.ledger.receive(hub_dials ? *peer.rank : *hub.rank, {.from = hub_dials ? &hub : &peer}));
  }
  ASSERT_TRUE(cluster.settle());
  for (Seat& peer : peers) ASSERT_TRUE(cluster.ledger.rma(*hub.rank, peer));
  ASSERT_TRUE(cluster.settle());
  EXPECT_EQ(hub.rank->stats().connected_peers.get(), count);
  EXPECT_LE(unconnected_bytes, 256);
  EXPECT_LE(bytes_each(), 32 << 10);
  report(fmt::format("{}: {} bytes for each unconnected peer, {} for each of {} connected ones", profile.name,
                     unconnected_bytes, bytes_each(), count));
}

SCENARIO(Scale, OneEndpointHoldsTenThousandPeers) { hold_peers(cluster, mlx5_like, 10'000 / slowdown); }

SCENARIO(Scale, PeersStaySmallWithoutASharedReceiveQueue) {
  hold_peers(cluster, no_srq, 2000 / std::min<size_t>(slowdown, 2));
}

// Each client sends a large message and is sent one. Every second one is killed meanwhile.
void serve_clients(Cluster& cluster, Seat& server, Node& node, size_t count) {
  constexpr size_t length = 40'000;
  std::vector<Seat*> clients;
  while (clients.size() < count) {
    Seat& client = *clients.emplace_back(&cluster.add(node));
    cluster.ledger.send(*client.rank, server, {.length = length});
    cluster.ledger.receive(*server.rank, {.capacity = length, .from = &client});
    cluster.ledger.send(*server.rank, client, {.length = length});
    cluster.ledger.receive(*client.rank, {.capacity = length});
  }
  for (size_t i = 0; i < count; i += 2) {
    cluster.run_for(cluster.world.random.below(40 * microsecond_ns));
    cluster.kill(*clients[i]);
  }
  cluster.run_until([&] { return cluster.ledger.live_operations() == 0; }, 100 * second_ns,
                    "serve the clients");
  for (Seat* client : clients) {
    if (client->rank != nullptr) cluster.close(*client);
    server.rank->forget(*client);
  }
  cluster.drain();
}

SCENARIO(Scale, ClientsComeAndGoAndLeaveNothingBehind) {
  constexpr size_t batch = 25, batches = 5000 / batch / slowdown;
  Seat& server = cluster.add();
  Node& node = cluster.world.add_node(client_adapter);
  const Process& process = server.rank->process;
  const auto objects = [&] { return process.objects.size() - process.count("memory region"); };
  const size_t objects_at_first = objects();
  int64_t early_bytes = 0;
  size_t early_regions = 0;
  for (size_t i = 0; i < batches && cluster.ok(); ++i) {
    serve_clients(cluster, server, node, batch);
    if (i != batches / 5) continue;
    early_bytes = process.own_bytes;
    early_regions = process.count("memory region");
  }
  cluster.run_for(70 * second_ns);
  EXPECT_GT(cluster.ledger.tally().failed, batches);
  EXPECT_EQ(server.rank->stats().peers.get(), 0U);
  EXPECT_EQ(objects(), objects_at_first);
  EXPECT_LE(process.count("memory region"), early_regions + 2 * batch);
  EXPECT_LE(process.own_bytes, early_bytes + (64 << 10));
  report(fmt::format("{} clients: the server grew by {} bytes after the first fifth", batch * batches,
                     process.own_bytes - early_bytes));
}

}  // namespace
}  // namespace pinion::sim
