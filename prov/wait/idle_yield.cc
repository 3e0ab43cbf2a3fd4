#include "prov/wait/idle_yield.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>

namespace pinion {
namespace {

// Whoever keeps the core longer than this is computing, and a yield to it only loses time.
constexpr std::chrono::microseconds fair_turn{700};

long preemptions() noexcept {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nivcsw;
}

}  // namespace

void IdleYield::yield() noexcept {
  const long before = preemptions();
  const auto start = std::chrono::steady_clock::now();
  sched_yield();
  const bool took_turns = std::chrono::steady_clock::now() - start < fair_turn && preemptions() != before;
  const uint32_t interval = interval_.load(std::memory_order_relaxed);
  interval_.store(std::clamp(took_turns ? interval / 4 : interval * 4, min_interval, max_interval),
                  std::memory_order_relaxed);
}

}  // namespace pinion
