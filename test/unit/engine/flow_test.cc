// The outbox, flow control and completions, each without the engine.
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

using wire::Kind;
using OutboxTest = OnePeer;
using FlowControlTest = OnePeer;
using CompletionsTest = OnePeer;

TEST_F(OutboxTest, ControlPacketsWaitForRoomAndKeepTheirOrder) {
  channel_.room = 0;
  outbox_.send_control(peer_, wire::Prefix{Kind::retire});
  channel_.room = 1;
  outbox_.send_control(peer_, wire::Prefix{Kind::keep});
  EXPECT_TRUE(scheduler_.has_scheduled());
  EXPECT_FALSE(Outbox::serve(peer_));
  take<wire::Prefix>(Kind::retire);
  EXPECT_TRUE(Outbox::serve(peer_));
  take<wire::Prefix>(Kind::keep);
}

TEST_F(OutboxTest, ABacklogPastItsLimitStopsTheConnection) {
  channel_.room = 0;
  for (size_t bytes = 0; bytes <= Backlog::max_bytes; bytes += 1024)
    outbox_.send_control(peer_, wire::Data{{Kind::data}}, buffer(1024), 1024);
  EXPECT_FALSE(peer_.outbox->writable);
  EXPECT_EQ(peer_.outbox->fault.error, FI_ENOMEM);
}

TEST_F(FlowControlTest, AcksAndCreditRideOnAnyPacketOrElseOnOneOfTheirOwn) {
  flow_.pass(peer_, 200);
  flow_.acknowledge(peer_, wire::flag::wants_ack);
  outbox_.send_control(peer_, wire::Prefix{Kind::keep});
  const auto carrier = take<wire::Prefix>(Kind::keep);
  EXPECT_EQ(carrier.credit, 200U);
  EXPECT_EQ(carrier.acks, 1U);
  EXPECT_TRUE(FlowControl::serve(peer_));
  EXPECT_TRUE(channel_.packets.empty());

  flow_.acknowledge(peer_, wire::flag::wants_ack);
  EXPECT_TRUE(FlowControl::serve(peer_));
  EXPECT_EQ(take<wire::Prefix>(Kind::credit).acks, 1U);
}

TEST_F(FlowControlTest, AsksOnceForCreditAndReturnsAllButTheFloor) {
  flow_.request_credit(peer_, 300);
  flow_.request_credit(peer_, 300);
  EXPECT_EQ(take<wire::Amount>(Kind::credit_request).value, 300U);
  EXPECT_TRUE(channel_.packets.empty());
  flow_.on_credit(peer_, 5000);
  flow_.on_credit_recall(peer_, {});
  EXPECT_EQ(take<wire::Amount>(Kind::credit_returned).value, 5000U);
  EXPECT_EQ(peer_.flow->credit, wire::credit_floor);
}

TEST_F(CompletionsTest, ASuccessIsAlwaysCountedAndAFailureAlwaysHasAnEntryThatNamesThePeer) {
  completions_.received(0, {}, peer_);
  EXPECT_TRUE(queue_.empty());
  EXPECT_EQ(counter_.value(), 1U);
  completions_.receive_failed({}, &peer_, {FI_EIO, "it broke"}, 0);
  EXPECT_EQ(queue_.pop_failure()->reason,
            "peer " + peer_.identity->address.text() + " (fi_addr 0): it broke");
  EXPECT_EQ(counter_.errors(), 1U);
  completions_.unbind();
  completions_.received(FI_COMPLETION, {}, peer_);
  EXPECT_TRUE(queue_.empty());
}

}  // namespace
}  // namespace pinion::test
