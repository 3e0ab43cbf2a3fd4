// The type of every counter, and the counters of a pool. observe/stats.h has the rest.
#pragma once

#include <atomic>
#include <cstdint>

namespace pinion {

// A counter that any thread or process may read. add, sub and set are for one writer at a time and cost a
// plain store.
class Stat {
 public:
  [[nodiscard]] uint64_t get() const noexcept { return value_.load(std::memory_order_relaxed); }
  void set(uint64_t value) noexcept { value_.store(value, std::memory_order_relaxed); }
  void add(uint64_t amount = 1) noexcept { set(get() + amount); }
  void sub(uint64_t amount = 1) noexcept { set(get() - amount); }
  void raise_to(uint64_t value) noexcept {
    if (value > get()) set(value);
  }
  void add_shared(uint64_t amount = 1) noexcept { value_.fetch_add(amount, std::memory_order_relaxed); }
  void sub_shared(uint64_t amount = 1) noexcept { value_.fetch_sub(amount, std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> value_{0};
};

struct PoolStats {
  Stat in_use_bytes;  // handed out
  Stat mapped_bytes;  // taken from the kernel: in use, or kept for reuse
  Stat peak_bytes;    // of mapped_bytes

  void add_mapped(uint64_t bytes) noexcept {
    mapped_bytes.add(bytes);
    peak_bytes.raise_to(mapped_bytes.get());
  }
};

}  // namespace pinion
