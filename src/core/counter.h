#pragma once

#include <cstdint>

namespace pinion {

class Counter {
 public:
  // Both wake a sleeping waiter.
  void add(uint64_t amount) noexcept;
  void add_errors(uint64_t amount) noexcept;
};

}  // namespace pinion
