// Channel::abort on the verbs link: once it returns, nobody touches application memory.
#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "test/sim/cluster.h"
#include "test/sim/isolated.h"
#include "test/sim/link_user.h"

namespace pinion::sim {
namespace {

using Memory = std::vector<std::byte>;

constexpr size_t memory_bytes = 64 << 10;
constexpr std::byte offered{1}, reused{2};

bool holds_only(const Memory& memory, std::byte value) { return memory == Memory(memory.size(), value); }

struct Buffers {
  Memory own = Memory(memory_bytes, offered), far = Memory(memory_bytes);
};

// The first link is the one that aborts. The buffers outlive both.
struct Pair : Buffers, LinkPair {
  explicit Pair(const Profile& profile = mlx5_like) : LinkPair(profile) {}

  void abort() {
    const size_t upcalls = first.upcalls;
    first.call([this](Link& /*link*/) { out->abort(); });
    EXPECT_EQ(first.upcalls, upcalls) << "abort called upward";
  }
  void await_closing() {
    run_until([this] { return !first.closings.empty() && !second.closings.empty(); });
    EXPECT_EQ(first.closings, std::vector{0});
  }
};

// Whether a read that starts after `end` succeeds with what the owner has written since.
bool reads_later_bytes(const std::function<void(Pair&)>& end) {
  Pair pair;
  Exposure exposure;
  EXPECT_TRUE(pair.out->expose(pair.own.data(), memory_bytes, false, nullptr, exposure));
  end(pair);
  pair.out->withdraw(exposure);
  std::ranges::fill(pair.own, reused);
  const RemoteBuffer from{reinterpret_cast<uintptr_t>(pair.own.data()), exposure.key, exposure.rail_keys};
  EXPECT_GT(pair.in->read(pair.far.data(), exposure.length, from, nullptr, 1), 0);
  world().advance(10 * millisecond_ns);
  pair.await_closing();
  return pair.second.transfers == std::vector{0} && pair.far[0] == reused;
}

SCENARIO(Abort, ACachedRegistrationNoLongerServesThePeer) {
  EXPECT_TRUE(reads_later_bytes([](Pair& pair) { pair.out->close(); })) << "the control";
  EXPECT_FALSE(reads_later_bytes(&Pair::abort));
  EXPECT_TRUE(cluster.ok());
}

SCENARIO(Abort, TransfersInFlightTouchNothingAfterwards) {
  for (int round = 0; round < 60; ++round) {
    Pair pair(round % 2 == 0 ? mlx5_like : no_srq);
    const RemoteBuffer own = pair.first.add_region(pair.own);
    const RemoteBuffer far = pair.second.add_region(pair.far);
    const RemoteBuffer exposed{far.address, 1, {static_cast<uint32_t>(far.key)}};  // on rail 0
    const iovec own_piece{pair.own.data(), memory_bytes};
    const iovec far_piece{pair.far.data(), memory_bytes};
    const std::function<ssize_t()> starts[] = {
        [&] { return pair.out->read(pair.own.data(), memory_bytes, exposed, nullptr, 1); },
        [&] {
          return pair.out->rma_read({&own_piece, 1}, far, nullptr, 1);
        },
        [&] {
          return pair.out->rma_write({&own_piece, 1}, far, false, nullptr, 1);
        },
        [&] {
          return pair.in->rma_write({&far_piece, 1}, own, false, nullptr, 1);
        },
        [&] {
          return pair.in->rma_read({&far_piece, 1}, own, nullptr, 1);
        }};
    const auto& start = starts[round % std::size(starts)];
    pair.run_until([&] { return start() > 0; });
    cluster.world.faults.packet_loss = round < 30 ? 0 : 0.5;
    pair.abort();
    cluster.world.faults = {};
    std::ranges::fill(pair.own, reused);
    std::ignore = start();  // the peer has not heard yet
    cluster.world.advance(10 * millisecond_ns);
    pair.await_closing();
    EXPECT_TRUE(holds_only(pair.own, reused)) << "round " << round;
    EXPECT_EQ(std::ranges::count(pair.far, reused), 0) << "round " << round;
    EXPECT_TRUE(pair.first.transfers.empty());
  }
}

SCENARIO(Abort, PacketsStillArriveFromItAndFromOtherPeers) {
  Pair pair;
  LinkUser other(cluster.world.spawn(cluster.world.add_node(mlx5_like)), 3);
  other.connect(pair.first.name);
  pair.run_until([&] {
    other.progress();
    return other.channel_to(pair.first.name) != nullptr && pair.first.channel_to(other.name) != nullptr;
  });
  std::vector<uint64_t> numbers(40);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (const uint64_t number : numbers) {
    ASSERT_TRUE(LinkUser::send(*other.channel_to(pair.first.name), number));
    ASSERT_TRUE(LinkUser::send(*pair.out, number, {.more = true}));
  }
  const uint64_t began_ns = cluster.world.now();
  pair.abort();
  EXPECT_LT(cluster.world.now() - began_ns, 10 * millisecond_ns);
  pair.await_closing();
  EXPECT_EQ(pair.second.received[pair.first.name.port], numbers);
  EXPECT_EQ(pair.first.received[other.name.port], numbers);
}

SCENARIO(Abort, ASilentPeerDelaysItOnlyBriefly) {
  Pair pair;
  ASSERT_TRUE(LinkUser::send(*pair.out, 1));
  ASSERT_GT(pair.out->read(pair.own.data(), memory_bytes, pair.second.add_region(pair.far), nullptr, 1), 0);
  cluster.world.node_at(pair.second.name)->reachable = false;
  const uint64_t began_ns = cluster.world.now();
  pair.abort();
  EXPECT_LT(cluster.world.now() - began_ns, 110 * millisecond_ns);
  pair.run_until([&] { return !pair.first.closings.empty(); });
  EXPECT_TRUE(holds_only(pair.own, offered));
}

}  // namespace
}  // namespace pinion::sim
