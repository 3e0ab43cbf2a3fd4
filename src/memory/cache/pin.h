// A counted reference to a registration, whose pages stay pinned while any reference lives.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "memory/cache/registrar.h"
#include "observe/stats.h"

namespace pinion {

// The part of a registration's owner that a release touches.
struct RegistrationOwner {
  Stat busy_bytes;  // of transfer registrations that are in use
};

struct Registration {
  uintptr_t start = 0;
  uintptr_t end = 0;
  RegistrationOwner* owner = nullptr;  // null once its cache is gone
  // Only the cache's user writes it. At zero, any thread that needs the room may evict the registration.
  std::atomic<uint32_t> references{0};
  Access access = Access::local_read;
  bool cached = false;
  bool reused = false;  // since the eviction sweep last passed it
  MemoryKeys keys;
};

void deregister(Registration& registration) noexcept;

class Pin {
 public:
  Pin() = default;
  // Takes over a reference that has been counted already.
  explicit Pin(Registration* registration) noexcept : registration_(registration) {}
  Pin(const Pin& other) noexcept : registration_(other.registration_) {
    if (registration_ == nullptr) return;
    std::atomic<uint32_t>& references = registration_->references;
    references.store(references.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
  Pin(Pin&& other) noexcept : registration_(std::exchange(other.registration_, nullptr)) {}
  Pin& operator=(Pin other) noexcept {
    std::swap(registration_, other.registration_);
    return *this;
  }
  ~Pin() { reset(); }

  explicit operator bool() const noexcept { return registration_ != nullptr; }
  [[nodiscard]] const MemoryKeys& keys() const noexcept { return registration_->keys; }

  void reset() noexcept {
    Registration* registration = std::exchange(registration_, nullptr);
    if (registration == nullptr) return;
    const uint32_t left = registration->references.load(std::memory_order_relaxed) - 1;
    if (left == 0) {
      if (!registration->cached) [[unlikely]]
        return deregister(*registration);
      registration->owner->busy_bytes.sub(registration->end - registration->start);
    }
    registration->references.store(left, std::memory_order_release);
  }

  // How many bytes from `address` on it covers with `access`; 0 if none.
  [[nodiscard]] size_t covered_from(const void* address, Access access) const noexcept {
    const auto from = reinterpret_cast<uintptr_t>(address);
    if (registration_ == nullptr || !allows(registration_->access, access)) return 0;
    return from >= registration_->start && from < registration_->end ? registration_->end - from : 0;
  }

 private:
  Registration* registration_ = nullptr;
};

}  // namespace pinion
