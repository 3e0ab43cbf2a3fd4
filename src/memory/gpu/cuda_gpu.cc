// The Gpu interface on NVIDIA's driver.
#include <rdma/fi_errno.h>

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "base/os/cuda_api.h"
#include "base/os/system.h"
#include "memory/gpu/gpu.h"
#include "observe/log.h"

namespace pinion {
namespace {

using cuda::pointer_to;
using cuda::success;

// Far longer than the tail of a copy from pageable memory takes to land.
constexpr uint64_t earlier_copy_ns = 2 * millisecond_ns;

struct CudaContext : GpuContext {
  cuda::Context handle = nullptr;
  unsigned long long id = 0;
  std::array<cuda::Stream, 2> bulk_streams{};  // by Direction
  cuda::Stream short_stream = nullptr;         // so that a short copy waits behind no long one
  std::atomic<bool> syncs_all_copies{false};
  std::mutex mutex;  // for the rest
  std::vector<cuda::Event> idle_events;
  cuda::Pointer scratch = 0;
};

CudaContext& own(GpuContext& context) noexcept { return static_cast<CudaContext&>(context); }

// Makes a context current on this thread, whichever it is, and keeps our calls from spoiling a graph capture.
class Scope {
 public:
  Scope(const cuda::Api& api, const CudaContext& context) noexcept : api_(api) {
    unsigned long long id = 0;
    result = api_.context_id(context.handle, &id);
    // After a reset the same handle names a new context, in which our streams do not exist.
    if (result == success)
      result = id == context.id ? api_.context_push(context.handle) : cuda::invalid_context;
    pushed_ = result == success;
    if (pushed_) api_.exchange_capture_mode(&capture_mode_);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (!pushed_) return;
    api_.exchange_capture_mode(&capture_mode_);
    cuda::Context popped = nullptr;
    api_.context_pop(&popped);
  }

  // Makes a call unless an earlier one has failed, and returns whether all have succeeded.
  template <class... Parameters, class... Arguments>
  bool call(cuda::Result (*function)(Parameters...), Arguments... arguments) noexcept {
    if (result == success) result = function(arguments...);
    return result == success;
  }

  cuda::Result result;

 private:
  const Uncancellable uncancellable_;
  const cuda::Api& api_;
  bool pushed_;
  int capture_mode_ = cuda::relaxed_capture;
};

struct Attributes {
  unsigned memory_type = 0;
  unsigned is_managed = 0;
  int device_ordinal = 0;
  cuda::Context context = nullptr;
  unsigned long long buffer_id = 0;

  // Host memory from the virtual-memory calls has no context, and need not be mapped for the CPU.
  [[nodiscard]] bool is_host() const noexcept {
    return is_managed == 0 && (memory_type == 0 || (memory_type == cuda::host_memory && context != nullptr));
  }
};

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const cuda::Api& api, Range staging) noexcept : api_(api), staging_(staging) {}

  int find(const void* address, GpuBuffer& buffer) noexcept override;
  uint64_t id_at(const void* address) noexcept override {
    const Attributes attributes = attributes_of(address);
    return attributes.is_host() ? 0 : attributes.buffer_id;
  }
  Range extent(GpuContext& context, const void* address) noexcept override;
  GpuContext* any_context() noexcept override;
  int copy(GpuContext& context, void* into, const void* from, size_t bytes) noexcept override;
  int start_copy(GpuContext& context, Direction direction, void* into, const void* from, size_t bytes,
                 GpuCopy& copy) noexcept override;
  int finish_copy(GpuCopy& copy, bool wait) noexcept override;
  std::optional<IpcHandle> export_handle(GpuContext& context, Range extent) noexcept override;
  std::byte* open_handle(GpuContext& context, const IpcHandle& handle) noexcept override;
  void close_handle(GpuContext& context, std::byte* mapping) noexcept override {
    Scope(api_, own(context)).call(api_.ipc_close, pointer_to(mapping));
  }
  FileDescriptor export_dmabuf(GpuContext& context, Range pages) noexcept override;
  std::byte* scratch(GpuContext& context) noexcept override;

 private:
  [[nodiscard]] Attributes attributes_of(const void* address) const noexcept;
  CudaContext* record_of(cuda::Context handle) noexcept;
  CudaContext* context_for_device(int ordinal) noexcept;
  CudaContext* current_context() noexcept;
  [[nodiscard]] bool syncs_copies(const void* address) const noexcept;
  void order_copies(CudaContext& context, const void* address) const noexcept;
  [[nodiscard]] int copy_error(cuda::Result result) const noexcept;

  const cuda::Api& api_;
  const Range staging_;
  std::mutex mutex_;
  std::map<unsigned long long, CudaContext> contexts_;  // by id
};

// Until the program has initialised CUDA the call fails, and all memory is the host's.
Attributes CudaGpu::attributes_of(const void* address) const noexcept {
  using enum cuda::PointerAttribute;
  Attributes values;
  std::array names{memory_type, is_managed, device_ordinal, context, buffer_id};
  std::array<void*, names.size()> places{&values.memory_type, &values.is_managed, &values.device_ordinal,
                                         &values.context, &values.buffer_id};
  const cuda::Result result =
      api_.pointer_attributes(names.size(), names.data(), places.data(), pointer_to(address));
  return result == success ? values : Attributes{};
}

int CudaGpu::find(const void* address, GpuBuffer& buffer) noexcept {
  const Attributes attributes = attributes_of(address);
  if (attributes.is_host()) return FI_ENOENT;
  const bool moves = attributes.is_managed != 0 || attributes.memory_type != cuda::device_memory;
  auto* context = attributes.context != nullptr ? record_of(attributes.context)
                                                : context_for_device(attributes.device_ordinal);
  if (context == nullptr && moves) context = static_cast<CudaContext*>(any_context());
  if (context == nullptr) {
    PINION_WARN("the memory at {} belongs to GPU {}, on which the program has no usable context", address,
                attributes.device_ordinal);
    return FI_ENODEV;
  }
  if (!context->syncs_all_copies && !syncs_copies(address)) order_copies(*context, address);
  buffer = {context, attributes.buffer_id, moves};
  return 0;
}

// Asked apart from the rest, so that memory without this attribute is not taken for the host's.
bool CudaGpu::syncs_copies(const void* address) const noexcept {
  unsigned value = 0;
  void* place = &value;
  cuda::PointerAttribute name = cuda::PointerAttribute::sync_memops;
  return api_.pointer_attributes(1, &name, &place, pointer_to(address)) == success && value != 0;
}

// Without SYNC_MEMOPS, cudaMemcpy from pageable memory may return before its last bytes have landed. The flag
// binds only later copies. An earlier one is in the default stream, for which the wait must be bounded, since
// a kernel there may be waiting for this very transfer.
void CudaGpu::order_copies(CudaContext& context, const void* address) const noexcept {
  Scope scope(api_, context);
  if (scope.result != success) return;
  unsigned flags = 1;
  if (api_.pointer_set_attribute(&flags, cuda::PointerAttribute::sync_memops, pointer_to(address)) !=
      success) {
    if (!scope.call(api_.context_flags, &flags) ||
        !scope.call(api_.context_set_flags, flags | cuda::context_sync_memops)) {
      PINION_WARN("cannot set SYNC_MEMOPS on GPU {} ({}): synchronise after cudaMemcpy and before a transfer",
                  context.device, api_.name_of(scope.result));
    }
    context.syncs_all_copies = true;
  }
  // While another stream is being captured this fails, and a query would spoil the capture.
  int capturing = 0;
  if (api_.stream_is_capturing(nullptr, &capturing) != success) return;
  const uint64_t deadline_ns = precise_now_ns() + earlier_copy_ns;
  for (bool last = false; api_.stream_query(nullptr) == cuda::not_ready && !last;)
    last = precise_now_ns() >= deadline_ns;
}

CudaContext* CudaGpu::record_of(cuda::Context handle) noexcept try {
  unsigned long long id = 0;
  if (api_.context_id(handle, &id) != success) return nullptr;
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = contexts_.try_emplace(id);
  CudaContext& context = entry->second;
  if (!is_new) return &context;
  context.handle = handle;
  context.id = id;
  Scope scope(api_, context);
  scope.call(api_.context_device, &context.device);
  scope.call(api_.device_total_memory, &context.memory_bytes, context.device);
  scope.call(api_.stream_create, &context.short_stream, cuda::non_blocking_stream);
  for (cuda::Stream& stream : context.bulk_streams)
    scope.call(api_.stream_create, &stream, cuda::non_blocking_stream);
  if (scope.result != success) {
    PINION_WARN("cannot make streams on GPU {}: {}", context.device, api_.name_of(scope.result));
    contexts_.erase(entry);
    return nullptr;
  }
  // It fails while an earlier context has them pinned. Copies are right either way.
  api_.host_register(staging_.address(), staging_.size(), cuda::portable_host_memory);
  return &context;
} catch (const std::bad_alloc&) {
  return nullptr;
}

CudaContext* CudaGpu::current_context() noexcept {
  cuda::Context handle = nullptr;
  return api_.context_current(&handle) == success && handle != nullptr ? record_of(handle) : nullptr;
}

// Pooled and virtual memory has no context of its own. Retaining an inactive primary context would create it.
CudaContext* CudaGpu::context_for_device(int ordinal) noexcept {
  int device = 0;
  int active = 0;
  unsigned flags = 0;
  cuda::Context primary = nullptr;
  if (api_.device_get(&device, ordinal) != success) return nullptr;
  if (api_.primary_state(device, &flags, &active) == success && active != 0 &&
      api_.primary_retain(&primary, device) == success) {
    CudaContext* context = record_of(primary);
    api_.primary_release(device);
    return context;
  }
  if (CudaContext* context = current_context()) return context;
  // The helper thread has none, so it takes one that a thread of the program has shown us.
  const std::lock_guard lock(mutex_);
  for (auto& [id, context] : contexts_) {
    if (context.device == device && Scope(api_, context).result == success) return &context;
  }
  return nullptr;
}

GpuContext* CudaGpu::any_context() noexcept {
  CudaContext* context = current_context();
  int count = 0;
  if (context != nullptr || api_.device_count(&count) != success) return context;
  for (int ordinal = 0; ordinal < count && context == nullptr; ++ordinal)
    context = context_for_device(ordinal);
  return context;
}

Range CudaGpu::extent(GpuContext& context, const void* address) noexcept {
  cuda::Pointer base = 0;
  size_t bytes = 0;
  Scope scope(api_, own(context));
  return scope.call(api_.address_range, &base, &bytes, pointer_to(address)) ? Range::of(base, bytes)
                                                                            : Range{};
}

int CudaGpu::copy_error(cuda::Result result) const noexcept {
  if (result == success) return 0;
  PINION_WARN("a copy of GPU memory failed: {}", api_.name_of(result));
  return FI_EIO;
}

int CudaGpu::copy(GpuContext& context, void* into, const void* from, size_t bytes) noexcept {
  Scope scope(api_, own(context));
  scope.call(api_.copy_async, pointer_to(into), pointer_to(from), bytes, own(context).short_stream);
  scope.call(api_.stream_synchronize, own(context).short_stream);
  return copy_error(scope.result);
}

int CudaGpu::start_copy(GpuContext& context, Direction direction, void* into, const void* from, size_t bytes,
                        GpuCopy& copy) noexcept {
  CudaContext& record = own(context);
  const cuda::Stream stream = record.bulk_streams[static_cast<size_t>(direction)];
  Scope scope(api_, record);
  if (!scope.call(api_.copy_async, pointer_to(into), pointer_to(from), bytes, stream))
    return copy_error(scope.result);
  cuda::Event event = nullptr;
  if (const std::lock_guard lock(record.mutex); !record.idle_events.empty()) {
    event = record.idle_events.back();
    record.idle_events.pop_back();
  }
  if (event == nullptr) scope.call(api_.event_create, &event, cuda::event_without_timing);
  // A copy that cannot be followed must not be left running.
  if (!scope.call(api_.event_record, event, stream)) return copy_error(api_.stream_synchronize(stream));
  copy = {&context, event};
  return 0;
}

int CudaGpu::finish_copy(GpuCopy& copy, bool wait) noexcept {
  if (copy.context == nullptr) return 0;
  CudaContext& record = own(*copy.context);
  const auto event = static_cast<cuda::Event>(copy.event);
  Scope scope(api_, record);
  scope.call(wait ? api_.event_synchronize : api_.event_query, event);
  if (scope.result == cuda::not_ready) return FI_EAGAIN;
  copy = {};
  try {
    const std::lock_guard lock(record.mutex);
    record.idle_events.push_back(event);
  } catch (const std::bad_alloc&) {
    // The event then goes with its context.
  }
  return copy_error(scope.result);
}

std::optional<IpcHandle> CudaGpu::export_handle(GpuContext& context, Range extent) noexcept {
  cuda::IpcHandle handle{};
  if (!Scope(api_, own(context)).call(api_.ipc_get, &handle, cuda::Pointer{extent.start}))
    return std::nullopt;
  return handle.bytes;
}

std::byte* CudaGpu::open_handle(GpuContext& context, const IpcHandle& handle) noexcept {
  cuda::Pointer mapping = 0;
  Scope scope(api_, own(context));
  if (scope.call(api_.ipc_open, &mapping, cuda::IpcHandle{handle}, cuda::lazy_peer_access))
    return cuda::address_of(mapping);
  PINION_INFO("GPU {} cannot map a peer's memory ({}), so it is staged", context.device,
              api_.name_of(scope.result));
  return nullptr;
}

FileDescriptor CudaGpu::export_dmabuf(GpuContext& context, Range pages) noexcept {
  int supported = 0;
  int fd = -1;
  Scope scope(api_, own(context));
  const bool exported =
      scope.call(api_.device_attribute, &supported, cuda::dma_buf_supported, context.device) &&
      supported != 0 &&
      scope.call(api_.handle_for_range, &fd, cuda::Pointer{pages.start}, pages.size(), cuda::dma_buf_handle,
                 0U);
  return FileDescriptor(exported ? fd : -1);
}

std::byte* CudaGpu::scratch(GpuContext& context) noexcept {
  CudaContext& record = own(context);
  const std::lock_guard lock(record.mutex);
  cuda::Pointer made = 0;
  if (record.scratch == 0 && Scope(api_, record).call(api_.allocate, &made, scratch_bytes))
    record.scratch = made;
  return cuda::address_of(record.scratch);
}

}  // namespace

std::unique_ptr<Gpu> open_cuda(Range staging) {
  const cuda::Api* api = cuda::driver();
  return api != nullptr ? std::make_unique<CudaGpu>(*api, staging) : nullptr;
}

}  // namespace pinion
