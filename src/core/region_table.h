// The open memory regions of a domain, by key.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/counter.h"
#include "memory/registration_cache.h"

namespace pinion {

struct Region {
  uint64_t address = 0;
  size_t length = 0;
  Access access = Access::local_read;
  uint64_t key = 0;
  Pin pin;                     // empty without an adapter, or if pinning failed
  Counter* counter = nullptr;  // counts remote writes
};

class RegionTable {
 public:
  // Gives the region a slot and its key; `counted` is RegionKey's. Throws Error or bad_alloc.
  Region& insert(uint64_t address, size_t length, Access access, Pin pin, bool counted);
  void remove(Region& region) noexcept;
  // Null unless all 64 bits name an open region.
  [[nodiscard]] Region* find(uint64_t key) const noexcept;
};

}  // namespace pinion
