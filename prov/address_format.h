// Addresses as the application writes them: socket addresses, FI_ADDR_STR strings, and node and service
// names.
#pragma once

#include <rdma/fabric.h>

#include <optional>

#include "base/address.h"

namespace pinion {

// The addr_format of an fi_info.
class AddressFormat {
 public:
  explicit AddressFormat(uint32_t code) noexcept : code_(code) {}

  [[nodiscard]] bool is_offered() const noexcept;
  // AF_UNSPEC where the format takes both families.
  [[nodiscard]] uint16_t family() const noexcept;
  // What fi_getinfo answers to this format as a hint.
  [[nodiscard]] uint32_t answer_for(const Address& source) const noexcept;

  // Empty unless `data` holds a whole address. Without a length, its contents tell where it ends.
  [[nodiscard]] std::optional<Address> read(const void* data, size_t length = SIZE_MAX) const;
  // Reads one address of the array that fi_av_insert takes, and steps past it.
  [[nodiscard]] std::optional<Address> read_next(const char*& array) const;
  // As fi_getname: copies what fits, stores the whole size, and gives -FI_ETOOSMALL if that is more.
  int write(const Address& address, void* into, size_t* length) const;
  // Replaces an address of an fi_info, whose memory libfabric frees.
  void store(const Address& address, void*& field, size_t& length) const;

 private:
  uint32_t code_;
};

// The source address in `info`, or a wildcard of its format. Throws Refusal.
Address source_of(const fi_info& info);
// `node` may be an FI_ADDR_STR string; without one, the IP is a wildcard. Logs why if it gives nothing.
std::optional<Address> resolve(const char* node, const char* service, uint16_t family, bool numeric);

}  // namespace pinion
