// The IP addresses that share a prefix.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/address.h"

namespace pinion {

struct Subnet {
  Address address;  // any one of them
  uint8_t prefix_bits = 0;

  [[nodiscard]] bool contains(const Address& other) const noexcept {
    const size_t whole = prefix_bits / 8;
    const unsigned rest = prefix_bits % 8;
    return other.family == address.family &&
           std::equal(address.ip.begin(), address.ip.begin() + whole, other.ip.begin()) &&
           (rest == 0 || (address.ip[whole] ^ other.ip[whole]) >> (8 - rest) == 0);
  }
};

}  // namespace pinion
