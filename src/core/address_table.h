// The contents of an address vector, which several endpoints may share. Safe on any thread.
#pragma once

#include <rdma/fabric.h>

#include <optional>
#include <shared_mutex>
#include <unordered_map>
#include <vector>

#include "base/address.h"

namespace pinion {

class AddressTable {
 public:
  // Takes the lowest free index. Throws bad_alloc.
  fi_addr_t insert(const Address& address);
  // False if the index is not in use.
  bool remove(fi_addr_t index) noexcept;
  // Empty if the index is not in use.
  [[nodiscard]] std::optional<Address> at(fi_addr_t index) const noexcept;
  // An index whose address has the same identity, or FI_ADDR_NOTAVAIL.
  [[nodiscard]] fi_addr_t find(const Address& address) const noexcept;

 private:
  [[nodiscard]] bool is_in_use(fi_addr_t index) const noexcept {
    return index < addresses_.size() && addresses_[index].family != AF_UNSPEC;
  }

  mutable std::shared_mutex mutex_;
  std::vector<Address> addresses_;
  std::vector<fi_addr_t> free_;  // a min-heap, with room for every index so that remove cannot fail
  std::unordered_multimap<Address, fi_addr_t, AddressHash> by_identity_;
};

}  // namespace pinion
