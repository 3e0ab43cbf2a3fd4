// Compiles only if our declarations of the driver agree with the toolkit's. test/gpu/run tries it.
#include <cuda.h>

#include <string_view>

#include "test/gpu/program_api.h"

namespace pinion::cuda {
namespace {

template <class Ours, class Theirs>
constexpr bool passed_alike = sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs);
template <class Ours, class Theirs>
constexpr bool passed_alike<Ours*, Theirs*> = [] {
  if constexpr (requires { sizeof(Ours) + sizeof(Theirs); }) return sizeof(Ours) == sizeof(Theirs);
  return true;
}();

template <class... Ours, class... Theirs>
constexpr bool called_alike(Result (*)(Ours...), CUresult (*)(Theirs...)) {
  return (passed_alike<Ours, Theirs> && ...);
}

// The header turns the name of an outdated version into the newest one's.
#define NEWEST(symbol) #symbol
#define CHECK(member, symbol, parameters)                             \
  static_assert(called_alike(ProgramApi().member, &symbol), #symbol); \
  static_assert(std::string_view(#symbol) == NEWEST(symbol), #symbol);
PINION_CUDA_CALLS(CHECK)
PINION_CUDA_PROGRAM_CALLS(CHECK)

#define SAME(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))
SAME(success, CUDA_SUCCESS);
SAME(invalid_value, CUDA_ERROR_INVALID_VALUE);
SAME(out_of_memory, CUDA_ERROR_OUT_OF_MEMORY);
SAME(not_initialized, CUDA_ERROR_NOT_INITIALIZED);
SAME(no_device, CUDA_ERROR_NO_DEVICE);
SAME(invalid_context, CUDA_ERROR_INVALID_CONTEXT);
SAME(not_ready, CUDA_ERROR_NOT_READY);
SAME(not_supported, CUDA_ERROR_NOT_SUPPORTED);
SAME(PointerAttribute::context, CU_POINTER_ATTRIBUTE_CONTEXT);
SAME(PointerAttribute::memory_type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME(PointerAttribute::sync_memops, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
SAME(PointerAttribute::buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID);
SAME(PointerAttribute::is_managed, CU_POINTER_ATTRIBUTE_IS_MANAGED);
SAME(PointerAttribute::device_ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(host_memory, CU_MEMORYTYPE_HOST);
SAME(device_memory, CU_MEMORYTYPE_DEVICE);
SAME(dma_buf_supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
SAME(dma_buf_handle, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
SAME(relaxed_capture, CU_STREAM_CAPTURE_MODE_RELAXED);
SAME(context_sync_memops, CU_CTX_SYNC_MEMOPS);
SAME(non_blocking_stream, CU_STREAM_NON_BLOCKING);
SAME(event_without_timing, CU_EVENT_DISABLE_TIMING);
SAME(portable_host_memory, CU_MEMHOSTREGISTER_PORTABLE);
SAME(lazy_peer_access, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
SAME(attach_global, CU_MEM_ATTACH_GLOBAL);
SAME(Location().type, CU_MEM_LOCATION_TYPE_DEVICE);
SAME(AllocationProperties().type, CU_MEM_ALLOCATION_TYPE_PINNED);
SAME(AccessDescription().flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
SAME(offsetof(AllocationProperties, flags) + 1,
     offsetof(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable));

}  // namespace
}  // namespace pinion::cuda
