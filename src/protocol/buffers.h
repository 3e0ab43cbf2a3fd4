// An operation's local memory, seen as one run of bytes.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "protocol/operations.h"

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

// For an address from a peer, once a region has vouched for it.
inline std::byte* memory_at(uint64_t address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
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

inline void scatter(std::span<const iovec> pieces, size_t offset, const std::byte* from,
                    size_t bytes) noexcept {
  if (pieces.size() == 1) [[likely]] {
    return copy_bytes(static_cast<std::byte*>(pieces[0].iov_base) + offset, from, bytes);
  }
  for_each_piece(pieces, offset, bytes,
                 [from](std::byte* into, size_t done, size_t size) { std::memcpy(into, from + done, size); });
}

class Buffers {
 public:
  [[gnu::always_inline]] void assign(std::span<const iovec> pieces) noexcept {
    count_ = pieces.size();
    if (count_ == 1) [[likely]] {
      pieces_[0].iov_base = pieces[0].iov_base;
      pieces_[0].iov_len = pieces[0].iov_len;
    } else {
      std::ranges::copy(pieces, pieces_.begin());
    }
  }
  void assign(void* address, size_t length) noexcept {
    pieces_[0] = {address, length};
    count_ = 1;
  }

  [[nodiscard]] std::span<const iovec> pieces() const noexcept { return {pieces_.data(), count_}; }
  [[nodiscard]] std::byte* start() const noexcept {
    return count_ == 0 ? nullptr : static_cast<std::byte*>(pieces_[0].iov_base);
  }

  [[nodiscard]] bool has_run_of(size_t bytes) const noexcept {
    return count_ != 0 && bytes <= pieces_[0].iov_len;
  }

  // The same memory without empty pieces, cut to a range.
  [[nodiscard]] Buffers slice(size_t offset, size_t bytes) const noexcept {
    Buffers part{};
    for_each_piece(pieces(), offset, bytes, [&part](std::byte* address, size_t /*done*/, size_t size) {
      part.pieces_[part.count_++] = {address, size};
    });
    return part;
  }

  // The contiguous start of a range that is not empty.
  [[nodiscard]] iovec run_at(size_t offset, size_t bytes) const noexcept {
    return slice(offset, bytes).pieces_[0];
  }

 private:
  size_t count_ = 0;
  std::array<iovec, max_iov_count> pieces_;
};

}  // namespace pinion
