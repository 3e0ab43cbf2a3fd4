// The receiver and the RMA target, each without the engine.
#include "engine/receive/receiver.h"
#include "engine/rma/rma_target.h"
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

using wire::Kind;

constexpr std::array<std::byte, 8> eight_bytes{std::byte{1}, std::byte{2}};

class ReceiverTest : public OnePeer {
 protected:
  ReceiverTest() { member_.receiver = &receiver_; }

  ReceiveOperation receive_of(size_t length, uint64_t flags = 0) {
    return {buffer(length), length, 0, FI_MSG | FI_COMPLETION | flags, 0, 0, this};
  }
  bool arrive() { return receiver_.on_eager(peer_, {{Kind::eager}}, eight_bytes); }

  Receiver receiver_{heap_, scheduler_, outbox_, flow_, sinks_};
};

TEST_F(ReceiverTest, AnUnexpectedMessageHoldsCreditUntilItIsTakenAndNoneMayComeWithout) {
  size_t count = 0;
  while (arrive()) ++count;
  EXPECT_EQ(count, wire::credit_floor / wire::message_cost(8));
  EXPECT_EQ(receiver_.post(inbox_, receive_of(4), nullptr), Receiver::Posting::matched);
  EXPECT_EQ(outcomes(), std::vector<int>{FI_ETRUNC});
  EXPECT_EQ(peer_.flow->account.held, (count - 1) * wire::message_cost(8));
}

TEST_F(ReceiverTest, AReceiveMayTakeAMessageThatIsStillArriving) {
  ASSERT_TRUE(receiver_.on_first_segment(peer_, {{Kind::first_segment}, 0, 0, 16}, eight_bytes));
  EXPECT_FALSE(arrive()) << "no message starts between the segments of another";
  EXPECT_EQ(receiver_.post(inbox_, receive_of(16), &peer_), Receiver::Posting::matched);
  EXPECT_FALSE(Receiver::cancel(inbox_, this));
  ASSERT_TRUE(receiver_.on_segment(peer_, {}, eight_bytes));
  EXPECT_EQ(outcomes(), std::vector{0});
  EXPECT_EQ(memory_[1], std::byte{2});
  EXPECT_EQ(memory_[9], std::byte{2});
}

TEST_F(ReceiverTest, AClaimedMessageIsHiddenFromOtherReceives) {
  ASSERT_TRUE(arrive());
  EXPECT_EQ(Receiver::peek(inbox_, receive_of(0, FI_PEEK | FI_CLAIM), nullptr), 0);
  EXPECT_EQ(receiver_.post(inbox_, receive_of(8), nullptr), Receiver::Posting::waits);
  EXPECT_EQ(Receiver::receive_claimed(inbox_, receive_of(8, FI_CLAIM)), 0);
  EXPECT_TRUE(Receiver::cancel(inbox_, this));
  EXPECT_EQ(outcomes(), (std::vector{0, 0, FI_ECANCELED}));
}

TEST_F(ReceiverTest, TheLastMessageInAMultiReceiveBufferReleasesIt) {
  inbox_.min_multi_receive_bytes = 8;
  ASSERT_NE(receiver_.post_multi_receive(inbox_, receive_of(20, FI_MULTI_RECV), nullptr),
            Receiver::Posting::refused);
  ASSERT_TRUE(arrive() && arrive());
  EXPECT_EQ(queue_.pop().flags & FI_MULTI_RECV, 0U);
  EXPECT_EQ(queue_.pop().flags & FI_MULTI_RECV, FI_MULTI_RECV);
  EXPECT_EQ(pools_.receives.live(), 0U);
}

class RmaTargetTest : public OnePeer {
 protected:
  const Region& expose(Access access) {
    return regions_.insert(reinterpret_cast<uintptr_t>(memory_.data()), 16, access, {}, false);
  }
  wire::Outcome write(uint64_t address, uint64_t key) {
    EXPECT_TRUE(target_.on_write(peer_, {{Kind::write}, 1, address, key}, eight_bytes));
    return take<wire::Status>(Kind::write_reply).outcome;
  }

  RmaTarget target_{regions_, outbox_, sources_, sinks_};
};

TEST_F(RmaTargetTest, AWriteNeedsTheKeyTheRangeAndTheRight) {
  const Region& region = expose(Access::remote_write);
  EXPECT_EQ(write(region.address, region.key + 1), wire::Outcome::denied);
  EXPECT_EQ(write(region.address - 1, region.key), wire::Outcome::denied);
  EXPECT_EQ(write(region.address + 9, region.key), wire::Outcome::denied);
  EXPECT_EQ(write(region.address, expose(Access::remote_read).key), wire::Outcome::denied);
  EXPECT_EQ(std::ranges::count(std::span(memory_).first(32), std::byte{}), 32);
  EXPECT_EQ(write(region.address + 8, region.key), wire::Outcome::success);
  EXPECT_EQ(memory_[9], std::byte{2});
  EXPECT_EQ(counter_.value(), 1U);
}

TEST_F(RmaTargetTest, AnAtomicWhoseWholeRangeDoesNotFitChangesNothing) {
  const Region& region = expose(Access::remote_write);
  for (const uint32_t length : {24, 16}) {
    EXPECT_EQ(memory_[0], std::byte{});
    EXPECT_TRUE(target_.on_atomic(
        peer_, {{Kind::atomic}, 1, region.address, region.key, 0, length, 0, 8, FI_UINT64, FI_SUM},
        eight_bytes));
  }
  EXPECT_EQ(take<wire::Status>(Kind::atomic_reply).outcome, wire::Outcome::denied);
  EXPECT_EQ(memory_[0], std::byte{1});
}

}  // namespace
}  // namespace pinion::test
