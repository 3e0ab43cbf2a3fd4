// The requests' state machines, and the memory that requests and unexpected messages come from.
#include "engine/request/requests.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

namespace pinion {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;

TEST(States, EveryStateThatCanBeReachedCanEndAndNoEndHasAnExit) {
  using enum RequestState;
  constexpr std::array first{posted, fenced, fenced, fenced, fenced, announced, reading};
  for (size_t index = 0; index < request_kind_count; ++index) {
    const auto kind = static_cast<RequestKind>(index);
    const auto reachable_from = [kind](RequestState start) {
      std::set<RequestState> seen{start};
      for (size_t pass = 0; pass < request_state_count; ++pass) {
        for (size_t to = 0; to < request_state_count; ++to) {
          const auto leads_there = [&](RequestState from) {
            return may_step(kind, from, static_cast<RequestState>(to));
          };
          if (std::ranges::any_of(seen, leads_there)) seen.insert(static_cast<RequestState>(to));
        }
      }
      return seen;
    };
    for (const RequestState state : reachable_from(first[index])) {
      const auto onward = reachable_from(state);
      const bool ended = state == done || state == failed;
      EXPECT_TRUE(ended ? onward.size() == 1 : onward.contains(done) && may_step(kind, state, failed))
          << name_of(kind) << " " << name_of(state);
    }
  }
}

struct Item {
  PoolId id;
  std::array<char, 100> filler;
};

TEST(Pool, AStaleOrForgedNameFindsNothingEvenAfterATrim) {
  Stat live;
  PoolStats memory;
  Pool<Item> pool(live, memory);
  std::vector<PoolId> ids;
  for (int count = 0; count < 20000; ++count) ids.push_back(pool.acquire()->id);
  const uint64_t peak = memory.mapped_bytes.get();
  for (size_t index = 0; index + 1 < ids.size(); ++index) pool.release(*pool.find(ids[index]));
  for (int call = 0; call < 10; ++call) pool.trim();
  EXPECT_LT(memory.mapped_bytes.get(), peak / 10);
  EXPECT_EQ(memory.peak_bytes.get(), peak);

  for (int count = 0; count < 20000; ++count) ASSERT_NE(pool.acquire(), nullptr);
  EXPECT_EQ(pool.find(ids.back())->id, ids.back());
  ids.back() = ~uint64_t{0};
  ids.push_back(0);
  for (const PoolId id : ids) ASSERT_EQ(pool.find(id), nullptr);
  EXPECT_EQ(live.get(), 20001U);
}

TEST(SlabHeap, BlocksDoNotOverlapCostNoMoreThanTheirCreditAndGoBack) {
  PoolStats stats;
  SlabHeap heap(stats);
  std::mt19937 random(1);
  std::vector<std::span<uint8_t>> blocks;
  for (int count = 0; count < 3000; ++count) {
    const size_t payload = random() % (wire::max_segmented_bytes >> random() % 17);
    const size_t before = stats.in_use_bytes.get();
    blocks.emplace_back(static_cast<uint8_t*>(heap.allocate(sizeof(UnexpectedMessage) + payload)),
                        sizeof(UnexpectedMessage) + payload);
    ASSERT_LE(stats.in_use_bytes.get() - before, wire::message_cost(payload));
    std::memset(blocks.back().data(), static_cast<uint8_t>(payload + sizeof(UnexpectedMessage)),
                blocks.back().size());
  }
  std::ranges::shuffle(blocks, random);
  for (const auto block : blocks) {
    ASSERT_EQ(block.front(), static_cast<uint8_t>(block.size()));
    ASSERT_EQ(block.back(), static_cast<uint8_t>(block.size()));
    heap.release(block.data());
  }
  EXPECT_EQ(stats.in_use_bytes.get(), 0U);
  EXPECT_LE(stats.mapped_bytes.get(), 4 * mebibyte);
  EXPECT_GT(stats.peak_bytes.get(), 16 * mebibyte);
  EXPECT_EQ(heap.allocate(SlabHeap::max_block_bytes + 1), nullptr);
}

}  // namespace
}  // namespace pinion
