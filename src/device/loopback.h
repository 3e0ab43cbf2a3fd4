// Pins device memory with an adapter, and copies it through a queue pair that is connected to itself.
#pragma once

#include <memory>
#include <mutex>

#include "device/device.h"
#include "memory/cache/registration_cache.h"
#include "memory/gpu/device_registrar.h"

namespace pinion {

class Loopback final : public DeviceRegistrar {
 public:
  // Both outlive it. The queue pair is made by the first copy.
  Loopback(Device& device, RegistrationCache& cache) noexcept;
  ~Loopback();

  int pin(Range range, Dmabuf dmabuf, Access access, MemoryKeys& keys) noexcept override;
  void unpin(const MemoryKeys& keys) noexcept override;
  int read(std::span<std::byte> into, uint64_t address, uint32_t lkey) noexcept override;
  int write(uint64_t address, uint32_t lkey, std::span<const std::byte> from) noexcept override;

 private:
  struct Queues;

  [[nodiscard]] int open() noexcept;
  [[nodiscard]] int transfer(ibv_wr_opcode opcode, ibv_sge device_side) noexcept;

  Device& device_;
  RegistrationCache& cache_;
  std::mutex mutex_;
  std::unique_ptr<Queues> queues_;  // null again after a failure
};

}  // namespace pinion
