// The checks that every data transfer call makes on its buffers and flags.
#pragma once

#include <bit>
#include <span>

#include "engine/request/operations.h"
#include "prov/offer.h"

namespace pinion {

// Flags that the calls which take them accept. Programs pass one set to both directions, so a flag that
// is merely without meaning is dropped.
inline constexpr uint64_t transmit_call_flags = transmit_op_flags | FI_REMOTE_CQ_DATA | FI_MORE | FI_FENCE;
inline constexpr uint64_t unsupported_call_flags = FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

// The local side of an operation. Everything here is inlined, so that a call with one buffer pays for no
// more.
struct CallBuffers {
  std::span<const iovec> pieces;
  size_t length = 0;
  uint64_t descriptor = 0;
  uint64_t any_descriptor = 0;         // all of them, or-ed together
  void* const* descriptors = nullptr;  // null if there is only `descriptor`
  bool valid = false;

  [[gnu::always_inline]] CallBuffers(const iovec& piece, void* given_descriptor) noexcept
      : pieces(&piece, 1),
        length(piece.iov_len),
        descriptor(std::bit_cast<uint64_t>(given_descriptor)),
        any_descriptor(descriptor),
        valid(piece.iov_base != nullptr || piece.iov_len == 0) {}

  [[gnu::always_inline]] CallBuffers(const iovec* given, size_t count, void** given_descriptors) noexcept {
    if (count > max_iov_count || (given == nullptr && count != 0)) return;
    pieces = {given, count};
    for (const iovec& piece : pieces) {
      if (piece.iov_base == nullptr && piece.iov_len != 0) return;
      if (__builtin_add_overflow(length, piece.iov_len, &length)) return;
    }
    if (given_descriptors != nullptr && count != 0) {
      descriptors = given_descriptors;
      descriptor = std::bit_cast<uint64_t>(descriptors[0]);
      for (void* each : std::span(descriptors, count)) any_descriptor |= std::bit_cast<uint64_t>(each);
    }
    valid = true;
  }

  // 0, or why they cannot be transmitted with these flags.
  [[nodiscard, gnu::always_inline]] int check(uint64_t flags) const noexcept {
    if (!valid) [[unlikely]]
      return -FI_EINVAL;
    if (length <= max_inject_bytes) [[likely]]
      return 0;
    return (flags & FI_INJECT) != 0 || length > max_message_bytes ? -FI_EMSGSIZE : 0;
  }
};

inline iovec piece_of(const void* buffer, size_t length) noexcept {
  return {const_cast<void*>(buffer), length};
}

}  // namespace pinion
