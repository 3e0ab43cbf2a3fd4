// Each simulation runs in a process of its own. The pin budget and the counts of warnings belong to a
// process, so a run then depends on its seed alone, and one that crashes or hangs fails only itself.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>

namespace pinion::sim {

// Whether `body` ended in time with no failed expectation.
[[nodiscard]] bool passes_in_isolation(const std::function<void()>& body);
// scripts/simulate chooses seeds and sizes through the environment.
uint64_t chosen_number(const char* variable, uint64_t preset);

#ifdef __SANITIZE_ADDRESS__
inline constexpr size_t slowdown = 8;  // large runs shrink by this
#else
inline constexpr size_t slowdown = 1;
#endif

class Cluster;
void run_scenario(void (*body)(Cluster& cluster));

}  // namespace pinion::sim

// A test whose body has a fresh `cluster`, which must finish with no violation.
#define SCENARIO(suite, name)                         \
  void suite##_##name(Cluster& cluster);              \
  TEST(suite, name) { run_scenario(suite##_##name); } \
  void suite##_##name(Cluster& cluster)
