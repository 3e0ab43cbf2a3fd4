// The peers' GPU allocations that this process has mapped. A mapping is found by the buffer id that comes
// with each transfer, so it is never used for a later allocation at the same address. Thread-safe.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>

#include "memory/gpu/gpu.h"
#include "memory/gpu/shared_buffer.h"
#include "memory/gpu/sweeper.h"
#include "observe/stats.h"

namespace pinion {

// What either GPU cache may keep, by FI_PINION_GPU_CACHE_MAX_SIZE.
inline size_t gpu_cache_budget(std::optional<size_t> setting, const GpuContext& context) noexcept {
  return setting.value_or(context.memory_bytes / 4);
}
inline constexpr size_t max_gpu_cache_entries = 1024;

class IpcCache final : public Swept {
 public:
  struct Mapping {
    GpuContext* context;
    SharedBuffer buffer;
    std::byte* address;
    uint64_t own_id = 0;  // the driver's, for `address`
    size_t users = 0;
    uint64_t used_ns = 0;
    bool closing = false;
  };

  IpcCache(Gpu& gpu, Sweeper& sweeper) noexcept : gpu_(gpu), sweeper_(sweeper) {}

  // Null if the buffer cannot be mapped. Otherwise release follows.
  [[nodiscard]] Mapping* acquire(GpuContext& context, const SharedBuffer& buffer) noexcept;
  // Closes idle mappings until those of that GPU fit the budget.
  void release(Mapping& mapping, size_t budget_bytes) noexcept;
  // Closes every idle mapping.
  void flush() noexcept;
  bool sweep() noexcept override;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Mappings = std::list<Mapping>;
  using Key = std::tuple<const GpuContext*, uint64_t, uint64_t>;  // with the process and the id

  template <class Condition>
  void close_idle(Lock& lock, Stat& reason, Condition condition) noexcept;
  Mapping* use(Mappings::iterator mapping) noexcept;

  Gpu& gpu_;
  Sweeper& sweeper_;
  GpuCacheStats& stats_ = gpu_stats().ipc_cache;
  std::mutex mutex_;
  Mappings mappings_;  // the least recently used first
  std::map<Key, Mappings::iterator> index_;
  std::map<const GpuContext*, size_t> mapped_bytes_;
  bool is_swept_ = false;
};

}  // namespace pinion
