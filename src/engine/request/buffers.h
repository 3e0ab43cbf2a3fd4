// The application's memory, seen as one run of bytes, and the only ways in which the engine copies it.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/containers/pieces.h"
#include "base/nontemporal.h"
#include "memory/gpu/device_memory.h"

namespace pinion {

inline constexpr size_t max_iov_count = 4;

// Refers to a list of pieces that someone else keeps.
struct BufferView : std::span<const iovec> {
  using std::span<const iovec>::span;
  // NOLINTNEXTLINE(google-explicit-constructor)
  BufferView(std::span<const iovec> pieces, MemoryKind memory = MemoryKind::host) noexcept
      : std::span<const iovec>(pieces), kind(memory) {}

  MemoryKind kind = MemoryKind::host;
};

// From the application's host memory into Pinion's.
[[gnu::always_inline]] inline void copy_in(std::byte* into, BufferView from, size_t offset,
                                           size_t bytes) noexcept {
  gather(from, offset, into, bytes);
}

[[gnu::noinline]] inline void copy_in_nontemporal(std::byte* into, std::span<const iovec> from, size_t offset,
                                                  size_t bytes) noexcept {
  for_each_piece(from, offset, bytes, [into](const std::byte* piece, size_t done, size_t size) {
    copy_nontemporal(into + done, piece, size);
  });
}

// From Pinion's memory into the application's host memory.
[[gnu::always_inline]] inline void copy_out(BufferView into, size_t offset,
                                            std::span<const std::byte> bytes) noexcept {
  scatter(into, offset, bytes.data(), bytes.size());
}

// The same for memory of any kind. With device memory they wait, and give false if the copy fails. So nothing
// is copied straight into a reserved packet.
[[nodiscard]] inline bool try_copy_in(std::byte* into, BufferView from, size_t offset,
                                      size_t bytes) noexcept {
  if (from.kind != MemoryKind::host) [[unlikely]]
    return copy_from_device(from.kind, from, offset, {into, bytes});
  return copy_in(into, from, offset, bytes), true;
}

[[nodiscard]] inline bool try_copy_out(BufferView into, size_t offset,
                                       std::span<const std::byte> bytes) noexcept {
  if (into.kind != MemoryKind::host) [[unlikely]]
    return copy_to_device(into.kind, into, offset, bytes);
  return copy_out(into, offset, bytes), true;
}

// Keeps a list of at most max_iov_count pieces.
class Buffers {
 public:
  Buffers() = default;
  Buffers(void* address, size_t length, MemoryKind kind = MemoryKind::host) noexcept
      : count_(1), kind_(kind) {
    pieces_[0] = {address, length};
  }

  [[gnu::always_inline]] void assign(BufferView view) noexcept {
    count_ = static_cast<uint32_t>(view.size());
    kind_ = view.kind;
    if (count_ == 1) [[likely]] {
      pieces_[0].iov_base = view[0].iov_base;
      pieces_[0].iov_len = view[0].iov_len;
    } else {
      std::ranges::copy(view, pieces_.begin());
    }
  }

  [[nodiscard]] BufferView view() const noexcept { return {{pieces_.data(), count_}, kind_}; }
  [[nodiscard]] bool is_on_device() const noexcept { return kind_ != MemoryKind::host; }
  [[nodiscard]] bool is_one_host_piece() const noexcept { return count_ == 1 && !is_on_device(); }
  [[nodiscard]] std::byte* start() const noexcept {
    return count_ == 0 ? nullptr : static_cast<std::byte*>(pieces_[0].iov_base);
  }

  // The same memory without empty pieces, cut to a range.
  [[nodiscard]] Buffers slice(size_t offset, size_t bytes) const noexcept {
    Buffers part{};
    part.kind_ = kind_;
    for_each_piece(view(), offset, bytes, [&part](std::byte* address, size_t /*done*/, size_t size) {
      part.pieces_[part.count_++] = {address, size};
    });
    return part;
  }

  // The contiguous start of a range that is not empty.
  [[nodiscard]] iovec run_at(size_t offset, size_t bytes) const noexcept {
    return slice(offset, bytes).pieces_[0];
  }

 private:
  uint32_t count_ = 0;
  MemoryKind kind_ = MemoryKind::host;
  std::array<iovec, max_iov_count> pieces_;
};

}  // namespace pinion
