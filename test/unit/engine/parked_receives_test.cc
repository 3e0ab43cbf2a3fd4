#include "engine/parked_receives.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>

#include "engine/peer.h"

namespace pinion {
namespace {

class ParkedTest : public testing::Test {
 protected:
  bool park(Peer* peer, uint64_t tag, uint64_t ignore = 0, void* context = nullptr) {
    ParkedReceive* receive = table_.add(peer, tag, ignore);
    if (receive == nullptr) return false;
    receive->sequence = ++last_sequence_;
    receive->context = context;
    return true;
  }
  // 0 if nothing takes the message.
  uint64_t take(const Peer* from, uint64_t tag) {
    const ParkedReceive* receive = table_.find(from, tag);
    if (receive == nullptr) return 0;
    table_.remove(*receive);
    return receive->sequence;
  }

  std::array<Peer, 3> peers_;
  PoolStats memory_;
  ParkedReceives table_{memory_};
  uint64_t last_sequence_ = 0;
};

TEST_F(ParkedTest, AgreesWithAMapAsItGrowsAndShrinks) {
  for (const uint64_t ignore : {uint64_t{0}, uint64_t{1} << 32, uint64_t{0xffff0003}}) {
    std::mt19937_64 random(ignore);
    std::map<std::pair<const Peer*, uint64_t>, uint64_t> sequences;
    std::vector<uint64_t> tags(6000);
    for (uint64_t& tag : tags) tag = random() & ~ignore;
    const auto is_group_full = [&](const Peer* peer, uint64_t tag) {
      const auto group_of = [&](std::pair<const Peer*, uint64_t> key) {
        return ParkedReceives::hash_of(key.first, key.second) >>
               (64 - std::countr_zero(table_.capacity() / 16));
      };
      return std::ranges::count(sequences, group_of({peer, tag}),
                                [&](const auto& entry) { return group_of(entry.first); }) == 16;
    };
    const auto take_both = [&](const Peer* from, uint64_t tag) {
      auto oldest = sequences.find({from, tag});
      const auto any = sequences.find({nullptr, tag});
      if (any != sequences.end() && (oldest == sequences.end() || any->second < oldest->second)) oldest = any;
      const uint64_t expected = oldest == sequences.end() ? 0 : sequences.extract(oldest).mapped();
      ASSERT_EQ(take(from, tag | (random() & ignore)), expected);
    };
    for (int round = 0; round < 30000; ++round) {
      const uint64_t tag = tags[random() % tags.size()];
      Peer* peer = &peers_[random() % peers_.size()];
      if (random() % 3 == 0) {
        ASSERT_NO_FATAL_FAILURE(take_both(peer, tag));
      }
      if (random() % 4 == 0) peer = nullptr;
      if (park(peer, tag | (random() & ignore), ignore)) {
        ASSERT_TRUE(sequences.try_emplace({peer, tag}, last_sequence_).second);
      } else {
        ASSERT_TRUE(sequences.contains({peer, tag}) || is_group_full(peer, tag));
      }
    }
    ASSERT_EQ(table_.size(), sequences.size());
    while (!sequences.empty()) {
      const auto [peer, tag] = sequences.begin()->first;
      ASSERT_NO_FATAL_FAILURE(take_both(peer != nullptr ? peer : peers_.data(), tag));
      table_.trim();
      if (sequences.size() == 20) {
        EXPECT_LT(memory_.mapped_bytes.get(), memory_.peak_bytes.get() / 16);
      }
    }
    EXPECT_EQ(memory_.mapped_bytes.get(), 0U);
  }
}

TEST_F(ParkedTest, AnotherMaskWaitsUntilTheTableIsEmpty) {
  ASSERT_TRUE(park(nullptr, 4, 1));
  EXPECT_FALSE(park(nullptr, 8, 0));
  EXPECT_EQ(take(peers_.data(), 5), 1U);
  EXPECT_TRUE(park(nullptr, 8, 0));
  EXPECT_EQ(take(peers_.data(), 9), 0U);
}

TEST_F(ParkedTest, TagsThatCollideAreTurnedAwayAndTakeNoMemory) {
  std::vector<uint64_t> parked;
  size_t refused = 0;
  for (uint64_t tag = 0; refused < 20; ++tag) {
    if (ParkedReceives::hash_of(nullptr, tag) >> 52 != 0) continue;
    if (park(nullptr, tag)) {
      parked.push_back(tag);
    } else {
      ++refused;
    }
  }
  EXPECT_EQ(parked.size(), 16U);
  EXPECT_LT(memory_.peak_bytes.get(), 100'000U);
  for (const uint64_t tag : parked) EXPECT_NE(take(peers_.data(), tag), 0U);
}

TEST_F(ParkedTest, ATrimThatWouldOverflowAGroupLosesNothing) {
  std::vector<uint64_t> kept;
  constexpr uint64_t count = 20000;
  for (uint64_t tag = 0; tag < count; ++tag) ASSERT_TRUE(park(nullptr, tag));
  for (uint64_t tag = 0; tag < count; ++tag) {
    if (ParkedReceives::hash_of(nullptr, tag) >> 58 == 0 && kept.size() < 40) {
      kept.push_back(tag);
    } else {
      take(peers_.data(), tag);
    }
  }
  const uint64_t mapped = memory_.mapped_bytes.get();
  table_.trim();
  EXPECT_EQ(memory_.mapped_bytes.get(), mapped);
  while (!kept.empty()) {
    EXPECT_EQ(take(peers_.data(), kept.back()), kept.back() + 1);
    kept.pop_back();
    table_.trim();
    EXPECT_TRUE(kept.size() > 8 || memory_.mapped_bytes.get() < mapped) << "it never tried again";
  }
}

TEST_F(ParkedTest, CancelsFindEachReceiveOnceAndNoneThatHasMatched) {
  std::array<char, 300> contexts{};
  for (uint64_t tag = 0; tag < 3 * contexts.size(); ++tag) park(nullptr, tag, 0, &contexts[tag / 3]);
  for (uint64_t index = 0; index + 1 < contexts.size(); ++index) {
    take(peers_.data(), 3 * index + index % 3);
    for (int left = 2; left != 0; --left) {
      const ParkedReceive* found = table_.find_to_cancel(&contexts[index]);
      ASSERT_NE(found, nullptr);
      EXPECT_EQ(found->tag / 3, index);
      table_.remove(*found);
    }
    ASSERT_EQ(table_.find_to_cancel(&contexts[index]), nullptr);
  }
  EXPECT_EQ(table_.size(), 3U);

  // The index holds new receives off for a while only, and those that come then can be cancelled.
  size_t refused = 0;
  while (!park(nullptr, 5000, 0, &refused)) ASSERT_LT(++refused, table_.capacity());
  EXPECT_NE(refused, 0U);
  EXPECT_NE(table_.find_to_cancel(&refused), nullptr);
}

}  // namespace
}  // namespace pinion
