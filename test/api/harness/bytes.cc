#include "api/harness/bytes.h"

#include <algorithm>
#include <cstring>

namespace pinion::test {
namespace {

// The bytes where the CPU may read them, which may be in `room`.
std::span<const uint8_t> readable(std::span<const uint8_t> bytes, std::vector<uint8_t>& room) {
  if (!is_on_device(bytes.data())) return bytes;
  room.resize(bytes.size());
  copy_bytes(room.data(), bytes.data(), bytes.size());
  return room;
}

void fill_host(std::span<uint8_t> bytes, uint64_t which) {
  constexpr uint64_t step = 0x9e3779b97f4a7c15;
  uint64_t word = (which + 1) * 0xd1342543de82ef95;
  // Bare pointers, since tests are built without optimisation.
  uint8_t* at = bytes.data();
  size_t left = bytes.size();
  for (; left >= sizeof word; left -= sizeof word, at += sizeof word, word += step) {
    std::memcpy(at, &word, sizeof word);
  }
  if (left > 0) std::memcpy(at, &word, left);
}

std::vector<uint8_t> host_pattern(size_t length, uint64_t which) {
  std::vector<uint8_t> bytes(length);
  fill_host(bytes, which);
  return bytes;
}

}  // namespace

void fill(std::span<uint8_t> bytes, uint64_t seed) {
  if (!is_on_device(bytes.data())) return fill_host(bytes, seed);
  copy_bytes(bytes.data(), host_pattern(bytes.size(), seed).data(), bytes.size());
}

void wipe(std::span<uint8_t> bytes, uint8_t with) {
  if (bytes.empty()) return;
  if (!is_on_device(bytes.data())) return void(std::memset(bytes.data(), with, bytes.size()));
  copy_bytes(bytes.data(), std::vector(bytes.size(), with).data(), bytes.size());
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
  std::vector<uint8_t> actual_copy;
  std::vector<uint8_t> expected_copy;
  actual = readable(actual, actual_copy);
  expected = readable(expected, expected_copy);
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const auto [wrong, right] = std::ranges::mismatch(actual, expected);
  return testing::AssertionFailure() << "byte " << wrong - actual.begin() << " of " << actual.size() << " is "
                                     << int{*wrong} << " instead of " << int{*right};
}

testing::AssertionResult holds(std::span<const uint8_t> actual, uint64_t seed) {
  return same(actual, host_pattern(actual.size(), seed));
}

testing::AssertionResult all_zero(std::span<const uint8_t> actual) {
  return same(actual, std::vector<uint8_t>(actual.size()));
}

}  // namespace pinion::test
