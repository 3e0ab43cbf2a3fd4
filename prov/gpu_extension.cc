#include "prov/gpu_extension.h"

#include <string_view>

#include "memory/gpu/gpu_process.h"
#include "prov/objects/device_memory.h"
#include "prov/objects/object.h"

namespace pinion {
namespace {

fi_pinion_gpu_cache_stats counters_of(const GpuCacheStats& cache) noexcept {
  return {cache.hits.get(),      cache.misses.get(),  cache.invalidations.get(),
          cache.evictions.get(), cache.entries.get(), cache.bytes.get()};
}

template <size_t Size>
void set_text(char (&text)[Size], std::string_view value) noexcept {
  text[value.copy(text, Size - 1)] = 0;
}

}  // namespace

fi_pinion_gpu_stats gpu_counters() noexcept {
  const GpuStats& stats = gpu_stats();
  return {stats.ipc_bytes.get(), stats.direct_bytes.get(), stats.staged_bytes.get(),
          counters_of(stats.ipc_cache), counters_of(stats.registration_cache)};
}

fi_pinion_gpu_path path_of(DeviceMemory& memory, bool has_adapter, const void* address) {
  GpuProcess* process = memory.serves_gpus() ? GpuProcess::get() : nullptr;
  GpuBuffer buffer;
  require(process != nullptr && process->gpu->find(address, buffer) == 0, FI_EINVAL,
          "the domain lacks FI_HMEM, or the address is not in GPU memory");
  DevicePaths& paths = memory.paths();
  const iovec piece{const_cast<void*>(address), 1};
  fi_pinion_gpu_path path{};
  const auto shared = paths.share(MemoryKind::gpu, piece);
  set_text(path.within_node, shared && shared->has_handle != 0 ? "ipc" : "staged");
  set_text(path.between_nodes, has_adapter ? "staged" : "none");
  if (!has_adapter) return path;
  if (paths.direct() == nullptr) {
    set_text(path.reason, "FI_PINION_GPU_DIRECT or FI_HMEM_DISABLE_P2P forbids direct access");
    return path;
  }
  const DirectAccess::Verdict& verdict = paths.direct()->verdict(*process->gpu, *buffer.context);
  if (paths.pin(MemoryKind::gpu, piece)) {
    set_text(path.between_nodes, verdict.method == DirectAccess::Method::dmabuf ? "dmabuf" : "peer_memory");
  } else if (verdict.method != DirectAccess::Method::none) {
    set_text(path.reason, "the adapter cannot register this allocation");
    return path;
  }
  set_text(path.reason, verdict.reason);
  return path;
}

}  // namespace pinion
