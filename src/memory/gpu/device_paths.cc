#include "memory/gpu/device_paths.h"

#include "memory/gpu/gpu_registrations.h"

namespace pinion {

DevicePaths::DevicePaths(const Settings& settings, DeviceRegistrar* registrar) noexcept
    : settings_(settings) {
  if (registrar != nullptr && settings.gpu_direct) direct_.emplace(*registrar);
}

DevicePaths::~DevicePaths() { flush(); }

Pin DevicePaths::pin(MemoryKind kind, iovec piece) noexcept try {
  if (kind != MemoryKind::gpu) return AdapterMemory::pin_of(kind, piece);
  if (!direct_) return {};
  std::unique_lock lock(mutex_);
  if (!registrations_) {
    registrations_ =
        std::make_unique<GpuRegistrations>(*GpuProcess::existing(), *direct_, settings_.gpu_cache_max_bytes);
  }
  lock.unlock();
  return registrations_->acquire(Range::of(piece.iov_base, piece.iov_len));
} catch (const std::bad_alloc&) {
  return {};
}

std::optional<SharedBuffer> DevicePaths::share(MemoryKind kind, iovec piece) const noexcept {
  if (kind != MemoryKind::gpu || !settings_.gpu_ipc) return std::nullopt;
  GpuProcess& process = *GpuProcess::existing();
  GpuBuffer buffer;
  if (process.gpu->find(piece.iov_base, buffer) != 0 || buffer.moves || buffer.id == 0) return std::nullopt;
  const Range extent = process.gpu->extent(*buffer.context, piece.iov_base);
  if (!extent.contains(Range::of(piece.iov_base, piece.iov_len))) return std::nullopt;
  const auto handle = process.gpu->export_handle(*buffer.context, extent);
  return SharedBuffer{process.token, buffer.id,        extent.start,
                      extent.size(), handle ? 1U : 0U, handle.value_or(IpcHandle{})};
}

void DevicePaths::flush() noexcept {
  if (GpuProcess* process = GpuProcess::existing()) process->ipc.flush();
  const std::lock_guard lock(mutex_);
  if (registrations_) registrations_->flush();
}

}  // namespace pinion
