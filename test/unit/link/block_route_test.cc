// The choice between the cache and memory for large packets, and the copy that goes to memory.
#include "link/local/block_route.h"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "base/nontemporal.h"

namespace pinion::local {
namespace {

constexpr uint32_t round_packets = RouteChoice::round_packets;
constexpr uint32_t cycle_packets = round_packets * RouteChoice::rounds_between_memory_trials;

struct Costs {
  uint64_t cache_ns, memory_ns;
};
constexpr Costs near{300, 800}, far{1200, 800};

// Returns how many of them went through memory.
uint32_t write_packets(RouteChoice& choice, uint32_t packets, Costs costs) {
  uint32_t through_memory = 0;
  while (packets-- != 0) {
    const bool is_memory = choice.route() == Route::memory;
    through_memory += is_memory ? 1 : 0;
    choice.count(8192, is_memory ? costs.memory_ns : costs.cache_ns);
  }
  return through_memory;
}

TEST(RouteChoice, NearCpusPayForOneTrialInACycle) {
  RouteChoice choice;
  EXPECT_EQ(write_packets(choice, 3 * cycle_packets, near), 3);
}

TEST(RouteChoice, FarCpusUseMemoryAfterOneRound) {
  RouteChoice choice;
  EXPECT_EQ(write_packets(choice, round_packets, far), 1);
  EXPECT_EQ(write_packets(choice, round_packets, far), round_packets - 1);
}

TEST(RouteChoice, ATieGoesToTheCache) {
  RouteChoice choice;
  EXPECT_EQ(write_packets(choice, cycle_packets, {800, 790}), 1);
}

TEST(RouteChoice, FollowsThreadsThatMove) {
  RouteChoice choice;
  write_packets(choice, round_packets, near);
  write_packets(choice, 2 * round_packets, far);
  EXPECT_EQ(choice.route(), Route::memory);
  write_packets(choice, round_packets, near);
  EXPECT_EQ(choice.route(), Route::cache);
}

TEST(RouteChoice, OneInterruptedTrialChangesNothing) {
  RouteChoice choice;
  write_packets(choice, round_packets, near);
  write_packets(choice, round_packets, {1'000'000, 800});
  EXPECT_EQ(choice.route(), Route::cache);
}

TEST(RouteChoice, MemoryGetsAnotherChanceAfterAnUnluckyTrial) {
  RouteChoice choice;
  write_packets(choice, round_packets, {1200, 1'000'000});
  EXPECT_EQ(choice.route(), Route::cache);
  write_packets(choice, cycle_packets, far);
  EXPECT_EQ(choice.route(), Route::memory);
}

TEST(Nontemporal, CopiesExactlyItsRangeAtAnyAlignment) {
  std::vector<uint8_t> from(400);
  std::iota(from.begin(), from.end(), 1);
  for (size_t offset = 0; offset <= 64; ++offset) {
    for (const size_t bytes : {0, 1, 63, 64, 65, 127, 128, 300}) {
      std::vector<uint8_t> into(400, 0xee), expected = into;
      std::copy_n(&from[3], bytes, &expected[offset]);
      copy_nontemporal(reinterpret_cast<std::byte*>(&into[offset]), reinterpret_cast<std::byte*>(&from[3]),
                       bytes);
      fence_nontemporal();
      ASSERT_EQ(into, expected) << bytes << " bytes at " << offset;
    }
  }
}

}  // namespace
}  // namespace pinion::local
