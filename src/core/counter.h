// The application's counter of completed and of failed operations.
#pragma once

#include <cstdint>

#include "core/wakeup.h"

namespace pinion {

class Counter {
 public:
  // Every change wakes a sleeping waiter.
  void add(uint64_t amount) noexcept { set(value_ + amount); }
  void add_errors(uint64_t amount) noexcept { set_errors(errors_ + amount); }
  void set(uint64_t value) noexcept {
    value_ = value;
    sleepers_.wake_all();
  }
  void set_errors(uint64_t errors) noexcept {
    errors_ = errors;
    sleepers_.wake_all();
  }

  [[nodiscard]] uint64_t value() const noexcept { return value_; }
  [[nodiscard]] uint64_t errors() const noexcept { return errors_; }
  [[nodiscard]] WakeList& sleepers() noexcept { return sleepers_; }

 private:
  uint64_t value_ = 0;
  uint64_t errors_ = 0;
  WakeList sleepers_;
};

}  // namespace pinion
