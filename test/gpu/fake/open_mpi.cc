// The further calls that Open MPI's CUDA component needs in order to start, and to classify ordinary memory.
#include <cstdio>

#include "test/gpu/fake/state.h"

namespace pinion::cuda {

#pragma GCC visibility push(default)
extern "C" {

Result cuPointerGetAttribute(void* value, PointerAttribute name, Pointer address) {
  const Call call;
  return mapping_at(address) != nullptr ? cuPointerGetAttributes(1, &name, &value, address) : invalid_value;
}

Result cuDeviceGetPCIBusId(char* text, int room, int device) {
  std::snprintf(text, static_cast<size_t>(room), "0000:%02x:00.0", 0xf0 + device);
  return success;
}

Result cuDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) { return *can = 1, success; }
Result cuEventDestroy_v2(Event /*event*/) { return success; }
Result cuStreamDestroy_v2(Stream /*stream*/) { return success; }
Result cuMemHostUnregister(void* /*address*/) { return success; }
Result cuMemGetAccess(void* /*flags*/, const void* /*location*/, Pointer /*address*/) {
  return not_supported;
}
Result cuMemPoolGetAccess(void* /*flags*/, void* /*pool*/, void* /*location*/) { return not_supported; }
Result cuMemRetainAllocationHandle(Allocation* /*allocation*/, void* /*address*/) { return invalid_value; }
Result cuMemGetAllocationPropertiesFromHandle(void* /*properties*/, Allocation /*allocation*/) {
  return invalid_value;
}
}
#pragma GCC visibility pop

}  // namespace pinion::cuda
