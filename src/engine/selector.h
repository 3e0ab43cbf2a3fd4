// Which messages a receive takes, and the hash under which the two find each other.
#pragma once

#include <bit>
#include <cstdint>

namespace pinion {

struct Peer;

struct Selector {
  const Peer* peer;  // null for any
  uint64_t tag;
  uint64_t ignore;

  [[nodiscard]] bool takes(const Peer* from, uint64_t message_tag) const noexcept {
    return ((tag ^ message_tag) & ~ignore) == 0 && (peer == nullptr || peer == from);
  }
};

// Both MPIs ignore a few protocol bits even in an exact receive, so those bits stay out of the hash.
class MatchHash {
 public:
  // Tables use the top bits.
  [[nodiscard]] uint64_t operator()(const Peer* peer, uint64_t tag) const noexcept {
    constexpr uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    const uint64_t key = (tag & ~unhashed_bits_) + reinterpret_cast<uintptr_t>(peer) * 0xff51afd7ed558ccd;
    return (key ^ key >> 32) * golden_ratio;
  }
  // Whether a receive with this mask can go by the hash.
  [[nodiscard]] bool suits(uint64_t ignore) const noexcept { return (ignore & ~unhashed_bits_) == 0; }
  // Makes it suit, unless that would leave out too much. The caller then empties its tables.
  [[nodiscard]] bool widen(uint64_t ignore) noexcept {
    if (std::popcount(ignore | unhashed_bits_) > max_unhashed_bits) return false;
    unhashed_bits_ |= ignore;
    return true;
  }

 private:
  static constexpr int max_unhashed_bits = 8;

  uint64_t unhashed_bits_ = 0;
};

}  // namespace pinion
