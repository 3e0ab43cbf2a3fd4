// What all domains of a process share for GPU memory. It is made on first use and never destroyed. The child
// of a fork leaves it behind and starts afresh.
#pragma once

#include <mutex>

#include "base/os/system.h"
#include "memory/gpu/ipc_cache.h"
#include "memory/gpu/staging_pool.h"

namespace pinion {

class GpuProcess {
 public:
  // Null without a driver, or without memory.
  static GpuProcess* get() noexcept;
  // Null unless get has made it.
  static GpuProcess* existing() noexcept;

  const uint64_t token = random_u64();  // SharedBuffer's `process`
  StagingPool staging;
  const std::unique_ptr<Gpu> gpu = open_cuda(staging.range());
  std::mutex lending;  // see DeviceCopies::borrow
  Sweeper sweeper;
  IpcCache ipc{*gpu, sweeper};

 private:
  GpuProcess() { sweeper.add(ipc); }
};

}  // namespace pinion
