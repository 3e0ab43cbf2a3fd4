// The pinned host memory through which a process copies to and from its GPUs. It is made once and never
// freed, since unpinning waits for kernels. Thread-safe.
#pragma once

#include <atomic>
#include <bit>
#include <memory>

#include "base/os/pages.h"
#include "memory/range.h"

namespace pinion {

class StagingPool {
  struct GiveBack {
    StagingPool* pool;
    void operator()(std::byte* block) const noexcept {
      pool->taken_.fetch_and(~(uint32_t{1} << static_cast<size_t>(block - pool->memory_) / block_bytes));
    }
  };

 public:
  static constexpr size_t block_bytes = size_t{256} << 10;
  using Block = std::unique_ptr<std::byte, GiveBack>;

  // Its pages cost nothing until they are pinned. Throws bad_alloc.
  StagingPool() : memory_(PageAllocator<std::byte>().allocate(blocks * block_bytes)) {}

  [[nodiscard]] Range range() const noexcept { return Range::of(memory_, blocks * block_bytes); }

  // Null if all are in use. Nobody waits for one, since its holder may be waiting for a peer.
  [[nodiscard]] Block take() noexcept {
    for (uint32_t taken = taken_.load(); taken != UINT32_MAX;) {
      const auto index = static_cast<size_t>(std::countr_one(taken));
      if (taken_.compare_exchange_weak(taken, taken | uint32_t{1} << index))
        return {memory_ + index * block_bytes, {this}};
    }
    return {};
  }

 private:
  static constexpr size_t blocks = 32;

  std::byte* const memory_;
  std::atomic<uint32_t> taken_{0};  // a bit for each block
};

}  // namespace pinion
