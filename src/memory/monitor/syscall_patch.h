// Diverts the C library's memory system calls, its internal ones included. x86-64 only.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace pinion {

struct SystemCall {
  long number;
  std::array<uintptr_t, 6> arguments;
};

// Enters the kernel without passing any hook. Returns a negative errno on failure.
long call_kernel(const SystemCall& call) noexcept;

struct Diversion {
  std::vector<const uint8_t*> sites;
  const char* taken_over = nullptr;  // a function that another library has replaced, if there is one
};

// From now on the C library and the dynamic loader call `hook` in place of mmap, munmap, mremap, madvise, brk
// and shmat, for the life of the process. Safe while other threads run. A second call patches only what has
// been restored since. Throws Error.
Diversion divert_memory_calls(long (*hook)(const SystemCall& call) noexcept);

}  // namespace pinion
