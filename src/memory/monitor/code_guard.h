// What monitors that live in patched code share. Libraries that hook memory calls overwrite the C library's
// functions without chaining, so the last one wins and the others must notice.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "memory/monitor/monitor.h"

namespace pinion {

// The C library's functions through which private memory can be replaced.
inline constexpr std::array unmapping_functions{"munmap", "mremap", "madvise", "mmap",
                                                "brk",    "sbrk",   "shmat"};

// The C library's own, whatever interposes on the name. Null in a static program.
const uint8_t* libc_function(const char* name) noexcept;
// Hooks are never removed, since a thread may be inside one, so their code must outlive dlclose.
void keep_this_library_loaded() noexcept;
// Has the hooks of Open MPI and UCX report to us, where they are installed. False if neither is loaded.
bool listen_to_host_libraries();

// Stops for good once the code that it depends on has changed.
class GuardedMonitor final : public Monitor {
 public:
  // Guards the first instructions of the unmapping functions, and 8 bytes at each of `patches`.
  GuardedMonitor(MonitorChoice kind, std::vector<const uint8_t*> patches);

 private:
  struct Word {
    const uint8_t* address;
    uint64_t value;
  };

  bool catch_up(Range range) noexcept override;

  std::vector<Word> words_;
};

}  // namespace pinion
