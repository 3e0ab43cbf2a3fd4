// Sources and sinks, without the engine.
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

using wire::Kind;

class TransfersTest : public OnePeer, protected TransferClient {
 protected:
  void on_transfer_end(const Transfer& /*transfer*/, Failure failure) noexcept override {
    ends_.push_back(failure.error);
  }

  std::vector<int> ends_;
};

TEST_F(TransfersTest, ASourceKeepsTwoChunksOutAndCopiesTheRestWhenItCannotPin) {
  channel_.pinnable_bytes = 1000;
  Source* source = sources_.make(peer_, *this, {memory_.data(), 3000}, 3000);
  sources_.answer(*source, 9, false);
  EXPECT_EQ(take<wire::Offer>(Kind::offer).offset, 0U);
  EXPECT_EQ(take<wire::Offer>(Kind::offer).offset, 1000U);
  EXPECT_FALSE(sources_.on_done(peer_, {{}, source->id, wire::Outcome::success})) << "not all was offered";

  channel_.pinnable_bytes = 0;
  EXPECT_TRUE(sources_.on_release(peer_, {{}, source->id, 0}));
  EXPECT_TRUE(peer_.copying->empty()) << "its other chunk may yet free a pin";
  EXPECT_TRUE(sources_.on_release(peer_, {{}, source->id, 1000}));
  EXPECT_TRUE(sources_.serve(peer_));
  EXPECT_EQ(take<wire::Data>(Kind::data).offset, 2000U);
  EXPECT_TRUE(sources_.on_done(peer_, {{}, source->id, wire::Outcome::success}));
  EXPECT_EQ(ends_, std::vector{0});
  EXPECT_EQ(channel_.exposures, 0);
}

TEST_F(TransfersTest, ASinkReadsTheFirstWindowAndPullsTheRest) {
  Sink* sink = sinks_.make(peer_, *this, {memory_.data(), 3000}, 3000);
  const PoolId id = sink->id;
  sinks_.pull(*sink, {9, 3000, {0, 0, 1000}}, false);
  EXPECT_EQ(take<wire::Pull>(Kind::pull).begin, 1000U);
  EXPECT_FALSE(sinks_.on_offer(peer_, {{}, id, 9, 1000, {0, 0, 2001}}));
  EXPECT_TRUE(sinks_.on_offer(peer_, {{}, id, 9, 1000, {0, 0, 2000}}));
  sinks_.on_read_end(channel_.accesses.at(0).token, 0);
  take<wire::Release>(Kind::release);
  EXPECT_TRUE(ends_.empty());
  sinks_.on_read_end(channel_.accesses.at(1).token, 0);
  EXPECT_EQ(take<wire::Status>(Kind::done).request, 9U);
  EXPECT_EQ(ends_, std::vector{0});
  EXPECT_TRUE(sinks_.on_offer(peer_, {{}, id, 9, 0, {0, 0, 1}})) << "a stale name is no fault";
}

TEST_F(TransfersTest, ASinkThatCannotPinAsksForPackets) {
  channel_.pinnable_bytes = 0;
  Sink* sink = sinks_.make(peer_, *this, {memory_.data(), 2}, 2);
  sinks_.pull(*sink, {9, 2, {0, 0, 2}}, false);
  EXPECT_EQ(take<wire::Pull>(Kind::pull).prefix.flags, wire::flag::copy);
  EXPECT_TRUE(sinks_.on_data(peer_, {{}, sink->id, 9, 0}, std::array{std::byte{1}, std::byte{2}}));
  EXPECT_EQ(memory_[1], std::byte{2});
  EXPECT_EQ(ends_, std::vector{0});
}

}  // namespace
}  // namespace pinion::test
