#pragma once

#include <cstdio>
#include <cstdlib>
#include <tuple>

namespace pinion::fuzz {

// libFuzzer saves the input of a run that aborts.
inline void check(bool condition, const char* promise) {
  if (condition) return;
  std::ignore = std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

}  // namespace pinion::fuzz
