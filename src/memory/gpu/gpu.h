// What Pinion needs of one maker's GPU driver. Any threads may call it at once. Calls that can fail return 0
// or a positive FI_E code, and have said why.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "base/os/file_descriptor.h"
#include "memory/range.h"

namespace pinion {

// One of the program's own contexts. The record lasts as long as the process, and calls fail once the program
// has destroyed the context.
struct GpuContext {
  int device = 0;
  size_t memory_bytes = 0;
};

struct GpuBuffer {
  GpuContext* context = nullptr;
  uint64_t id = 0;     // no other allocation of the process ever has it
  bool moves = false;  // its pages may be in host memory, so that only the driver's copies reach it
};

// A copy that has been started.
struct GpuCopy {
  GpuContext* context = nullptr;  // null once it has finished
  void* event = nullptr;
};

using IpcHandle = std::array<std::byte, 64>;

class Gpu {
 public:
  // Copies in one direction finish in order.
  enum class Direction : uint8_t { to_host, to_device };
  static constexpr size_t scratch_bytes = size_t{64} << 10;

  virtual ~Gpu() = default;

  // FI_ENOENT, in silence, for host memory. On success, whatever the program has copied to the buffer with a
  // call that has returned is there.
  [[nodiscard]] virtual int find(const void* address, GpuBuffer& buffer) noexcept = 0;
  // GpuBuffer's id, or 0 for host memory. It needs no context.
  [[nodiscard]] virtual uint64_t id_at(const void* address) noexcept = 0;
  // The allocation that holds the address, or nothing.
  [[nodiscard]] virtual Range extent(GpuContext& context, const void* address) noexcept = 0;
  // One that the program has in use, or null.
  [[nodiscard]] virtual GpuContext* any_context() noexcept = 0;

  // None of the copies waits for the program's kernels. This one returns when it has finished.
  [[nodiscard]] virtual int copy(GpuContext& context, void* into, const void* from,
                                 size_t bytes) noexcept = 0;
  [[nodiscard]] virtual int start_copy(GpuContext& context, Direction direction, void* into, const void* from,
                                       size_t bytes, GpuCopy& copy) noexcept = 0;
  // FI_EAGAIN while it is under way, unless `wait`.
  [[nodiscard]] virtual int finish_copy(GpuCopy& copy, bool wait) noexcept = 0;

  // These give nothing, in silence, for memory that cannot be shared that way.
  [[nodiscard]] virtual std::optional<IpcHandle> export_handle(GpuContext& context,
                                                               Range extent) noexcept = 0;
  [[nodiscard]] virtual std::byte* open_handle(GpuContext& context, const IpcHandle& handle) noexcept = 0;
  virtual void close_handle(GpuContext& context, std::byte* mapping) noexcept = 0;
  [[nodiscard]] virtual FileDescriptor export_dmabuf(GpuContext& context, Range pages) noexcept = 0;
  // scratch_bytes of our own, or null. They are never freed, since freeing waits for kernels.
  [[nodiscard]] virtual std::byte* scratch(GpuContext& context) noexcept = 0;
};

// Null without a driver. `staging` is pinned when the first GPU buffer is found. Throws bad_alloc.
std::unique_ptr<Gpu> open_cuda(Range staging);

}  // namespace pinion
