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
  // What fi_rx_addr has put together.
  struct Parts {
    fi_addr_t index;
    uint64_t context;
  };

  explicit AddressTable(int context_bits = 0) noexcept : context_bits_(context_bits) {}

  [[nodiscard]] Parts split(fi_addr_t address) const noexcept {
    return {address & (~fi_addr_t{0} >> context_bits_),
            context_bits_ != 0 ? address >> (64 - context_bits_) : 0};
  }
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
  const int context_bits_;
  std::vector<Address> addresses_;
  std::vector<fi_addr_t> free_;  // a min-heap, with room for every index so that remove cannot fail
  std::unordered_multimap<Address, fi_addr_t, AddressHash> by_identity_;
};

}  // namespace pinion
