// The contents of an address vector, which several endpoints may share.
#pragma once

#include <rdma/fabric.h>

#include "base/address.h"

namespace pinion {

class AddressTable {
 public:
  // Takes the lowest free index. Throws bad_alloc.
  fi_addr_t insert(const Address& address);
  // False if the index is not in use.
  bool remove(fi_addr_t index) noexcept;
  // Null if the index is not in use.
  [[nodiscard]] const Address* at(fi_addr_t index) const noexcept;
  // An index whose address has the same identity, or FI_ADDR_NOTAVAIL.
  [[nodiscard]] fi_addr_t find(const Address& address) const noexcept;
};

}  // namespace pinion
