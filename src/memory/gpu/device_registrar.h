// What an adapter does for memory that the CPU cannot touch: it pins it, and copies it through a queue pair
// that is connected to itself. Several threads may call it at once. Calls return 0 or a positive errno.
#pragma once

#include <span>

#include "memory/cache/pin.h"

namespace pinion {

// Where a range starts in a dma-buf. Without a descriptor, the kernel's peer-memory module looks up its
// address.
struct Dmabuf {
  int fd = -1;
  uint64_t offset = 0;
};

class DeviceRegistrar {
 public:
  // The descriptor may be closed afterwards.
  [[nodiscard]] virtual int pin(Range range, Dmabuf dmabuf, Access access, MemoryKeys& keys) noexcept = 0;
  virtual void unpin(const MemoryKeys& keys) noexcept = 0;
  // Both return when they have finished. A read also pushes the adapter's earlier writes into the device.
  [[nodiscard]] virtual int read(std::span<std::byte> into, uint64_t address, uint32_t lkey) noexcept = 0;
  [[nodiscard]] virtual int write(uint64_t address, uint32_t lkey,
                                  std::span<const std::byte> from) noexcept = 0;

 protected:
  ~DeviceRegistrar() = default;
};

}  // namespace pinion
