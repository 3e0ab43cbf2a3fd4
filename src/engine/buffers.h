// An operation's local memory, seen as one run of bytes.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/containers/pieces.h"
#include "engine/operations.h"

namespace pinion {

// For an address from a peer, once a region has vouched for it.
inline std::byte* memory_at(uint64_t address) noexcept {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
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
