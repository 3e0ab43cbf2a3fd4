// What monitors that live in patched code share. Libraries that hook memory calls overwrite the C library's
// functions without chaining, so the last one wins and the others must notice.
#pragma once

#include <link.h>

#include <array>
#include <cstdint>
#include <vector>

#include "memory/monitor/monitor.h"

namespace pinion {

// The C library's functions through which private memory can be replaced.
inline constexpr std::array unmapping_functions{"munmap", "mremap", "madvise", "mmap",
                                                "brk",    "sbrk",   "shmat",   "process_madvise"};

// The C library's own, whatever interposes on the name. Null if it has none, or in a static program.
const uint8_t* libc_function(const char* name) noexcept;
// Calls `visit` with the dl_phdr_info of the program and of each library, under the loader's lock.
template <class Visit>
void for_each_loaded_object(Visit visit) {
  const auto call = [](dl_phdr_info* object, size_t, void* data) {
    (*static_cast<Visit*>(data))(*object);
    return 0;
  };
  dl_iterate_phdr(call, &visit);
}

// Hooks are never removed, since a thread may be inside one, so their code must outlive dlclose.
void keep_this_library_loaded() noexcept;
// Has the hooks of Open MPI and UCX report to us, where they are installed. False if neither is loaded.
bool listen_to_host_libraries();

// Some words of machine code, and a checksum that tells when any of them has been rewritten.
class CodeChecksum {
 public:
  // Covers `bytes` from each address that is not null.
  CodeChecksum(const std::vector<const uint8_t*>& addresses, size_t bytes);
  [[nodiscard]] uint64_t compute() const noexcept;

 private:
  std::vector<const uint8_t*> words_;
};

// A monitor that is fed by hooks. It stops for good once the code that they depend on has changed.
class HookMonitor final : public Monitor {
 public:
  // Checks the first instructions of the unmapping functions, and those at `patches`.
  HookMonitor(MonitorChoice kind, std::vector<const uint8_t*> patches);
  bool is_current(Range range) noexcept override;

 private:
  const CodeChecksum code_;
  const uint64_t expected_ = code_.compute();
};

}  // namespace pinion
