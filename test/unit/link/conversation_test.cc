// The local link treats an awaited reply specially. That must never cost a packet or a byte.
#include <random>

#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

class Conversation : public ::testing::Test {
 protected:
  // Enough rounds for both rings to be polled.
  void SetUp() override {
    for (uint32_t round = 0; round < 20; ++round) {
      asker.send(question, pattern(8, round));
      answerer.link->poll();
      answerer.send(answer, answerer.receive());
      asker.link->poll();
      ASSERT_EQ(asker.receive(), pattern(8, round));
    }
  }

  void ask_and_wait() {
    asker.send(question, pattern(8, 0));
    asker.link->poll();
  }

  Endpoint asker, answerer;
  Channel& question = asker.connect(answerer.port());
  Channel& answer = answerer.accept();
};

TEST_F(Conversation, AnAwaitedAnswerComesAloneAndTheRestAtTheNextPoll) {
  ask_and_wait();
  for (uint32_t count = 0; count < 5; ++count) answerer.send(answer, pattern(8, count));
  asker.link->poll();
  EXPECT_EQ(asker.packets.size(), 1U);
  asker.link->poll();
  EXPECT_EQ(asker.packets.size(), 5U);
}

TEST_F(Conversation, NobodySleepsOnWhatFollowsAnAnswer) {
  ask_and_wait();
  for (uint32_t count = 0; count < 2; ++count) answerer.send(answer, pattern(8, count));
  asker.link->poll();
  ASSERT_EQ(asker.packets.size(), 1U);
  EXPECT_FALSE(asker.link->prepare_sleep());
  asker.link->poll();
  EXPECT_EQ(asker.packets.size(), 2U);
}

TEST_F(Conversation, WaitingLeavesUnreadPacketsWhole) {
  std::mt19937 random(1);
  for (uint32_t round = 0; round < 300; ++round) {
    std::deque<Bytes> sent;
    for (uint32_t burst = random() % 200; burst > 0; --burst) {
      const size_t limits[] = {64, min_packet_bytes + 8, question.limits.packet_bytes + 1};
      Bytes packet = pattern(random() % limits[random() % 3], round);
      if (Endpoint::try_send(question, packet)) sent.push_back(std::move(packet));
      asker.link->poll();
    }
    for (const Bytes& packet : sent) ASSERT_EQ(answerer.receive(), packet) << "round " << round;
  }
}

TEST_F(Conversation, AFullRingRefusesEvenAnEmptyPacket) {
  while (Endpoint::try_send(question, pattern(8, 0))) continue;
  EXPECT_EQ(question.room_for(0), nullptr);
}

TEST_F(Conversation, APayloadOfWholeLinesIsAlignedWhateverItsHeader) {
  for (const size_t header_bytes : {8, 24, 40, 64}) {
    asker.send(question, pattern(header_bytes + 4096, 1));
    EXPECT_EQ(answerer.receive(), pattern(header_bytes + 4096, 1));
    EXPECT_EQ(answerer.last_packet_end % 64, 0U) << header_bytes;
  }
}

}  // namespace
}  // namespace pinion::test
