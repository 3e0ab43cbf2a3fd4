// The copies of one bulk transfer whose own buffer is device memory. They run on the GPU while the caller
// polls: through staging blocks, a few at a time, or straight from the buffer of a peer on this node.
#pragma once

#include <boost/container/static_vector.hpp>
#include <memory>
#include <optional>

#include "memory/gpu/device_memory.h"
#include "memory/gpu/gpu_process.h"

namespace pinion {

class DeviceCopies {
 public:
  // `pieces` outlive it.
  DeviceCopies(MemoryKind kind, std::span<const iovec> pieces) noexcept : kind_(kind), pieces_(pieces) {}
  DeviceCopies(const DeviceCopies&) = delete;
  DeviceCopies& operator=(const DeviceCopies&) = delete;
  ~DeviceCopies() { finish(); }

  // Waits for the copies under way, and gives back what they held. None touches the buffer afterwards.
  void finish() noexcept;

  // For a source that wants the bytes from `offset` to `end`: those of them that have reached host memory,
  // which may be none yet. They stay until the next call.
  [[nodiscard]] std::span<const std::byte> fetch(size_t offset, size_t end) noexcept;

  // For a sink that expects bytes up to `end`: takes the next ones.
  void place(size_t offset, size_t end, std::span<const std::byte> bytes) noexcept;
  // Or starts to copy all of them, from `address` in a peer's buffer. False if they must come another way.
  [[nodiscard]] bool import(const SharedBuffer& buffer, uint64_t address, size_t bytes,
                            std::optional<size_t> cache_max_bytes) noexcept;
  // No mapping keeps a buffer of this very process from being freed, so import waits for its copy. The sink
  // holds this from before it checks the exposure, and the source calls await_borrowers after withdrawing
  // that.
  [[nodiscard]] static std::unique_lock<std::mutex> borrow(const SharedBuffer& buffer) noexcept;
  static void await_borrowers() noexcept;
  // Whether the sink's copies have all ended.
  [[nodiscard]] bool settle() noexcept;

  [[nodiscard]] size_t fetched_bytes() const noexcept { return fetched_bytes_; }
  [[nodiscard]] bool has_failed() const noexcept { return failed_; }

 private:
  struct Stage {
    size_t offset = 0;
    iovec device{};
    GpuContext* context = nullptr;
    StagingPool::Block block;
    GpuCopy copy;
  };

  [[nodiscard]] iovec run_at(size_t offset, size_t end) const noexcept;
  [[nodiscard]] bool add_stage(size_t offset, size_t end) noexcept;
  void start(Stage& stage, Gpu::Direction direction, const void* other) noexcept;
  [[nodiscard]] bool has_ended(Stage& stage, bool wait) noexcept;
  void retire_oldest() noexcept;
  void start_filled() noexcept;
  [[nodiscard]] std::span<const std::byte> fetch_now(size_t offset, size_t end) noexcept;

  const MemoryKind kind_;
  const std::span<const iovec> pieces_;
  bool failed_ = false;
  size_t fetched_bytes_ = 0;                          // from the device
  boost::container::static_vector<Stage, 4> stages_;  // the oldest first
  std::optional<size_t> filled_bytes_;                // of a sink's newest stage, until its copy starts
  std::unique_ptr<std::byte[]> spare_;                // a source's, when it has no block
  Range spare_holds_;                                 // offsets
  IpcCache::Mapping* mapping_ = nullptr;
  size_t budget_bytes_ = 0;
};

}  // namespace pinion
