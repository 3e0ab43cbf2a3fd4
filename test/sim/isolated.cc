#include "test/sim/isolated.h"

#include <malloc.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "test/sim/cluster.h"

namespace pinion::sim {
namespace {

int failure_count() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

}  // namespace

uint64_t chosen_number(const char* variable, uint64_t preset) {
  const char* text = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? std::strtoull(text, nullptr, 10) : preset;
}

bool passes_in_isolation(const std::function<void()>& body) {
  // A debugger follows one process best.
  const int earlier_failures = failure_count();
  if (chosen_number("SIM_NO_FORK", 0) != 0) {
    body();
    return failure_count() == earlier_failures;
  }
  std::ignore = std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    // Payloads come and go by the million, and page faults would take a third of the time.
    mallopt(M_MMAP_THRESHOLD, 16 << 20);
    mallopt(M_TRIM_THRESHOLD, 64 << 20);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(static_cast<unsigned>(chosen_number("SIM_TIMEOUT", 240)));
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::exit(failure_count() == earlier_failures ? 0 : 1);  // NOLINT(concurrency-mt-unsafe)
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

void run_scenario(void (*body)(Cluster& cluster)) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string name = std::string(test.test_suite_name()) + "." + test.name();
  const uint64_t seed = chosen_number("SIM_FIRST_SEED", 1);
  const bool passed = passes_in_isolation([&] {
    Cluster cluster(name, seed);
    body(cluster);
    if (const std::string failure = cluster.finish(); !failure.empty()) ADD_FAILURE() << failure;
  });
  EXPECT_TRUE(passed) << "repeat with: scripts/simulate --seed " << seed << " --test " << name;
}

}  // namespace pinion::sim
