// The matcher and its index by themselves.
#include "engine/receive/matcher.h"

#include <gtest/gtest.h>

#include <list>
#include <numeric>
#include <random>

#include "engine/peer/peer_table.h"

namespace pinion {
namespace {

// Keeps both queues as plain lists too.
class MatcherTest : public testing::Test {
 protected:
  void arrive(Peer* peer, uint64_t tag) {
    const auto expected = std::ranges::find_if(
        receives_, [&](const Receive& each) { return selector_of(each).takes(peer, tag); });
    Receive* found = matcher_.find_receive(peer, tag);
    ASSERT_EQ(found, expected == receives_.end() ? nullptr : &*expected);
    if (found == nullptr) {
      UnexpectedMessage& message = messages_.emplace_back();
      message.peer = peer;
      message.tag = tag;
      return matcher_.add(message);
    }
    matcher_.remove(*found);
    receives_.erase(expected);
  }

  void post(Peer* peer, uint64_t tag, uint64_t ignore) {
    const Selector selector{peer, tag, ignore};
    const auto expected = std::ranges::find_if(
        messages_, [&](const UnexpectedMessage& each) { return selector.takes(each.peer, each.tag); });
    UnexpectedMessage* found = matcher_.find_message(selector);
    ASSERT_EQ(found, expected == messages_.end() ? nullptr : &*expected);
    if (found == nullptr) {
      Receive& receive = receives_.emplace_back();
      receive.peer = peer;
      receive.tag = tag;
      receive.ignore = ignore;
      receive.context = &receive;
      return matcher_.add(receive);
    }
    matcher_.remove(*found);
    messages_.erase(expected);
  }

  void cancel(std::list<Receive>::iterator receive) {
    ASSERT_EQ(matcher_.find_by_context(&*receive), &*receive);
    matcher_.remove(*receive);
    receives_.erase(receive);
  }

  std::array<Peer, 3> peers_;
  PoolStats memory_;
  SlabHeap heap_{memory_};
  std::list<Receive> receives_;
  std::list<UnexpectedMessage> messages_;
  Matcher matcher_{heap_};
};

TEST_F(MatcherTest, AgreesWithAScanOfBothQueuesWithFewPatternsOrTooMany) {
  constexpr std::array<uint64_t, 4> masks{0, uint64_t{1} << 40, 0xffffffff, ~uint64_t{0}};
  for (unsigned seed = 1; seed <= 16 && !HasFatalFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const unsigned tags = 1U << seed % 12;
    for (unsigned round = 0; round < 3000 && !HasFatalFailure(); ++round) {
      Peer* peer = &peers_[random() % peers_.size()];
      const uint64_t tag = random() % tags | uint64_t{random() % 2} << 40;
      const uint64_t mask =
          seed % 4 == 0 ? uint64_t{random() % 200} << 48 : masks[random() % 20 / 16 * (round % 4)];
      if (random() % 100 < (round / 750 % 2 == 0 ? 15U : 85U)) {
        arrive(peer, tag);
      } else if (random() % 10 == 0 && !receives_.empty()) {
        cancel(std::next(receives_.begin(), static_cast<ptrdiff_t>(random() % receives_.size())));
      } else {
        post(random() % 2 == 0 ? peer : nullptr, tag, mask);
      }
    }
    while (!receives_.empty()) cancel(receives_.begin());
    while (!messages_.empty()) post(nullptr, 0, ~uint64_t{0});
    EXPECT_EQ(memory_.in_use_bytes.get(), 0U);
  }
}

TEST_F(MatcherTest, AReceiveThatNamesASourceTakesTheMessagesOfItsFollowers) {
  auto& [source, follower, other] = peers_;
  PeerTable::set_source(follower, source);
  for (const uint64_t depth : {2, 100}) {
    for (uint64_t tag = 0; tag < depth; ++tag) post(&source, tag, 0);
    arrive(&other, depth - 1);
    for (uint64_t tag = depth; tag-- > 0;) arrive(&follower, tag);
    EXPECT_TRUE(receives_.empty());
    for (uint64_t tag = 0; tag < depth; ++tag) arrive(&follower, tag);
    for (uint64_t tag = depth; tag-- > 0;) post(&source, tag, 0);
    ASSERT_EQ(messages_.size(), 1U);
    post(&other, depth - 1, 0);
  }
}

TEST_F(MatcherTest, TrafficThatMatchesInOrderBuildsNoIndex) {
  for (uint64_t tag = 0; tag < 1000; ++tag) post(nullptr, tag, 0);
  arrive(peers_.data(), 0);
  EXPECT_EQ(memory_.peak_bytes.get(), 0U);
  arrive(peers_.data(), 2);
  EXPECT_NE(memory_.peak_bytes.get(), 0U);
}

// Counts the items that a queue of this depth hashes or compares, for each that is found in random order.
double looks_for_each(size_t depth, unsigned key_shift) {
  struct Item : Indexed {
    uint64_t key;
  };
  PoolStats memory;
  SlabHeap heap(memory);
  std::vector<Item> items(depth);
  IndexedQueue<Item, 1> queue(heap);
  std::vector<Item*> order;
  for (Item& item : items) {
    item.key = uint64_t{order.size()} << key_shift;
    queue.push_back(*order.emplace_back(&item));
  }
  std::ranges::shuffle(order, std::mt19937(1));
  size_t looks = 0;
  for (Item* item : order) {
    EXPECT_EQ(queue.find_key(0, item->key, [&looks](const Item& each) { return ++looks, each.key; }), item);
    queue.remove(*item);
  }
  return static_cast<double>(looks) / static_cast<double>(depth);
}

TEST(IndexedQueue, ASearchLooksAtAFewItemsAtAnyDepth) {
  for (const unsigned key_shift : {0, 6, 16, 32, 44}) {
    for (const size_t depth : {500, 5000, 50000}) EXPECT_LT(looks_for_each(depth, key_shift), 4) << key_shift;
  }
}

}  // namespace
}  // namespace pinion
