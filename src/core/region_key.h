// The 64-bit key of a memory region. It serves both links.
#pragma once

#include <cstdint>

namespace pinion {

struct RegionKey {
  static constexpr unsigned slot_bits = 20;
  static constexpr unsigned generation_bits = 8;

  uint32_t rkey = 0;  // the adapter's, or a serial number if software_only
  uint32_t slot = 0;
  uint32_t generation = 0;
  bool software_only = false;  // not pinned: RMA goes as packets
  bool readable = false;       // has FI_REMOTE_READ
  bool on_device = false;      // a write is in place only once a later read has returned
  bool counted = false;        // has FI_RMA_EVENT, or its domain has: the target is told of each access

  [[nodiscard]] constexpr uint64_t encode() const noexcept {
    const uint32_t upper = slot | (generation & mask(generation_bits)) << slot_bits |
                           uint32_t{on_device} << 28 | uint32_t{software_only} << 29 |
                           uint32_t{readable} << 30 | uint32_t{counted} << 31;
    return uint64_t{upper} << 32 | (rkey ^ scramble(upper));
  }

  static constexpr RegionKey decode(uint64_t key) noexcept {
    const auto upper = static_cast<uint32_t>(key >> 32);
    return {.rkey = static_cast<uint32_t>(key) ^ scramble(upper),
            .slot = upper & mask(slot_bits),
            .generation = upper >> slot_bits & mask(generation_bits),
            .software_only = (upper >> 29 & 1) != 0,
            .readable = (upper >> 30 & 1) != 0,
            .on_device = (upper >> 28 & 1) != 0,
            .counted = (upper >> 31) != 0};
  }

 private:
  static constexpr uint32_t mask(unsigned bits) noexcept { return (uint32_t{1} << bits) - 1; }
  // An adapter checks only the rkey. Mixing the other half into it makes a key that is wrong anywhere fail.
  static constexpr uint32_t scramble(uint32_t upper) noexcept { return upper * 0x9e3779b1; }
};

}  // namespace pinion
