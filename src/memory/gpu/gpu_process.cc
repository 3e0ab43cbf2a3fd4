#include "memory/gpu/gpu_process.h"

#include "base/os/cuda_api.h"
#include "base/os/fork.h"

namespace pinion {
namespace {

constinit std::atomic<GpuProcess*> current{nullptr};
constinit std::mutex making;

}  // namespace

GpuProcess* GpuProcess::existing() noexcept { return current.load(std::memory_order_acquire); }

GpuProcess* GpuProcess::get() noexcept try {
  if (GpuProcess* process = existing()) return process;
  if (cuda::driver() == nullptr) return nullptr;
  gpu_stats();  // it takes a lock that fork takes too, so not under ours
  [[maybe_unused]] static const int watches_forks = at_fork([] { making.lock(); }, [] { making.unlock(); },
                                                            [] {
                                                              current = nullptr;
                                                              making.unlock();
                                                            });
  const std::lock_guard lock(making);
  if (existing() == nullptr) current = new GpuProcess;
  return existing();
} catch (const std::bad_alloc&) {
  return nullptr;
}

}  // namespace pinion
