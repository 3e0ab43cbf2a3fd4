// When a peer that keeps us waiting is woken, on a clock that the test turns.
#include "engine/peer/waker.h"

#include "engine/rma/rma_initiator.h"
#include "engine/send/sender.h"
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

constexpr uint64_t microsecond = 1000;

class WakerTest : public OnePeer {
 protected:
  // The times of the wake-ups in the next so many microseconds, from now.
  std::vector<uint64_t> wakes_within(uint64_t span_us) {
    std::vector<uint64_t> times;
    for (uint64_t time = 0; time <= span_us; time += 100, now_ns_ += 100 * microsecond) {
      waker_.scan(now_ns_);
      if (std::exchange(channel_.wakes, 0) != 0) times.push_back(time);
    }
    return times;
  }
  void write(size_t length) {
    RmaOperation operation{};
    operation.buffers = buffer(length);
    operation.length = length;
    operation.flags = FI_WRITE | FI_COMPLETION;
    RmaInitiator::enqueue(*transmits_.accept(peer_, operation));
    ASSERT_TRUE(initiator_.serve(peer_));
    scheduler_.note_waiting(peer_);
  }

  uint64_t now_ns_ = 1;
  Summons summons_;
  Transmits transmits_{pools_.transmits, heap_, scheduler_, outbox_, completions_, summons_};
  RmaInitiator initiator_{regions_, scheduler_, outbox_, transmits_, sources_, sinks_};
  Waker waker_{scheduler_};
};

using Times = std::vector<uint64_t>;

TEST_F(WakerTest, APeerWithNothingOutstandingIsForgotten) {
  scheduler_.note_waiting(peer_);
  EXPECT_EQ(wakes_within(1000), Times{});
  EXPECT_FALSE(scheduler_.has_waiting());
}

TEST_F(WakerTest, TheDelayDoublesUntilThePeersOwnLookHasCome) {
  write(8);
  EXPECT_EQ(wakes_within(1'000'000), (Times{200, 600, 1400, 3000, 6200, 12'600, 25'400, 51'000, 102'200}));
  EXPECT_EQ(waker_.scan(now_ns_), 0U) << "a sleeper needs no alarm any more";
}

TEST_F(WakerTest, AnAnswerBeginsTheWaitAgain) {
  write(8);
  for (int round = 0; round < 10; ++round) {
    EXPECT_EQ(wakes_within(100), Times{});
    Waker::note_answer(peer_);
  }
  EXPECT_EQ(waker_.scan(now_ns_), 200 * microsecond);
}

TEST_F(WakerTest, FruitlessWakesDelayThoseForLaterTransfersUntilOneHelps) {
  write(1 << 20);
  EXPECT_EQ(wakes_within(1000), (Times{200, 600}));
  Waker::note_answer(peer_);
  EXPECT_EQ(wakes_within(1000), Times{800});
  waker_.on_helped(peer_, {});
  Waker::note_answer(peer_);
  EXPECT_EQ(wakes_within(300), Times{200});
}

TEST_F(WakerTest, ASlowTransferDoesNotDelayTheWakeForASmallWrite) {
  write(1 << 20);
  wakes_within(1'000'000);
  write(8);
  EXPECT_EQ(wakes_within(300), Times{200});
}

}  // namespace
}  // namespace pinion::test
