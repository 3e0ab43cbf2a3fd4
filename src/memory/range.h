// Half-open ranges of addresses.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace pinion {

// No user address reaches this, even with five-level page tables.
inline constexpr uintptr_t address_limit = uintptr_t{1} << 56;

inline size_t page_bytes() noexcept { return static_cast<size_t>(getpagesize()); }

struct Range {
  uintptr_t start = 0;
  uintptr_t end = 0;

  // Cut off at address_limit.
  static constexpr Range of(uintptr_t address, size_t length) noexcept {
    const uintptr_t first = std::min(address, address_limit);
    return {first, first + std::min(length, address_limit - first)};
  }
  static Range of(const void* address, size_t length) noexcept {
    return of(reinterpret_cast<uintptr_t>(address), length);
  }

  [[nodiscard]] void* address() const noexcept {
    return reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
  }
  [[nodiscard]] constexpr size_t size() const noexcept { return end - start; }
  [[nodiscard]] constexpr bool contains(Range other) const noexcept {
    return start <= other.start && other.end <= end;
  }
  [[nodiscard]] constexpr bool overlaps(Range other) const noexcept {
    return start < other.end && other.start < end;
  }
  [[nodiscard]] constexpr Range joined(Range other) const noexcept {
    return {std::min(start, other.start), std::max(end, other.end)};
  }
  [[nodiscard]] constexpr Range prefix(size_t bytes) const noexcept {
    return {start, start + std::min(bytes, size())};
  }
  [[nodiscard]] Range whole_pages() const noexcept {
    const uintptr_t mask = page_bytes() - 1;
    return {start & ~mask, (end + mask) & ~mask};
  }
  bool operator==(const Range&) const = default;
};

inline constexpr Range all_addresses{0, address_limit};

}  // namespace pinion
