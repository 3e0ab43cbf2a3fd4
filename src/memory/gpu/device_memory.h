// Short copies to and from memory that the CPU cannot touch. Any threads may make them at once.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>

#include "memory/cache/pin.h"

namespace pinion {

// Where bytes are, which decides how they are copied. Each higher value names an AdapterMemory.
enum class MemoryKind : uint32_t {
  host,
  gpu,  // at least one piece is, and the driver copies it
};

// Both return once the bytes are there, or false after a warning.
[[nodiscard]] bool copy_from_device(MemoryKind kind, std::span<const iovec> from, size_t offset,
                                    std::span<std::byte> into) noexcept;
[[nodiscard]] bool copy_to_device(MemoryKind kind, std::span<const iovec> into, size_t offset,
                                  std::span<const std::byte> from) noexcept;

// Returns once what the adapter has written through `pin`, up to `end`, is visible on the device.
[[nodiscard]] bool flush_adapter_writes(const Pin& pin, const void* end) noexcept;

// Held from reading device memory for an atomic until the result is back.
std::mutex& device_atomics_mutex() noexcept;

// A region that only the adapter may reach: another maker's dma-buf, or GPU memory where CUDA calls are
// forbidden. Once it has been destroyed, copies of its kind fail.
class AdapterMemory {
 public:
  // The pin allows local writes and remote reads. Throws bad_alloc.
  explicit AdapterMemory(Pin pin);
  AdapterMemory(const AdapterMemory&) = delete;
  AdapterMemory& operator=(const AdapterMemory&) = delete;
  ~AdapterMemory();

  [[nodiscard]] MemoryKind kind() const noexcept { return kind_; }
  // Empty unless that memory exists and holds the piece.
  [[nodiscard]] static Pin pin_of(MemoryKind kind, iovec piece) noexcept;

 private:
  MemoryKind kind_;
};

}  // namespace pinion
