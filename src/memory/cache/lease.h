// A registration whose key peers may remember.
#pragma once

#include <atomic>
#include <utility>

#include "memory/cache/pin.h"

namespace pinion {

// Its key is dead once it has been destroyed. One whose pages may be replaced is revoked before they are.
class Lease {
 public:
  explicit Lease(Pin pin) noexcept : keys(pin.keys()), pin_(std::move(pin)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  virtual ~Lease() = default;

  [[nodiscard]] bool is_revoked() const noexcept { return revoked_.load(std::memory_order_relaxed); }

  const MemoryKeys keys;

 protected:
  void revoke() noexcept {
    revoked_.store(true);
    pin_.reset();
  }

 private:
  Pin pin_;
  std::atomic<bool> revoked_{false};
};

}  // namespace pinion
