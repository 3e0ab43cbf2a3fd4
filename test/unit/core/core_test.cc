#include <gtest/gtest.h>
#include <malloc.h>
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <thread>

#include "core/address_table.h"
#include "core/completion_queue.h"
#include "core/counter.h"
#include "core/region_table.h"

namespace pinion {
namespace {

bool rings(const Bell& bell) {
  pollfd entry{.fd = bell.fd(), .events = POLLIN};
  return poll(&entry, 1, 0) == 1;
}

// From the range that is reserved for benchmarks, so that none is this node's.
Address remote(uint32_t number) {
  return {.ip = {198, 18, static_cast<uint8_t>(number >> 8), static_cast<uint8_t>(number)},
          .port = static_cast<uint16_t>(1 + (number >> 16)),
          .family = AF_INET};
}

std::mt19937 seeded(unsigned seed) { return std::mt19937(seed); }

TEST(CompletionQueue, KeepsSuccessesAndFailuresInOrderWhileItGrows) {
  auto random = seeded(1);
  CompletionQueue queue(1);
  std::deque<std::pair<uint64_t, bool>> model;
  for (uint64_t tag = 0; tag < 20000 || !model.empty(); ++tag) {
    if (tag < 20000 && random() % 3 != 0) {
      const bool fails = random() % 7 == 0;
      fails ? queue.push_error({.tag = tag}, FI_ETRUNC, tag, "why") : queue.push({.tag = tag});
      model.emplace_back(tag, fails);
      continue;
    }
    ASSERT_EQ(queue.empty(), model.empty());
    if (model.empty()) continue;
    const auto [oldest, fails] = model.front();
    model.pop_front();
    ASSERT_EQ(queue.ready() == 0, fails);
    const auto failure = queue.pop_failure();
    ASSERT_EQ(failure.has_value(), fails);
    ASSERT_EQ(failure ? failure->overflow_bytes : queue.pop().tag, oldest);
  }
  EXPECT_GT(queue.capacity(), CompletionQueue::resting_capacity);
}

TEST(CompletionQueue, PushesBackWhenNobodyReadsAndShrinksAfterwards) {
  CompletionQueue queue(100);
  size_t pushed = 0;
  for (; !queue.backlogged() && pushed < 1'000'000; ++pushed) queue.push({});
  EXPECT_EQ(pushed, 65536);
  while (queue.ready() != 0) queue.pop();
  EXPECT_FALSE(queue.backlogged());
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  queue.trim();
  EXPECT_EQ(queue.capacity(), CompletionQueue::resting_capacity);
}

TEST(WakeList, RingsEachSleeperOnce) {
  const Bell first;
  const Bell second;
  WakeRequest one{&first};
  WakeRequest two{&second};
  Counter counter;
  counter.sleepers().add(one);
  counter.sleepers().add(one);
  counter.sleepers().add(two);
  EXPECT_FALSE(rings(first));
  counter.add_errors(1);
  EXPECT_TRUE(rings(first));
  EXPECT_TRUE(rings(second));
  first.clear();
  counter.add(1);
  EXPECT_FALSE(rings(first));
}

TEST(AddressTable, FollowsAModel) {
  auto random = seeded(2);
  AddressTable table;
  std::map<fi_addr_t, Address> model;
  for (int step = 0; step < 5000; ++step) {
    const Address address = remote(random() % 40);
    if (random() % 2 == 0) {
      fi_addr_t lowest_free = 0;
      while (model.contains(lowest_free)) ++lowest_free;
      ASSERT_EQ(table.insert(address), lowest_free);
      model[lowest_free] = address;
    } else {
      const fi_addr_t index = random() % 30;
      ASSERT_EQ(table.remove(index), model.erase(index) == 1);
      ASSERT_EQ(table.at(index), std::nullopt);
    }
    const bool present =
        std::ranges::any_of(model, [&](const auto& entry) { return entry.second == address; });
    ASSERT_EQ(table.at(table.find(address)) == address, present);
  }
}

TEST(AddressTable, KnowsThisNodeByAnyOfItsDefaultAddresses) {
  AddressTable table;
  table.insert({.ip = {127, 0, 0, 1}, .port = 7, .family = AF_INET});
  EXPECT_EQ(table.find({.ip = {127, 0, 1, 1}, .port = 7, .family = AF_INET}), 0);
  EXPECT_EQ(table.find({.ip = {127, 0, 0, 2}, .port = 7, .family = AF_INET}), FI_ADDR_NOTAVAIL);
  EXPECT_EQ(table.find({.ip = {127, 0, 0, 1}, .port = 8, .family = AF_INET}), FI_ADDR_NOTAVAIL);
}

TEST(AddressTable, AnAddressCostsLittle) {
#if __GLIBC_PREREQ(2, 33)
  const auto allocated = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
#else
  const auto allocated = []() -> size_t { return mallinfo().uordblks + mallinfo().hblkhd; };
#endif
  constexpr uint32_t count = 70000;  // just past a doubling
  const size_t before = allocated();
  AddressTable table;
  for (uint32_t i = 0; i < count; ++i) table.insert(remote(i));
  if (allocated() == before) GTEST_SKIP() << "malloc is not glibc's";
  EXPECT_LT((allocated() - before) / count, 160);
}

TEST(RegionTable, FindsARegionByItsWholeKeyOnly) {
  RegionTable table;
  Region& region = table.insert(0x1000, 64, Access::remote_read, {}, true);
  const uint64_t key = region.key;
  EXPECT_EQ(table.find(key), &region);
  const RegionKey fields = RegionKey::decode(key);
  EXPECT_TRUE(fields.software_only && fields.readable && fields.counted);
  for (int bit = 0; bit < 64; ++bit) EXPECT_EQ(table.find(key ^ uint64_t{1} << bit), nullptr) << bit;
  table.remove(region);
  EXPECT_EQ(table.find(key), nullptr);
  EXPECT_EQ(table.find(0), nullptr);
}

TEST(RegionTable, ReusesSlotsOldestFirstAndNeverRepeatsAKey) {
  RegionTable table;
  std::set<uint64_t> keys;
  std::vector<uint32_t> slots;
  for (int round = 0; round < 5000; ++round) {
    Region& region = table.insert(0x1000, 64, Access::remote_write, {}, false);
    ASSERT_TRUE(keys.insert(region.key).second);
    slots.push_back(RegionKey::decode(region.key).slot);
    table.remove(region);
  }
  for (size_t round = 0; round < slots.size(); ++round) ASSERT_EQ(slots[round], round % 256);
}

}  // namespace
}  // namespace pinion
