// Numbers for things that come and go, the lowest free one first.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

namespace pinion {

// Moves `gap` on to a null entry, adding one if need be. False if that would pass `limit` entries, or memory
// runs out.
template <class T>
[[nodiscard]] bool find_gap(std::vector<T*>& entries, size_t& gap, size_t limit) noexcept {
  while (gap < entries.size() && entries[gap] != nullptr) ++gap;
  if (gap >= limit) return false;
  try {
    if (gap == entries.size()) entries.push_back(nullptr);
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

}  // namespace pinion
