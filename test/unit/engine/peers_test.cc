// The peer table, the scheduler and the connections, each without the engine.
#include "engine/connection/connections.h"
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

constexpr Address some_address{.ip = {198, 51, 100, 1}, .port = 7, .family = AF_INET};

TEST(PeerTable, APeerThatDialledFirstGetsItsIndexLaterAndATwinKeepsItAlive) {
  AddressTable addresses;
  Stat count;
  PeerTable peers(addresses, count);
  Peer* peer = peers.find_or_add(some_address);
  EXPECT_EQ(peer->identity->index, FI_ADDR_NOTAVAIL);
  EXPECT_EQ(peers.address_inserted(addresses.insert(some_address)), peer);
  EXPECT_EQ(peers.address_inserted(addresses.insert(some_address)), peer);
  EXPECT_EQ(peer->identity->index, 0U);

  addresses.remove(0);
  EXPECT_EQ(peers.address_removed(0), nullptr);
  peers.free_if_unused(*peer);
  ASSERT_EQ(peers.known(1), peer);
  EXPECT_EQ(peer->identity->index, 1U);

  addresses.remove(1);
  EXPECT_EQ(peers.address_removed(1), peer);
  peers.free_if_unused(*peer);
  EXPECT_EQ(count.get(), 0U);
  int error = 0;
  EXPECT_EQ(peers.resolve(1, error), nullptr);
  EXPECT_EQ(error, FI_EINVAL);
}

TEST(Scheduler, ServesEachPeerOnceARoundAndRetriesBlockedOnesInTurn) {
  Scheduler scheduler;
  std::array<Peer, 40> peers;
  std::map<Peer*, int> served;
  for (Peer& peer : peers) {
    scheduler.schedule(peer);
    scheduler.schedule(peer);
  }
  for (int round = 0; round < 6; ++round) {
    scheduler.run([&](Peer& peer) {
      ++served[&peer];
      scheduler.block(peer);
    });
    EXPECT_FALSE(scheduler.has_scheduled());
    scheduler.retry_blocked(false);
  }
  for (Peer& peer : peers) EXPECT_EQ(served[&peer], 3);
}

TEST(Scheduler, RoomThatMayHaveComeIsOfferedToEveryBlockedPeerBeforeASleep) {
  Scheduler scheduler;
  std::array<Peer, 40> peers;
  for (Peer& peer : peers) scheduler.block(peer);
  EXPECT_TRUE(scheduler.prepare_sleep({}, false, 0));
  scheduler.retry_blocked(true);
  scheduler.run([](Peer& /*peer*/) {});
  EXPECT_FALSE(scheduler.prepare_sleep({}, false, 0));
  EXPECT_FALSE(scheduler.has_blocked());
}

class ConnectionsTest : public OnePeer, private RequestHolder {
 protected:
  ConnectionsTest() {
    channel_.peer_address = some_address;
    connections_.on_opened(channel_);
  }
  Peer& dialler() { return *static_cast<Peer*>(channel_.owner); }

  void fail_started(Peer& /*peer*/, Failure failure) noexcept override { started_.push_back(failure.error); }
  void fail_waiting(Peer& /*peer*/, Failure failure) noexcept override { waiting_.push_back(failure.error); }

  std::vector<int> started_, waiting_;
  AddressTable addresses_;
  PeerTable peers_{addresses_, stats_.peers, &member_};
  Connections connections_{{}, {this}, stats_, peers_, scheduler_, outbox_, flow_, completions_};
};

TEST_F(ConnectionsTest, ADeathFailsStartedAndWaitingRequests) {
  connections_.on_closed(channel_, FI_ECONNRESET, "it died");
  EXPECT_EQ(started_, std::vector{FI_ECONNRESET});
  EXPECT_EQ(waiting_, std::vector{FI_ECONNRESET});
  EXPECT_TRUE(dialler().connection->dead);
  EXPECT_EQ(stats_.failed_peers.get(), 1U);
}

TEST_F(ConnectionsTest, ARetirementMayBeDeclinedAndOneThatIsAgreedFailsNothingThatWaits) {
  connections_.retire_if_idle(dialler());
  take<wire::Prefix>(wire::Kind::retire);
  EXPECT_TRUE(connections_.on_keep(dialler(), {}));
  EXPECT_FALSE(connections_.on_keep(dialler(), {}));
  connections_.on_retire(dialler(), {});
  take<wire::Amount>(wire::Kind::goodbye);
  EXPECT_TRUE(channel_.closed);
  connections_.on_closed(channel_, 0, "");
  EXPECT_TRUE(waiting_.empty());
  EXPECT_FALSE(dialler().connection->dead);
}

TEST_F(ConnectionsTest, APeerThatWasGivenUpHasNotLeft) {
  ASSERT_TRUE(connections_.give_up(dialler()));
  EXPECT_EQ(take<wire::Prefix>(wire::Kind::retire).flags, wire::flag::idle);
  connections_.on_goodbye(dialler());
  connections_.on_closed(channel_, 0, "");
  EXPECT_TRUE(waiting_.empty());
  EXPECT_TRUE(dialler().connection->given_up);
  EXPECT_FALSE(dialler().connection->left_in_order);
}

TEST_F(ConnectionsTest, AConnectedEndpointsPeerIsNeverGivenUp) {
  connections_.on_closed(channel_, 0, "");
  channel_.owner = nullptr;
  channel_.peer_address.connection = 2;
  connections_.on_opened(channel_);
  EXPECT_FALSE(connections_.give_up(dialler()));
}

}  // namespace
}  // namespace pinion::test
