#include "prov/objects/device_memory.h"

#include <bit>

#include "base/os/cuda_api.h"
#include "memory/gpu/gpu_process.h"
#include "memory/mappings.h"
#include "prov/objects/object.h"

namespace pinion {
namespace {

// FI_HMEM_SYNAPSEAI, which older headers lack. Callers without device memory may leave `iface` unset.
constexpr int last_iface = 5;

// Returns 0, FI_ENOENT for host memory, or another FI_E code after a warning.
int find_on_gpu(const iovec& piece, GpuBuffer& buffer) noexcept {
  GpuProcess* process = GpuProcess::get();
  if (process == nullptr) return FI_ENOMEM;
  if (const int error = process->gpu->find(piece.iov_base, buffer)) return error;
  if (buffer.id == 0 || process->gpu->id_at(static_cast<std::byte*>(piece.iov_base) + piece.iov_len - 1) != 0)
    return 0;
  PINION_WARN("the {} bytes at {} run past the end of their GPU memory", piece.iov_len, piece.iov_base);
  return FI_EFAULT;
}

[[noreturn]] void refuse_region(int code, const iovec& range, std::string_view reason) {
  throw Error(code, fmt::format("cannot register {} bytes at {}: {}", range.iov_len, range.iov_base, reason));
}

}  // namespace

bool DeviceMemory::is_available(const Settings& settings) noexcept {
  return settings.gpu && cuda::driver() != nullptr;
}

void DeviceMemory::serve(const fi_info& info) {
  if ((info.caps & FI_HMEM) == 0) return;
  require(is_available(paths_.settings()), FI_EINVAL, "FI_HMEM is not offered: see `pinion doctor`");
  serves_gpus_ = true;
  if (info.domain_attr != nullptr && (info.domain_attr->mr_mode & FI_MR_HMEM) != 0) return;
  require(!forbids_cuda_, FI_EINVAL, "where CUDA calls are forbidden, FI_HMEM needs FI_MR_HMEM");
  least_descriptor_ = 0;
}

int DeviceMemory::classify(const RegionTable& regions, BufferView& buffers,
                           void* const* descriptors) const noexcept {
  std::optional<MemoryKind> common;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const iovec& piece = buffers[index];
    if (piece.iov_len == 0) continue;
    const Region* region =
        descriptors != nullptr ? regions.find(std::bit_cast<uint64_t>(descriptors[index])) : nullptr;
    MemoryKind kind = region != nullptr ? region->kind : MemoryKind::host;
    // The driver has the last word, since callers cache regions that cover too little or have been freed.
    if (kind == MemoryKind::gpu || (kind == MemoryKind::host && classifies_pointers())) {
      GpuBuffer buffer;
      const int error = find_on_gpu(piece, buffer);
      if (error != 0 && error != FI_ENOENT) return -error;
      if (error != 0 && kind == MemoryKind::gpu &&
          !is_usable(Range::of(piece.iov_base, piece.iov_len).whole_pages(), false)) {
        PINION_WARN("the GPU memory at {} has been freed, although its region is open", piece.iov_base);
        return -FI_EFAULT;
      }
      kind = error == 0 ? MemoryKind::gpu : MemoryKind::host;
    } else if (kind != MemoryKind::host && !AdapterMemory::pin_of(kind, piece)) {
      PINION_WARN("the {} bytes at {} lie outside the region of their descriptor", piece.iov_len,
                  piece.iov_base);
      return -FI_EINVAL;
    }
    if (common.value_or(kind) != kind && std::max(*common, kind) > MemoryKind::gpu) {
      PINION_WARN("a call has buffers both inside and outside a region that only the adapter may reach");
      return -FI_EINVAL;
    }
    common = std::max(common.value_or(kind), kind);
  }
  buffers.kind = common.value_or(MemoryKind::host);
  return 0;
}

std::optional<GpuBuffer> DeviceMemory::find_region(const iovec& range, const MemoryOrigin& origin) const {
  if (!serves_gpus_) return std::nullopt;
  const int iface = origin.iface;
  if (iface > FI_HMEM_CUDA && iface <= last_iface) {
    if (origin.dmabuf) return std::nullopt;
    refuse_region(FI_EOPNOTSUPP, range, "device memory other than CUDA's needs FI_MR_DMABUF");
  }
  if (iface != FI_HMEM_CUDA && !classifies_pointers()) return std::nullopt;
  GpuBuffer buffer;
  // aws-ofi-nccl rounds a region up to whole pages, so its last page may reach beyond the allocation.
  const Range addresses = Range::of(range.iov_base, range.iov_len);
  const uintptr_t last_page = std::max(addresses.start, (addresses.end - 1) / page_bytes() * page_bytes());
  const int error = find_on_gpu({range.iov_base, last_page - addresses.start + 1}, buffer);
  if (error == 0) return buffer;
  if (error != FI_ENOENT) throw Refusal(error, "the GPU memory cannot be registered");
  if (iface == FI_HMEM_CUDA && !origin.dmabuf &&
      !is_usable(Range::of(range.iov_base, range.iov_len).whole_pages(), false)) {
    refuse_region(FI_EFAULT, range, "it is neither CUDA's memory nor the host's");
  }
  return std::nullopt;
}

bool DeviceMemory::prepare_region(const iovec& range, Access access, const MemoryOrigin& origin, bool keyed,
                                  Pin& pin, RegionTerms& terms) {
  const Range addresses = Range::of(range.iov_base, range.iov_len);
  if (range.iov_len == 0 || (addresses.size() != range.iov_len && !origin.dmabuf)) return false;
  const std::optional<GpuBuffer> buffer = find_region(range, origin);
  if (!buffer && !origin.dmabuf) return false;
  if (addresses.size() != range.iov_len) refuse_region(FI_EINVAL, range, "no address space is that large");

  const auto pin_for = [&](Access rights, Pin& made) {
    DirectAccess* direct = paths_.direct();
    if (direct == nullptr || (buffer && buffer->moves)) return EOPNOTSUPP;
    if (!buffer) return direct->pin(addresses, *origin.dmabuf, rights, made);
    Gpu& gpu = *GpuProcess::existing()->gpu;
    if (!origin.dmabuf || direct->verdict(gpu, *buffer->context).method != DirectAccess::Method::dmabuf)
      return direct->pin(gpu, *buffer->context, addresses, rights, made);
    return direct->pin(addresses, *origin.dmabuf, rights, made);
  };
  // A write is complete only once it has been read back, so a key without that right goes as packets.
  if (keyed && allows(access, Access::remote_read)) std::ignore = pin_for(access, pin);
  terms.kind = MemoryKind::gpu;
  if (buffer && !forbids_cuda_) return true;

  constexpr Access for_transfers = Access::local_write | Access::remote_read;
  Pin own = pin && allows(access, for_transfers) ? pin : Pin();
  if (const int error = own ? 0 : pin_for(for_transfers, own)) {
    refuse_region(error, range,
                  fmt::format("only an RDMA adapter may reach this memory, and {}",
                              paths_.direct() != nullptr ? fmt::format("it cannot ({})", error_text(error))
                                                         : "the domain has none that may"));
  }
  terms.adapter_memory = std::make_unique<AdapterMemory>(std::move(own));
  terms.kind = terms.adapter_memory->kind();
  return true;
}

void DeviceMemory::region_opened(const Region& region) noexcept {
  if (region.kind == MemoryKind::host) return;
  if (region.kind == MemoryKind::gpu) ++cuda_regions_;
  uint64_t never = UINT64_MAX;
  least_descriptor_.compare_exchange_strong(never, 1);
}

void DeviceMemory::region_closing(const Region& region) noexcept {
  if (region.kind == MemoryKind::gpu) --cuda_regions_;
}

// Regions belong to the domain, so the ban holds for all of its endpoints.
int DeviceMemory::permit_cuda(bool permitted) {
  if (!serves_gpus_) return -FI_EINVAL;
  if (permitted || forbids_cuda_) return 0;
  const auto refuse = [](const std::string& reason) {
    PINION_INFO("CUDA calls cannot be forbidden: {}", reason);
    return -FI_EOPNOTSUPP;
  };
  if (classifies_pointers()) return refuse("mr_mode lacks FI_MR_HMEM");
  if (cuda_regions_ != 0) return refuse("GPU memory has been registered already");
  if (paths_.direct() == nullptr) return refuse("the domain has no adapter that may reach GPU memory");
  GpuProcess* process = GpuProcess::get();
  GpuContext* context = process != nullptr ? process->gpu->any_context() : nullptr;
  if (context == nullptr) return refuse("the program has no CUDA context in which to test the adapter");
  const DirectAccess::Verdict& verdict = paths_.direct()->verdict(*process->gpu, *context);
  if (verdict.method == DirectAccess::Method::none) return refuse(verdict.reason);
  forbids_cuda_ = true;
  return 0;
}

}  // namespace pinion
