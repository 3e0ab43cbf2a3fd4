// What one end of a bulk transfer keeps if its buffer is device memory.
#pragma once

#include "engine/request/requests.h"
#include "memory/gpu/device_copies.h"

namespace pinion {

struct DeviceTransfer {
  explicit DeviceTransfer(BufferView buffers) noexcept : copies(buffers.kind, buffers) {}

  DeviceCopies copies;
  Pin pin;          // of the piece that the adapter was given last
  Pin written_pin;  // of the last bytes that it wrote for a sink, which end here
  const std::byte* written_end = nullptr;
  wire::Exposed shared{};  // what a sink copies straight from its source
};

}  // namespace pinion
