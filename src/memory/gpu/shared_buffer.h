// How one process names a GPU allocation to another on its node. It travels in the packet `share`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace pinion {

struct SharedBuffer {
  uint64_t process;  // a random number, which unlike a process id never comes back
  uint64_t id;       // the driver's, which changes when the address is allocated again
  uint64_t base;
  uint64_t bytes;
  uint64_t has_handle;  // without one, only the same process can use it
  std::array<std::byte, 64> handle;
};

static_assert(sizeof(SharedBuffer) == 104);

}  // namespace pinion
