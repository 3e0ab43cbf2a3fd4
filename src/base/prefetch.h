// Asks for a cache line ahead of its use. Any address will do.
#pragma once

namespace pinion {

inline void prefetch_to_write(const void* line) noexcept {
#ifdef __x86_64__
  // Without -mprfchw, the builtin asks only for a shared copy.
  asm volatile("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

}  // namespace pinion
