#include "api/harness/bytes.h"

#include <algorithm>
#include <cstring>

namespace pinion::test {

void fill(std::span<uint8_t> bytes, uint64_t seed) {
  constexpr uint64_t step = 0x9e3779b97f4a7c15;
  uint64_t word = (seed + 1) * 0xd1342543de82ef95;
  // Bare pointers, since tests are built without optimisation.
  uint8_t* at = bytes.data();
  size_t left = bytes.size();
  for (; left >= sizeof word; left -= sizeof word, at += sizeof word, word += step) {
    std::memcpy(at, &word, sizeof word);
  }
  if (left > 0) std::memcpy(at, &word, left);
}

void wipe(std::span<uint8_t> bytes) {
  if (!bytes.empty()) std::memset(bytes.data(), 0, bytes.size());
}

Bytes pattern(size_t length, uint64_t seed) {
  Bytes bytes(length);
  fill(bytes, seed);
  return bytes;
}

testing::AssertionResult same(std::span<const uint8_t> actual, std::span<const uint8_t> expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes instead of " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const auto [wrong, right] = std::ranges::mismatch(actual, expected);
  return testing::AssertionFailure() << "byte " << wrong - actual.begin() << " of " << actual.size() << " is "
                                     << int{*wrong} << " instead of " << int{*right};
}

testing::AssertionResult holds(std::span<const uint8_t> actual, uint64_t seed) {
  return same(actual, pattern(actual.size(), seed));
}

testing::AssertionResult all_zero(std::span<const uint8_t> actual) {
  return same(actual, Bytes(actual.size()));
}

}  // namespace pinion::test
