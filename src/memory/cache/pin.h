// A counted reference to a registration, whose pages stay pinned while any reference lives.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "memory/cache/registrar.h"
#include "memory/range.h"

namespace pinion {

class DeviceRegistrar;

// What a Pin sees of a registration. Only `references` changes once it has been made.
struct Registration {
  Range range;
  Access access = Access::local_read;
  MemoryKeys keys;
  std::atomic<uint32_t> references{1};
  DeviceRegistrar* device = nullptr;  // set for device memory, which no region store knows
};

// Drops one reference. Defined by the region store.
void release(Registration& registration) noexcept;

// Different Pins of one registration may be copied and released on different threads at once.
class Pin {
 public:
  Pin() = default;
  // Takes over a reference that has been counted already.
  explicit Pin(Registration* registration) noexcept : registration_(registration) {}
  Pin(const Pin& other) noexcept : registration_(other.registration_) {
    if (registration_ != nullptr) registration_->references.fetch_add(1, std::memory_order_relaxed);
  }
  Pin(Pin&& other) noexcept : registration_(std::exchange(other.registration_, nullptr)) {}
  Pin& operator=(Pin other) noexcept {
    std::swap(registration_, other.registration_);
    return *this;
  }
  ~Pin() { reset(); }

  explicit operator bool() const noexcept { return registration_ != nullptr; }
  [[nodiscard]] const MemoryKeys& keys() const noexcept { return registration_->keys; }

  // Not null if the CPU must not touch the memory, and no other registration may stand in for this one.
  [[nodiscard]] DeviceRegistrar* device() const noexcept {
    return registration_ != nullptr ? registration_->device : nullptr;
  }

  void reset() noexcept {
    if (registration_ != nullptr) release(*std::exchange(registration_, nullptr));
  }

  // How many bytes from `address` on it covers with `access`; 0 if none.
  [[nodiscard]] size_t covered_from(const void* address, Access access) const noexcept {
    const auto from = reinterpret_cast<uintptr_t>(address);
    if (registration_ == nullptr || !allows(registration_->access, access)) return 0;
    const Range range = registration_->range;
    return from >= range.start && from < range.end ? range.end - from : 0;
  }

 private:
  Registration* registration_ = nullptr;
};

}  // namespace pinion
