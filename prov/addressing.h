// Which addresses a domain or endpoint may have, and their translation to and from libfabric's forms.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/address.h"
#include "config/settings.h"
#include "link/open_links.h"
#include "link/verbs/verbs_domain.h"

namespace pinion {

// Where a domain is: on one adapter's port or, serving this node only, on none.
struct Site {
  std::optional<Adapter> adapter;

  // "mlx5_0", "mlx5_0:2" for a later port, or "local".
  [[nodiscard]] std::string name() const;
  // The name of an endpoint here that asks for `wanted`, whose IP may be a wildcard and whose family may
  // be AF_UNSPEC. Empty if that IP is not to be had here.
  [[nodiscard]] std::optional<Address> place(const Address& wanted, const Settings& settings) const;
};

// The adapters, best first, and then the local site unless the settings insist on verbs. Throws Error.
std::vector<Site> list_sites(const Settings& settings);
// The site that `info` names, or the best one. Throws Error.
Site site_of(const fi_info& info, const Settings& settings);

// A site that is ready for endpoints. Calls are serialised by its owner.
class OpenSite {
 public:
  // Throws Error.
  OpenSite(Site site, const Settings& settings);
  ~OpenSite();

  // Takes a port for an endpoint. Throws Error.
  [[nodiscard]] LinkSet open_links(const Address& wanted) const;
  // Null without an adapter.
  [[nodiscard]] RegistrationCache* cache() const noexcept { return verbs_ ? &verbs_->cache() : nullptr; }
  [[nodiscard]] const Site& site() const noexcept { return site_; }

 private:
  Site site_;
  const Settings& settings_;
  std::unique_ptr<VerbsDomain> verbs_;
};

// AF_UNSPEC where the format leaves it open.
uint16_t family_of(uint32_t address_format) noexcept;
// The source address in `info`, or a wildcard of its format. Throws Refusal.
Address source_of(const fi_info& info);
// An address whose length only its family tells.
std::optional<Address> read_address(const void* data) noexcept;
// Throws Refusal. Without a node, the IP is a wildcard.
Address resolve(const char* node, const char* service, uint16_t family, bool numeric);
// As fi_getname: copies what fits, stores the whole size, and gives -FI_ETOOSMALL if that is more.
int copy_address(const Address& address, void* into, size_t* length) noexcept;
// Replaces an address of an fi_info, whose memory libfabric frees. Throws bad_alloc.
void store_address(const Address& address, void*& field, size_t& length);

}  // namespace pinion
