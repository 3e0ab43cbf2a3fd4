// Diverts the C library's memory system calls, its internal ones included. x86-64 and aarch64 only.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace pinion {

inline constexpr int madv_guard_install = 102;  // older headers lack it
// The C library's madvise(), process_madvise() and syscall() enter the kernel within this many bytes.
inline constexpr size_t syscall_wrapper_bytes = 48;

struct SystemCall {
  long number;
  std::array<uintptr_t, 6> arguments;
};

// Enters the kernel without passing any hook. Returns a negative errno on failure.
long call_kernel(const SystemCall& call) noexcept;

enum class Diverted : uint8_t {
  without_events,  // of userfaultfd: shmat, and madvise and process_madvise when they install guard pages
  all              // those always, and mmap, munmap, mremap and brk
};

struct Diversion {
  std::vector<const uint8_t*> sites;
  const char* taken_over = nullptr;  // a function that another library has replaced, if there is one
};

// From now on the C library and the dynamic loader call `hook` in place of these system calls, for the life
// of the process. Safe while other threads run, but callers are serialised. A second call patches only what
// is not patched. Throws Error.
Diversion divert_memory_calls(Diverted calls, long (*hook)(const SystemCall& call) noexcept);

}  // namespace pinion
