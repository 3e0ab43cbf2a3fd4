// The calls of fi_ext_pinion.h that are about GPU memory.
#pragma once

#include <rdma/fi_ext_pinion.h>

namespace pinion {

class DeviceMemory;

fi_pinion_gpu_stats gpu_counters() noexcept;
// Throws Refusal unless the address is in GPU memory that the domain serves.
fi_pinion_gpu_path path_of(DeviceMemory& memory, bool has_adapter, const void* address);

}  // namespace pinion
