// The driver's calls that the tests make as a program would, beyond those that Pinion makes.
#pragma once

#include "base/os/cuda_api.h"

namespace pinion::cuda {

using Allocation = unsigned long long;  // the physical memory behind a virtual range
using Module = struct OpaqueModule*;
using Kernel = struct OpaqueKernel*;

struct Location {
  int type = 1;  // a device
  int id = 0;
};
struct AllocationProperties {
  int type = 1;  // pinned
  int handle_types = 0;
  Location location;
  void* windows_only = nullptr;
  std::array<unsigned char, 8> flags{0, 1};  // uncompressed, and for adapters too
};
struct AccessDescription {
  Location location;
  int flags = 3;  // read and write
};
inline constexpr unsigned attach_global = 1;
inline constexpr size_t virtual_chunk_bytes = size_t{2} << 20;

#define PINION_CUDA_PROGRAM_CALLS(X)                                                             \
  X(context_set, cuCtxSetCurrent, (Context))                                                     \
  X(context_synchronize, cuCtxSynchronize, ())                                                   \
  X(primary_reset, cuDevicePrimaryCtxReset_v2, (int))                                            \
  X(memory_info, cuMemGetInfo_v2, (size_t*, size_t*))                                            \
  X(to_device, cuMemcpyHtoD_v2, (Pointer, const void*, size_t))                                  \
  X(to_host, cuMemcpyDtoH_v2, (void*, Pointer, size_t))                                          \
  X(allocate_managed, cuMemAllocManaged, (Pointer*, size_t, unsigned))                           \
  X(allocate_pooled, cuMemAllocAsync, (Pointer*, size_t, Stream))                                \
  X(free_pooled, cuMemFreeAsync, (Pointer, Stream))                                              \
  X(reserve, cuMemAddressReserve, (Pointer*, size_t, size_t, Pointer, unsigned long long))       \
  X(unreserve, cuMemAddressFree, (Pointer, size_t))                                              \
  X(create, cuMemCreate, (Allocation*, size_t, const AllocationProperties*, unsigned long long)) \
  X(release, cuMemRelease, (Allocation))                                                         \
  X(map, cuMemMap, (Pointer, size_t, size_t, Allocation, unsigned long long))                    \
  X(unmap, cuMemUnmap, (Pointer, size_t))                                                        \
  X(set_access, cuMemSetAccess, (Pointer, size_t, const AccessDescription*, size_t))             \
  X(load_module, cuModuleLoadData, (Module*, const void*))                                       \
  X(find_kernel, cuModuleGetFunction, (Kernel*, Module, const char*))                            \
  X(launch, cuLaunchKernel,                                                                      \
    (Kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, void**, void**))

struct ProgramApi : Api {
#define PINION_DECLARE(member, symbol, parameters) Result(*member) parameters = nullptr;
  PINION_CUDA_PROGRAM_CALLS(PINION_DECLARE)
#undef PINION_DECLARE
};

}  // namespace pinion::cuda
