// The paths on which one domain moves device memory without staging it. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "config/settings.h"
#include "memory/gpu/device_memory.h"
#include "memory/gpu/direct_access.h"
#include "memory/gpu/shared_buffer.h"

namespace pinion {

class GpuRegistrations;

class DevicePaths {
 public:
  // Both arguments outlive it. `registrar` is null without an adapter.
  DevicePaths(const Settings& settings, DeviceRegistrar* registrar) noexcept;
  DevicePaths(const DevicePaths&) = delete;
  DevicePaths& operator=(const DevicePaths&) = delete;
  ~DevicePaths();

  [[nodiscard]] const Settings& settings() const noexcept { return settings_; }
  // Null without an adapter, or if the settings forbid it.
  [[nodiscard]] DirectAccess* direct() noexcept { return direct_ ? &*direct_ : nullptr; }

  // For a transfer by the adapter: local writes and remote reads of the whole piece. Empty if it must be
  // staged.
  [[nodiscard]] Pin pin(MemoryKind kind, iovec piece) noexcept;
  // For a transfer within the node. Nothing if it must be staged.
  [[nodiscard]] std::optional<SharedBuffer> share(MemoryKind kind, iovec piece) const noexcept;
  // Empties both caches of what is idle.
  void flush() noexcept;

 private:
  const Settings& settings_;
  std::optional<DirectAccess> direct_;
  std::mutex mutex_;  // for making the next
  std::unique_ptr<GpuRegistrations> registrations_;
};

}  // namespace pinion
