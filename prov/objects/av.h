// The address vector: inserts and removes peers, and tells the endpoints that are bound to it.
#pragma once

#include <optional>
#include <vector>

#include "core/address_table.h"
#include "prov/objects/domain.h"

namespace pinion {

// FI_AV_MAP behaves as FI_AV_TABLE.
class Av final : public FidObject<Av, fid_av, FI_CLASS_AV> {
 public:
  Av(Domain& parent, fi_av_attr& attributes, void* context);

  int bind(struct fid* other, uint64_t flags) override;

  [[nodiscard]] Domain& domain() const noexcept { return *domain_; }
  [[nodiscard]] const AddressTable& table() const noexcept { return table_; }
  // Both need the domain's lock.
  void attach(const RunningEndpoint& endpoint) { endpoints_.push_back(endpoint); }
  void detach(const RunningEndpoint& endpoint) noexcept { std::erase(endpoints_, endpoint); }

 private:
  void release() override;
  template <class Next>
  int insert_each(size_t count, fi_addr_t* indices, uint64_t flags, void* context, Next next);
  fi_addr_t insert_one(const std::optional<Address>& address);
  int insert(const void* addresses, size_t count, fi_addr_t* indices, uint64_t flags, void* context);
  int insert_service(const char* node, const char* service, fi_addr_t* index, uint64_t flags, void* context);
  int insert_symmetric(const char* node, size_t nodes, const char* service, size_t services,
                       fi_addr_t* indices, uint64_t flags, void* context);
  int remove(fi_addr_t* indices, size_t count, uint64_t flags);
  int lookup(fi_addr_t index, void* address, size_t* length);
  const char* describe(const void* address, char* buffer, size_t* length);

  Use<Domain> domain_;
  AddressTable table_;
  std::vector<RunningEndpoint> endpoints_;
  bool reports_events_;  // FI_EVENT
  Use<Eq> events_;
};

}  // namespace pinion
