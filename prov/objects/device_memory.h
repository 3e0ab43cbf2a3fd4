// A domain's part in FI_HMEM: which buffers of its calls and regions are device memory, and whether CUDA may
// be called for them. Thread-safe.
#pragma once

#include <rdma/fi_domain.h>

#include <atomic>
#include <optional>
#include <span>

#include "core/region_table.h"
#include "engine/request/buffers.h"
#include "memory/gpu/device_paths.h"

namespace pinion {

// FI_MR_DMABUF and its `struct fi_mr_dmabuf`, of API 1.20.
inline constexpr uint64_t mr_dmabuf = uint64_t{1} << 40;
struct DmabufRange {
  int fd;
  uint64_t offset;
  size_t length;
  void* base;
};

// What the application says of the memory of a region.
struct MemoryOrigin {
  int iface = FI_HMEM_SYSTEM;
  std::optional<Dmabuf> dmabuf;
};

class DeviceMemory {
 public:
  // Both outlive it. `registrar` is null without an adapter.
  DeviceMemory(const Settings& settings, DeviceRegistrar* registrar) noexcept : paths_(settings, registrar) {}

  // Whether FI_HMEM can be offered.
  [[nodiscard]] static bool is_available(const Settings& settings) noexcept;
  // For the domain and each of its endpoints, since callers share a domain. Throws Refusal.
  void serve(const fi_info& info);
  [[nodiscard]] bool serves_gpus() const noexcept { return serves_gpus_; }
  [[nodiscard]] DevicePaths& paths() noexcept { return paths_; }

  // False for most calls, at the cost of one comparison. `descriptors` are those of the call, or-ed together.
  [[nodiscard]] bool may_hold(uint64_t descriptors) const noexcept {
    return descriptors >= least_descriptor_.load(std::memory_order_relaxed);
  }
  // Sets the buffers' kind. `descriptors` is null, or has one for each. Returns 0 or a negative FI_E code.
  [[nodiscard]] int classify(const RegionTable& regions, BufferView& buffers,
                             void* const* descriptors) const noexcept;

  // Returns false for host memory. Otherwise it sets the terms and, if `keyed` and peers' adapters can reach
  // the region, the pin. Throws Error.
  [[nodiscard]] bool prepare_region(const iovec& range, Access access, const MemoryOrigin& origin, bool keyed,
                                    Pin& pin, RegionTerms& terms);
  void region_opened(const Region& region) noexcept;
  void region_closing(const Region& region) noexcept;

  // FI_OPT_CUDA_API_PERMITTED. Returns 0 or a negative FI_E code.
  [[nodiscard]] int permit_cuda(bool permitted);
  [[nodiscard]] bool permits_cuda() const noexcept { return !forbids_cuda_; }

 private:
  [[nodiscard]] bool classifies_pointers() const noexcept { return least_descriptor_ == 0; }
  [[nodiscard]] std::optional<GpuBuffer> find_region(const iovec& range, const MemoryOrigin& origin) const;

  // 0 if pointers come bare, and otherwise 1 from the first device region on.
  std::atomic<uint64_t> least_descriptor_{UINT64_MAX};
  std::atomic<bool> serves_gpus_{false};
  std::atomic<bool> forbids_cuda_{false};
  std::atomic<size_t> cuda_regions_{0};  // open, and of the kind `gpu`
  DevicePaths paths_;
};

}  // namespace pinion
