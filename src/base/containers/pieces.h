// Copies to and from a list of buffers as if it were one run of bytes.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

namespace pinion {

// Calls step(memory, bytes before it, its size) for each non-empty part of a range.
template <class Step>
void for_each_piece(std::span<const iovec> pieces, size_t offset, size_t bytes, Step step) noexcept {
  size_t done = 0;
  for (const iovec& piece : pieces) {
    if (done == bytes) return;
    if (offset >= piece.iov_len) {
      offset -= piece.iov_len;
      continue;
    }
    const size_t size = std::min(piece.iov_len - offset, bytes - done);
    step(static_cast<std::byte*>(piece.iov_base) + offset, done, size);
    done += size;
    offset = 0;
  }
}

// Saves the call to memcpy for the sizes where it would cost more than the copy.
[[gnu::always_inline]] inline void copy_bytes(std::byte* into, const std::byte* from, size_t bytes) noexcept {
  constexpr size_t word = 8;
  if (bytes >= word && bytes <= 2 * word) {
    std::memcpy(into, from, word);
    std::memcpy(into + bytes - word, from + bytes - word, word);
  } else if (bytes != 0) {
    std::memcpy(into, from, bytes);
  }
}

[[gnu::noinline]] inline void gather_pieces(std::span<const iovec> pieces, size_t offset, std::byte* into,
                                            size_t bytes) noexcept {
  for_each_piece(pieces, offset, bytes, [into](const std::byte* from, size_t done, size_t size) {
    std::memcpy(into + done, from, size);
  });
}

[[gnu::always_inline]] inline void gather(std::span<const iovec> pieces, size_t offset, std::byte* into,
                                          size_t bytes) noexcept {
  if (pieces.size() == 1) [[likely]] {
    return copy_bytes(into, static_cast<const std::byte*>(pieces[0].iov_base) + offset, bytes);
  }
  if (bytes != 0) gather_pieces(pieces, offset, into, bytes);
}

[[gnu::noinline]] inline void scatter_pieces(std::span<const iovec> pieces, size_t offset,
                                             const std::byte* from, size_t bytes) noexcept {
  for_each_piece(pieces, offset, bytes,
                 [from](std::byte* into, size_t done, size_t size) { std::memcpy(into, from + done, size); });
}

[[gnu::always_inline]] inline void scatter(std::span<const iovec> pieces, size_t offset,
                                           const std::byte* from, size_t bytes) noexcept {
  if (pieces.size() == 1) [[likely]] {
    return copy_bytes(static_cast<std::byte*>(pieces[0].iov_base) + offset, from, bytes);
  }
  scatter_pieces(pieces, offset, from, bytes);
}

}  // namespace pinion
