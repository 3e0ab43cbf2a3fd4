// One adapter's cached registrations of GPU memory. No monitor sees cudaFree, so each hit asks the driver
// whether every allocation in the range is still the one that was registered. Thread-safe.
#pragma once

#include <list>
#include <unordered_map>
#include <vector>

#include "memory/gpu/direct_access.h"
#include "memory/gpu/gpu_process.h"

namespace pinion {

class GpuRegistrations final : private Swept {
 public:
  // Throws bad_alloc.
  GpuRegistrations(GpuProcess& process, DirectAccess& direct, std::optional<size_t> max_bytes);
  GpuRegistrations(const GpuRegistrations&) = delete;
  GpuRegistrations& operator=(const GpuRegistrations&) = delete;
  ~GpuRegistrations();

  // For local writes and remote reads of the whole range. Empty if it must be staged.
  [[nodiscard]] Pin acquire(Range range) noexcept;
  // Drops all. One that is in use lives until its last Pin goes.
  void flush() noexcept;

 private:
  struct Allocation {
    Range range;
    uint64_t id;
  };
  struct Entry {
    Pin pin;
    Range range;
    std::vector<Allocation> allocations;  // that it covers, in order
  };
  using Entries = std::list<Entry>;

  [[nodiscard]] bool is_current(const Entry& entry, Range part) const noexcept;
  [[nodiscard]] Pin find(uint64_t first_id, Range range) noexcept;
  [[nodiscard]] Pin add(GpuContext& context, Range range);
  Entries::iterator drop(Entries::iterator entry, Stat& reason) noexcept;
  void drop_stale(Range range) noexcept;
  bool sweep() noexcept override;

  GpuProcess& process_;
  DirectAccess& direct_;
  const std::optional<size_t> max_bytes_;
  GpuCacheStats& stats_ = gpu_stats().registration_cache;
  std::mutex mutex_;
  Entries entries_;                                             // the least recently used first
  std::unordered_multimap<uint64_t, Entries::iterator> index_;  // by the id of the first allocation
  size_t bytes_ = 0;
};

}  // namespace pinion
