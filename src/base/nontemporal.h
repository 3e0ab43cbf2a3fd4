// Copies that go to memory and leave nothing in this CPU's cache. Where there are no such stores, they are
// ordinary copies.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace pinion {

// Other CPUs may see later stores first, unless fence_nontemporal comes between.
inline void copy_nontemporal(std::byte* into, const std::byte* from, size_t bytes) noexcept {
  size_t done = 0;
#ifdef __SSE2__
  // Only whole lines, since memory would have to be read to write a part of one.
  constexpr size_t line = 64;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(into) % line);
  std::memcpy(into, from, done);
  for (; bytes - done >= line; done += line) {
#pragma GCC unroll 4
    for (size_t word = 0; word < line / sizeof(__m128i); ++word) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(into + done) + word,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + word));
    }
  }
#endif
  std::memcpy(into + done, from + done, bytes - done);
}

inline void fence_nontemporal() noexcept {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace pinion
