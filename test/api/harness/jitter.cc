#include "api/harness/jitter.h"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <optional>
#include <random>
#include <string>
#include <thread>

namespace pinion::test {
namespace {

constexpr unsigned longest_lag_us = 30'000;

std::optional<size_t> seed;

}  // namespace

void start_jitter(int rank) {
  const char* setting = std::getenv("PINION_TEST_JITTER");
  if (setting == nullptr) return;
  const std::string test = testing::UnitTest::GetInstance()->current_test_info()->name();
  seed = std::hash<std::string>()(test + " " + setting + " " + std::to_string(rank));
}

bool fall_behind(unsigned once_in) {
  if (!seed) return false;
  thread_local std::mt19937_64 random(*seed);
  if (random() % once_in != 0) return false;
  std::this_thread::sleep_for(std::chrono::microseconds(random() % longest_lag_us));
  return true;
}

}  // namespace pinion::test
