#include "test/sim/workload.h"

#include <sys/mman.h>

#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

constexpr uint64_t fixed_seed_count = 300 / slowdown;

Outcome outcome_of(uint64_t seed, decltype(run_workload)& run = run_workload) {
  static void* const shared =
      mmap(nullptr, sizeof(Outcome), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Outcome& outcome = *new (shared) Outcome{};
  const bool passed = passes_in_isolation([&] {
    if (const std::string failure = run(seed, outcome); !failure.empty()) ADD_FAILURE() << failure;
  });
  EXPECT_TRUE(passed) << "repeat with: scripts/simulate --seed " << seed << " --test Workload."
                      << testing::UnitTest::GetInstance()->current_test_info()->name();
  return outcome;
}

TEST(Workload, KeepsEveryPromiseUnderFaults) {
  const uint64_t first = chosen_number("SIM_FIRST_SEED", 1);
  const uint64_t count = chosen_number("SIM_SEED_COUNT", fixed_seed_count);
  std::map<std::string, uint64_t> reached;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    const auto [digest, fabric, operations, resumptions] = outcome_of(seed);
    reached["messages"] += operations.received;
    reached["failed operations"] += operations.failed;
    reached["refused keys"] += operations.refused_keys;
    reached["truncations"] += operations.truncated;
    reached["failed registrations"] += fabric.failed_registrations;
    reached["receivers not ready"] += fabric.receiver_not_ready;
    reached["retries exceeded"] += fabric.retries_exceeded;
    reached["lost handshakes"] += fabric.lost_handshakes;
    reached["data before the handshake's end"] += fabric.data_before_established;
  }
  if (count < fixed_seed_count) return;
  // A simulation that stops reaching a case has stopped testing it.
  for (const auto& [name, times] : reached) EXPECT_GT(times, 0U) << name;
}

TEST(Workload, DeliversEverythingOnceThroughOutages) {
  const uint64_t first = chosen_number("SIM_FIRST_SEED", 1);
  const uint64_t count = chosen_number("SIM_SEED_COUNT", fixed_seed_count);
  std::map<std::string, uint64_t> reached;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    const Outcome outcome = outcome_of(seed, run_outage_workload);
    reached["messages"] += outcome.operations.received;
    reached["resumptions"] += outcome.resumptions;
    reached["hung queue pairs"] += outcome.fabric.hung_queue_pairs;
    reached["late requests"] += outcome.fabric.late_requests;
    reached["lost acknowledged packets"] += outcome.fabric.lost_acknowledged;
  }
  if (count < fixed_seed_count * slowdown) return;
  for (const auto& [name, times] : reached) {
    EXPECT_GT(times, 0U) << name;
    std::cout << name << ": " << times << '\n';
  }
}

TEST(Workload, RepeatsExactlyFromItsSeed) {
  for (uint64_t seed = 1; seed <= 4; ++seed) {
    const uint64_t digest = outcome_of(seed).digest;
    EXPECT_NE(outcome_of(seed + 1).digest, digest);
    EXPECT_EQ(outcome_of(seed).digest, digest) << "seed " << seed;
  }
}

}  // namespace
}  // namespace pinion::sim
