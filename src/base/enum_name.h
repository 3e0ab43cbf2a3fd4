// The name of an enumerator, from a list in the order of their values.
#pragma once

#include <cstddef>
#include <initializer_list>

namespace pinion {

// The value may come from a file or another process, so it is checked.
template <class Enum>
const char* enum_name(Enum value, std::initializer_list<const char*> names) noexcept {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace pinion
