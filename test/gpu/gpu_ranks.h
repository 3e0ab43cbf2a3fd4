// Ranks with a GPU each, and buffers that they can post.
#pragma once

#include <optional>

#include "api/adapter.h"
#include "api/transfers.h"
#include "test/gpu/driver.h"

#define NEEDS_FAKE_DRIVER() \
  if (uses_real_gpu()) GTEST_SKIP() << "it steers the fake driver"
#define NEEDS_ADAPTER() \
  if (!over_verbs()) GTEST_SKIP() << "it needs FI_PINION_LINK=verbs"

namespace pinion::test {

inline constexpr int cuda_api_permitted = 10, shared_memory_permitted = 11;  // options of API 1.18 and 1.19
// Several staging blocks, and no whole number of pages.
inline constexpr size_t large_bytes = 600 * kib + 5;

struct GpuJob {
  bool staged = false;      // neither IPC nor direct access
  bool descriptors = true;  // FI_MR_HMEM; otherwise pointers go bare
  Adapter adapter = Adapter::dmabuf;
  Job job;

  [[nodiscard]] RankJob ranks() const;
};

Outcome run_on_gpus(const GpuJob& setup, const std::function<void(Rank&)>& body);
inline Outcome run_on_gpus(const std::function<void(Rank&)>& body) { return run_on_gpus({}, body); }

// Returns what fi_mr_regattr does.
int register_cuda(fid_domain* domain, const void* address, size_t length, uint64_t access,
                  Owned<fid_mr>& region);

// Device memory is registered if the domain wants descriptors, and any memory if peers get rights.
class Buffer : public Allocation {
 public:
  Buffer(Endpoint& owner, Place where, size_t bytes, uint64_t rights = 0);

  void fill(uint64_t seed) const { put(pattern(size, seed)); }
  [[nodiscard]] void* descriptor() const { return described_ ? fi_mr_desc(region.get()) : nullptr; }
  [[nodiscard]] Target target() const {
    return {reinterpret_cast<uintptr_t>(data()), fi_mr_key(region.get())};
  }

  // Each takes the first `bytes`, or all. The context is the buffer's address.
  void start_send(fi_addr_t peer, size_t bytes = SIZE_MAX, Where where = {}) const;
  void start_receive(fi_addr_t peer, size_t bytes = SIZE_MAX, Where where = {}) const;
  void send(fi_addr_t peer, size_t bytes = SIZE_MAX, Where where = {}) const;
  Completion receive(fi_addr_t peer, size_t bytes = SIZE_MAX, Where where = {}) const;
  // These return the completion's error code.
  [[nodiscard]] int write(fi_addr_t peer, Target to, size_t bytes = SIZE_MAX, Where where = {}) const;
  [[nodiscard]] int read(fi_addr_t peer, Target from, size_t bytes = SIZE_MAX, Where where = {}) const;

  Owned<fid_mr> region;

 private:
  Endpoint& owner_;
  bool described_;
};

fi_pinion_gpu_stats gpu_stats(const Endpoint& endpoint);
fi_pinion_gpu_path gpu_path(const Endpoint& endpoint, const void* address);
// For a transfer from rank 0 to rank 1: whether this rank has the cache that the suite's link uses, and that.
inline bool has_cache(const Rank& r) { return over_verbs() || r.rank == 1; }
fi_pinion_gpu_cache_stats cache_in_use(const Endpoint& endpoint);

}  // namespace pinion::test
