#include "memory/gpu/device_memory.h"

#include <rdma/fi_errno.h>

#include <cstring>
#include <memory>
#include <unordered_map>

#include "base/containers/pieces.h"
#include "base/os/fork.h"
#include "memory/gpu/device_registrar.h"
#include "memory/gpu/gpu_process.h"
#include "memory/mappings.h"
#include "observe/log.h"

namespace pinion {
namespace {

struct AdapterMemories {
  std::mutex mutex;
  std::unordered_map<MemoryKind, Pin> pins;
  uint32_t last_kind = 0;
};

AdapterMemories& adapter_memories() {
  static auto* all = [] {
    at_fork([] { adapter_memories().mutex.lock(); }, [] { adapter_memories().mutex.unlock(); },
            [] { adapter_memories().mutex.unlock(); });
    return new AdapterMemories;
  }();
  return *all;
}

bool adapter_succeeded(int error) noexcept {
  if (error != 0) PINION_WARN("the adapter could not copy device memory: {}", error_text(error));
  return error == 0;
}

// One contiguous copy. `host` is only read if `to_device`.
struct Copy {
  std::byte* device;
  std::byte* host;
  size_t bytes;
  bool to_device;
};

bool copy_by_adapter(MemoryKind kind, const Copy& copy) noexcept {
  const Pin pin = AdapterMemory::pin_of(kind, {copy.device, copy.bytes});
  if (!pin) return adapter_succeeded(FI_EFAULT);
  const auto address = reinterpret_cast<uintptr_t>(copy.device);
  const std::span host(copy.host, copy.bytes);
  if (!copy.to_device) return adapter_succeeded(pin.device()->read(host, address, pin.keys().lkey));
  return adapter_succeeded(pin.device()->write(address, pin.keys().lkey, host)) &&
         flush_adapter_writes(pin, copy.device + copy.bytes);
}

// The driver does not know a piece of host memory, nor GPU memory that has been freed.
bool copy_by_cpu(const Copy& copy) noexcept {
  if (!is_usable(Range::of(copy.device, copy.bytes).whole_pages(), copy.to_device)) {
    PINION_WARN("the {} bytes at {} are neither GPU memory nor usable by the CPU: have they been freed?",
                copy.bytes, static_cast<void*>(copy.device));
    return false;
  }
  std::memcpy(copy.to_device ? copy.device : copy.host, copy.to_device ? copy.host : copy.device, copy.bytes);
  return true;
}

bool copy_by_driver(const Copy& copy) noexcept {
  GpuProcess& process = *GpuProcess::existing();
  GpuBuffer buffer;
  if (const int error = process.gpu->find(copy.device, buffer))
    return error == FI_ENOENT && copy_by_cpu(copy);
  // Without a block the driver stages the bytes itself, more slowly.
  const auto block = copy.bytes <= StagingPool::block_bytes ? process.staging.take() : StagingPool::Block();
  std::byte* near = block ? block.get() : copy.host;
  if (copy.to_device) {
    if (block) std::memcpy(near, copy.host, copy.bytes);
    return process.gpu->copy(*buffer.context, copy.device, near, copy.bytes) == 0;
  }
  if (process.gpu->copy(*buffer.context, near, copy.device, copy.bytes) != 0) return false;
  if (block) std::memcpy(copy.host, near, copy.bytes);
  return true;
}

bool copy_pieces(MemoryKind kind, std::span<const iovec> pieces, size_t offset, std::span<std::byte> host,
                 bool to_device) noexcept {
  bool copied = true;
  for_each_piece(pieces, offset, host.size(), [&](std::byte* device, size_t done, size_t bytes) {
    const Copy copy{device, &host[done], bytes, to_device};
    copied = copied && (kind == MemoryKind::gpu ? copy_by_driver(copy) : copy_by_adapter(kind, copy));
  });
  if (copied) gpu_stats().staged_bytes.add_shared(host.size());
  return copied;
}

}  // namespace

bool copy_from_device(MemoryKind kind, std::span<const iovec> from, size_t offset,
                      std::span<std::byte> into) noexcept {
  return copy_pieces(kind, from, offset, into, false);
}

bool copy_to_device(MemoryKind kind, std::span<const iovec> into, size_t offset,
                    std::span<const std::byte> from) noexcept {
  return copy_pieces(kind, into, offset, {const_cast<std::byte*>(from.data()), from.size()}, true);
}

bool flush_adapter_writes(const Pin& pin, const void* end) noexcept {
  std::byte last{};
  return adapter_succeeded(
      pin.device()->read({&last, 1}, reinterpret_cast<uintptr_t>(end) - 1, pin.keys().lkey));
}

std::mutex& device_atomics_mutex() noexcept {
  static constinit std::mutex mutex;
  // Its holder may be waiting for the GPU, so a fork does not wait for it.
  [[maybe_unused]] static const int watches_forks = at_fork([] {}, [] {}, [] { std::construct_at(&mutex); });
  return mutex;
}

AdapterMemory::AdapterMemory(Pin pin) {
  AdapterMemories& all = adapter_memories();
  const std::lock_guard lock(all.mutex);
  do {
    kind_ = static_cast<MemoryKind>(++all.last_kind);
  } while (kind_ <= MemoryKind::gpu || all.pins.contains(kind_));
  all.pins.emplace(kind_, std::move(pin));
}

AdapterMemory::~AdapterMemory() {
  AdapterMemories& all = adapter_memories();
  std::unique_lock lock(all.mutex);
  const auto entry = all.pins.extract(kind_);
  lock.unlock();  // before the deregistration
}

Pin AdapterMemory::pin_of(MemoryKind kind, iovec piece) noexcept {
  AdapterMemories& all = adapter_memories();
  const std::lock_guard lock(all.mutex);
  const auto entry = all.pins.find(kind);
  const bool holds = entry != all.pins.end() &&
                     entry->second.covered_from(piece.iov_base, Access::local_read) >= piece.iov_len;
  return holds ? entry->second : Pin();
}

}  // namespace pinion
