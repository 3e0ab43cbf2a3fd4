// The part of CUDA's driver interface that Pinion uses, declared here so that building needs no toolkit.
// test/gpu/abi_check.cc compares it with cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace pinion::cuda {

using Pointer = unsigned long long;
using Context = struct OpaqueContext*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;

struct IpcHandle {
  std::array<std::byte, 64> bytes;
};

enum Result : int {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  not_initialized = 3,
  no_device = 100,
  invalid_context = 201,
  not_ready = 600,
  not_supported = 801,
};

enum class PointerAttribute : int {
  context = 1,
  memory_type = 2,
  sync_memops = 6,
  buffer_id = 7,
  is_managed = 8,
  device_ordinal = 9,
};

inline constexpr unsigned host_memory = 1, device_memory = 2;  // of memory_type; 0 is unknown to the driver
inline constexpr int dma_buf_supported = 124;                  // an attribute of a device
inline constexpr int dma_buf_handle = 1;
inline constexpr int relaxed_capture = 2;
inline constexpr unsigned context_sync_memops = 0x80;
inline constexpr unsigned non_blocking_stream = 1;
inline constexpr unsigned event_without_timing = 2;
inline constexpr unsigned portable_host_memory = 1;
inline constexpr unsigned lazy_peer_access = 1;

// X(member, symbol, parameters). A bare symbol keeps its oldest ABI, so each is named with its version.
#define PINION_CUDA_CALLS(X)                                                                            \
  X(init, cuInit, (unsigned))                                                                           \
  X(error_name, cuGetErrorName, (Result, const char**))                                                 \
  X(device_count, cuDeviceGetCount, (int*))                                                             \
  X(device_get, cuDeviceGet, (int*, int))                                                               \
  X(device_name, cuDeviceGetName, (char*, int, int))                                                    \
  X(device_attribute, cuDeviceGetAttribute, (int*, int, int))                                           \
  X(device_total_memory, cuDeviceTotalMem_v2, (size_t*, int))                                           \
  X(primary_state, cuDevicePrimaryCtxGetState, (int, unsigned*, int*))                                  \
  X(primary_retain, cuDevicePrimaryCtxRetain, (Context*, int))                                          \
  X(primary_release, cuDevicePrimaryCtxRelease_v2, (int))                                               \
  X(context_push, cuCtxPushCurrent_v2, (Context))                                                       \
  X(context_pop, cuCtxPopCurrent_v2, (Context*))                                                        \
  X(context_current, cuCtxGetCurrent, (Context*))                                                       \
  X(context_device, cuCtxGetDevice, (int*))                                                             \
  X(context_id, cuCtxGetId, (Context, unsigned long long*))                                             \
  X(context_flags, cuCtxGetFlags, (unsigned*))                                                          \
  X(context_set_flags, cuCtxSetFlags, (unsigned))                                                       \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int*))                                   \
  X(pointer_attributes, cuPointerGetAttributes, (unsigned, PointerAttribute*, void**, Pointer))         \
  X(pointer_set_attribute, cuPointerSetAttribute, (const void*, PointerAttribute, Pointer))             \
  X(address_range, cuMemGetAddressRange_v2, (Pointer*, size_t*, Pointer))                               \
  X(allocate, cuMemAlloc_v2, (Pointer*, size_t))                                                        \
  X(free, cuMemFree_v2, (Pointer))                                                                      \
  X(host_register, cuMemHostRegister_v2, (void*, size_t, unsigned))                                     \
  X(handle_for_range, cuMemGetHandleForAddressRange, (void*, Pointer, size_t, int, unsigned long long)) \
  X(copy_async, cuMemcpyAsync, (Pointer, Pointer, size_t, Stream))                                      \
  X(stream_create, cuStreamCreate, (Stream*, unsigned))                                                 \
  X(stream_query, cuStreamQuery, (Stream))                                                              \
  X(stream_is_capturing, cuStreamIsCapturing, (Stream, int*))                                           \
  X(stream_synchronize, cuStreamSynchronize, (Stream))                                                  \
  X(event_create, cuEventCreate, (Event*, unsigned))                                                    \
  X(event_record, cuEventRecord, (Event, Stream))                                                       \
  X(event_query, cuEventQuery, (Event))                                                                 \
  X(event_synchronize, cuEventSynchronize, (Event))                                                     \
  X(ipc_get, cuIpcGetMemHandle, (IpcHandle*, Pointer))                                                  \
  X(ipc_open, cuIpcOpenMemHandle_v2, (Pointer*, IpcHandle, unsigned))                                   \
  X(ipc_close, cuIpcCloseMemHandle, (Pointer))

struct Api {
#define PINION_DECLARE(member, symbol, parameters) Result(*member) parameters = nullptr;
  PINION_CUDA_CALLS(PINION_DECLARE)
#undef PINION_DECLARE

  [[nodiscard]] const char* name_of(Result result) const noexcept;
};

// Loads libcuda.so.1 at the first call, and does not initialise it. Null if there is no usable driver.
const Api* driver() noexcept;
// Why driver() gives null.
const std::string& driver_problem() noexcept;

inline Pointer pointer_to(const void* address) noexcept { return reinterpret_cast<uintptr_t>(address); }
inline std::byte* address_of(Pointer pointer) noexcept {
  return reinterpret_cast<std::byte*>(pointer);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace pinion::cuda
