// Buffers whose every byte tells where it belongs.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <vector>

namespace pinion::test {

inline constexpr size_t kib = 1024;
inline constexpr size_t mib = 1024 * kib;

using Bytes = std::vector<uint8_t>;

// A shorter pattern is a prefix of a longer one with the same seed.
void fill(std::span<uint8_t> bytes, uint64_t seed);
Bytes pattern(size_t length, uint64_t seed);
void wipe(std::span<uint8_t> bytes);

// On failure, these name the first byte that differs.
testing::AssertionResult same(std::span<const uint8_t> actual, std::span<const uint8_t> expected);
testing::AssertionResult holds(std::span<const uint8_t> actual, uint64_t seed);
testing::AssertionResult all_zero(std::span<const uint8_t> actual);

}  // namespace pinion::test
