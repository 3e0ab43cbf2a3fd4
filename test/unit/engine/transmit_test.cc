// Fences, the sender and the RMA initiator, each without the engine.
#include "engine/census.h"
#include "engine/rma/rma_initiator.h"
#include "engine/send/sender.h"
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

using wire::Kind;

class TransmitsTest : public OnePeer {
 protected:
  Transmit& accept_send(size_t length, uint64_t flags = 0) {
    return *transmits_.accept(peer_,
                              SendOperation{buffer(length), length, 0, FI_MSG | FI_COMPLETION | flags});
  }

  Summons summons_;
  Transmits transmits_{pools_.transmits, heap_, scheduler_, outbox_, completions_, summons_};
};

TEST_F(TransmitsTest, AFenceHoldsItselfAndLaterOperationsUntilEarlierOnesEnd) {
  Transmit& earlier = accept_send(1);
  Transmit& fenced = accept_send(1, FI_FENCE);
  Transmit& later = accept_send(1);
  EXPECT_EQ(transmits_.take_unfenced(peer_), nullptr);
  transmits_.finish(earlier, {});
  EXPECT_EQ(transmits_.take_unfenced(peer_), &fenced);
  EXPECT_EQ(transmits_.take_unfenced(peer_), &later);
}

TEST_F(TransmitsTest, WhereRmaCanPassPacketsAFenceWaitsForTheTargetToHandleThem) {
  channel_.limits.direct_rma = true;
  Transmits::note_unanswered_packet(peer_);
  Transmit& fenced = accept_send(1, FI_FENCE);
  EXPECT_EQ(transmits_.take_unfenced(peer_), nullptr);
  EXPECT_EQ(transmits_.take_unfenced(peer_), nullptr);
  take<wire::Prefix>(Kind::flush);
  EXPECT_TRUE(channel_.packets.empty());
  EXPECT_TRUE(transmits_.on_flushed(peer_, {}));
  EXPECT_EQ(transmits_.take_unfenced(peer_), &fenced);
}

TEST_F(TransmitsTest, AnInjectThatMayWaitHasItsOwnCopy) {
  memory_[0] = std::byte{1};
  const Transmit& send = accept_send(1, FI_INJECT);
  memory_[0] = std::byte{2};
  EXPECT_EQ(*send.buffers.start(), std::byte{1});
}

TEST_F(TransmitsTest, TheCensusFindsARequestThatNoQueueHolds) {
  const Census census(pools_, stats_, scheduler_);
  Transmit& send = accept_send(1);
  EXPECT_TRUE(census.list().at(0).orphaned);
  Sender::enqueue(send);
  EXPECT_FALSE(census.list().at(0).orphaned);
}

class SenderTest : public TransmitsTest {
 protected:
  void send(size_t length, uint64_t flags = 0) {
    Sender::enqueue(accept_send(length, flags));
    ASSERT_TRUE(sender_.serve(peer_));
  }

  Sender sender_{scheduler_, flow_, transmits_, sources_};
};

TEST_F(SenderTest, ChoosesOnePacketSegmentsOrAnAnnouncementBySize) {
  send(1024);
  take<wire::Envelope>(Kind::eager);
  send(1025);
  take<wire::FirstSegment>(Kind::first_segment);
  take<wire::Prefix>(Kind::segment);
  send(100000);
  const auto announcement = take<wire::Announce>(Kind::announce);
  EXPECT_EQ(outcomes().size(), 2U);
  sources_.on_done(peer_, {{}, announcement.stream.source, wire::Outcome::success});
  EXPECT_EQ(outcomes(), std::vector{0});
}

TEST_F(SenderTest, EachCompletionLevelWaitsForItsOwnAnswer) {
  send(8, FI_DELIVERY_COMPLETE);
  send(8, FI_TRANSMIT_COMPLETE);
  EXPECT_TRUE(outcomes().empty());
  sender_.on_confirmed(peer_, 1);
  EXPECT_EQ(outcomes().size(), 1U);
  EXPECT_TRUE(sender_.on_acks(peer_, 1));
  EXPECT_EQ(outcomes().size(), 1U);
  EXPECT_FALSE(sender_.on_acks(peer_, 1));
}

TEST_F(SenderTest, NothingPassesASendThatWaitsForCredit) {
  FlowControl::spend(peer_, wire::credit_floor - 500);
  send(1000);
  take<wire::Amount>(Kind::credit_request);
  EXPECT_FALSE(sender_.try_send(peer_, {buffer(1), 1, 0, FI_MSG}, completions_));
  flow_.on_credit(peer_, 2000);
  EXPECT_TRUE(sender_.serve(peer_));
  EXPECT_TRUE(sender_.try_send(peer_, {buffer(1), 1, 0, FI_MSG}, completions_));
}

class RmaInitiatorTest : public TransmitsTest {
 protected:
  void write(const RegionKey& key) {
    RmaInitiator::enqueue(
        *transmits_.accept(peer_, RmaOperation{buffer(8), 8, 0, FI_WRITE | FI_COMPLETION, 0, key.encode()}));
    ASSERT_TRUE(initiator_.serve(peer_));
  }

  RmaInitiator initiator_{regions_, scheduler_, outbox_, transmits_, sources_, sinks_};
};

TEST_F(RmaInitiatorTest, TheAdapterWritesToAPinnedRegionAndACountedOneIsToldAfterwards) {
  channel_.limits.direct_rma = true;
  write({.counted = true});
  EXPECT_TRUE(channel_.packets.empty());
  initiator_.on_direct_end(channel_.accesses.at(0).token, 0);
  take<wire::Accessed>(Kind::accessed);
  EXPECT_EQ(outcomes(), std::vector{0});
}

TEST_F(RmaInitiatorTest, OnlySoManyPacketsAreUnanswered) {
  for (size_t count = 0; count <= wire::max_unanswered; ++count) write({.software_only = true});
  EXPECT_EQ(channel_.packets.size(), wire::max_unanswered);
  EXPECT_TRUE(
      initiator_.on_write_reply(peer_, {{}, take<wire::Write>(Kind::write).request, wire::Outcome::denied}));
  EXPECT_EQ(outcomes(), std::vector{FI_EACCES});
  EXPECT_TRUE(initiator_.serve(peer_));
  EXPECT_EQ(channel_.packets.size(), wire::max_unanswered);
}

}  // namespace
}  // namespace pinion::test
