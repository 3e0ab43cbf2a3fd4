// What pins pages and gives them keys: an adapter's protection domain, or a test's stand-in.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pinion {

// Local reading is always allowed. With `own_base`, the adapter knows the range by addresses that no other
// registration of the process ever has, so that a dead key opens nothing even when its number is reused.
enum class Access : uint8_t {
  local_read = 0,
  local_write = 1,
  remote_read = 2,
  remote_write = 4,
  own_base = 8
};

constexpr Access operator|(Access a, Access b) noexcept {
  return static_cast<Access>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}
constexpr bool allows(Access granted, Access wanted) noexcept { return (granted | wanted) == granted; }

struct MemoryKeys {
  uint32_t lkey = 0;
  uint32_t rkey = 0;
  void* handle = nullptr;  // the registrar's own
  uint64_t base = 0;       // what the adapter calls the first byte
};

struct RegistrarLimits {
  size_t max_regions;
  size_t max_region_bytes;
  bool hidden_from_children = false;  // fork leaves pinned pages out of the child
};

// Several threads may call it at once.
class Registrar {
 public:
  virtual ~Registrar() = default;
  // Returns 0 or a positive errno.
  [[nodiscard]] virtual int pin(void* address, size_t length, Access access, MemoryKeys& keys) noexcept = 0;
  virtual void unpin(const MemoryKeys& keys) noexcept = 0;
  [[nodiscard]] virtual RegistrarLimits limits() const noexcept = 0;
};

}  // namespace pinion
