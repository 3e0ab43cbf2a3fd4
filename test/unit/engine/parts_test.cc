// The engine's parts, each against a simple model.
#include <gtest/gtest.h>

#include <deque>
#include <list>
#include <random>
#include <set>

#include "base/containers/pool.h"
#include "base/containers/slab_heap.h"
#include "base/os/system.h"
#include "engine/credit_ledger.h"
#include "engine/matcher.h"
#include "engine/peer.h"
#include "engine/states.h"

namespace pinion {
namespace {

constexpr size_t mebibyte = size_t{1} << 20;

TEST(Matcher, AgreesWithAScanOfBothQueues) {
  constexpr std::array<uint64_t, 6> masks{0, 0, uint64_t{1} << 40, 3, 0xffffffff, ~uint64_t{0}};
  for (unsigned seed = 1; seed <= 20; ++seed) {
    std::mt19937 random(seed);
    std::array<Peer, 3> peers;
    std::list<Receive> receives;
    std::list<Arrival*> arrivals;
    PoolStats memory;
    SlabHeap heap(memory);
    Matcher matcher(memory, heap);
    const unsigned tags = 1U << seed % 12;
    for (unsigned round = 0; round < 3000; ++round) {
      Peer* peer = &peers[random() % peers.size()];
      const uint64_t tag = random() % tags | uint64_t{random() % 2} << 40;
      if (random() % 100 < (round / 750 % 2 == 0 ? 15U : 85U)) {
        const auto expected = std::ranges::find_if(
            receives, [&](const Receive& each) { return selector_of(each).takes(peer, tag); });
        Receive* found = matcher.find_queued(peer, tag);
        ASSERT_EQ(found, expected == receives.end() ? nullptr : &*expected) << "seed " << seed;
        if (found == nullptr) {
          // Of many sizes, so that they lie in many slabs.
          void* block = heap.allocate(sizeof(Arrival) + round % 200);
          matcher.arrivals.add(*arrivals.emplace_back(new (block) Arrival{.peer = peer, .tag = tag}));
        } else {
          matcher.remove(*found);
          receives.erase(expected);
        }
        continue;
      }
      const Selector selector{random() % 2 == 0 ? peer : nullptr, tag,
                              masks[random() % 50 == 0 ? random() % masks.size() : 0]};
      const auto expected = std::ranges::find_if(
          arrivals, [&](const Arrival* each) { return selector.takes(each->peer, each->tag); });
      Arrival* found = matcher.arrivals.find(selector);
      ASSERT_EQ(found, expected == arrivals.end() ? nullptr : *expected) << "seed " << seed;
      if (found == nullptr) {
        Receive& receive = receives.emplace_back();
        receive.peer = selector.peer != nullptr ? peer : nullptr;
        receive.tag = tag;
        receive.ignore = selector.ignore;
        matcher.post(receive);
      } else {
        matcher.arrivals.remove(*found);
        heap.release(found);
        arrivals.erase(expected);
      }
    }
  }
}

TEST(ArrivalQueue, KeepsItsOrderWhileItsIndexesGrowAndAreFreed) {
  PoolStats memory;
  SlabHeap heap(memory);
  ArrivalQueue queue(heap);
  std::array<Peer, 2> peers;
  constexpr uint64_t tags = 20000;
  // The second burst reuses the numbers of slabs that the first gave back.
  for (int burst = 0; burst < 2; ++burst) {
    for (uint64_t index = 0; index < 3 * tags; ++index) {
      queue.add(*new (heap.allocate(200))
                    Arrival{.peer = &peers[index % 3 / 2], .tag = index / 3, .data = index});
      if (index % 3 == 2) {
        ASSERT_EQ(queue.find({nullptr, index / 3, 0})->data, index - 2);
      }
    }
    for (uint64_t tag = tags; tag-- > 0;) {
      const std::array<std::pair<const Peer*, uint64_t>, 3> steps{
          {{&peers[1], 2}, {nullptr, 0}, {peers.data(), 1}}};
      for (const auto& [from, offset] : steps) {
        Arrival* found = queue.find({from, tag, 0});
        ASSERT_NE(found, nullptr);
        ASSERT_EQ(found->data, 3 * tag + offset);
        queue.remove(*found);
        heap.release(found);
      }
      ASSERT_EQ(queue.find({nullptr, tag, 0}), nullptr);
    }
    EXPECT_TRUE(queue.empty());
  }
}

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
    blocks.emplace_back(static_cast<uint8_t*>(heap.allocate(sizeof(Arrival) + payload)),
                        sizeof(Arrival) + payload);
    ASSERT_LE(stats.in_use_bytes.get() - before, wire::message_cost(payload));
    std::memset(blocks.back().data(), static_cast<uint8_t>(payload + sizeof(Arrival)), blocks.back().size());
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

// Senders that answer at once.
class Credits : public testing::Test, protected CreditListener {
 protected:
  static constexpr size_t budget = 8 * mebibyte;
  static constexpr size_t cost = wire::message_cost(4096);

  void start(bool strict) {
    ledger_.emplace(budget, strict, static_cast<CreditListener&>(*this));
    for (CreditAccount& account : accounts_) ledger_->open(account);
  }
  void flood(CreditAccount& account) {
    while (true) {
      while (account.at_peer() >= cost) CreditLedger::hold(account, cost);
      ledger_->request(account, cost);
      answer_recalls();
      if (account.at_peer() < cost) return;
    }
  }
  void answer_recalls() {
    for (; !recalled_.empty(); recalled_.pop_front()) {
      CreditAccount& account = *recalled_.front();
      ASSERT_TRUE(
          ledger_->take_back(account, account.at_peer() - std::min(account.at_peer(), wire::credit_floor)));
    }
  }
  void tick() {
    ledger_->tick(100 * millisecond_ns);
    answer_recalls();
  }

  void credit_due(CreditAccount& account) noexcept override { account.owed = 0; }
  void recall_credit(CreditAccount& account) noexcept override { recalled_.push_back(&account); }
  void report_stall(CreditAccount& /*account*/) noexcept override { ++stalls_; }

  std::array<CreditAccount, 2> accounts_;
  std::optional<CreditLedger> ledger_;
  std::deque<CreditAccount*> recalled_;
  int stalls_ = 0;
};

TEST_F(Credits, AnIdlePeerGivesItsCreditToABusyOne) {
  start(true);
  for (int wish = 0; wish < 10; ++wish) ledger_->request(accounts_[0], 0);
  ASSERT_GT(accounts_[0].window, budget / 2);
  flood(accounts_[1]);
  EXPECT_EQ(accounts_[0].window, wire::credit_floor);
  EXPECT_GT(accounts_[1].held, budget - cost);
}

TEST_F(Credits, StrictModeLendsNothingAndReportsOnce) {
  start(true);
  for (int ticks = 0; ticks < 50; ++ticks) {
    flood(accounts_[0]);
    tick();
  }
  EXPECT_LE(accounts_[0].held, budget + wire::credit_floor);
  EXPECT_EQ(stalls_, 1);
}

TEST_F(Credits, LoansStartAfterASecondRunAtAnEighthASecondAndComeBack) {
  start(false);
  for (int ticks = 1; ticks <= 30; ++ticks) {
    for (CreditAccount& account : accounts_) flood(account);
    tick();
    ASSERT_EQ(ledger_->loaned() != 0, ticks > 10);
  }
  EXPECT_NEAR(static_cast<double>(ledger_->loaned()), budget / 4.0, budget / 100.0);
  for (CreditAccount& account : accounts_) {
    while (account.held != 0) ledger_->release(account, cost);
  }
  tick();
  EXPECT_EQ(ledger_->loaned(), 0U);
}

TEST_F(Credits, ASlowReceiverLendsNothing) {
  start(false);
  for (int ticks = 0; ticks < 100; ++ticks) {
    flood(accounts_[0]);
    if (ticks % 5 == 0) ledger_->release(accounts_[0], cost);
    tick();
  }
  EXPECT_EQ(ledger_->loaned(), 0U);
  EXPECT_EQ(stalls_, 0);
}

}  // namespace
}  // namespace pinion
