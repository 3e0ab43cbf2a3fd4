// The attributes that the provider offers, matched against the hints of fi_getinfo.
#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>

#include "config/settings.h"

namespace pinion {

struct FreeInfo {
  void operator()(fi_info* info) const noexcept { fi_freeinfo(info); }
};
using InfoPtr = std::unique_ptr<fi_info, FreeInfo>;

// Null gives an empty one. Throws bad_alloc.
InfoPtr copy_info(const fi_info* info);

// The caller's hints, with zeros for every part that it left out.
struct Hints {
  // Throws Refusal if a field that the headers of this build may not know asks for too much.
  Hints(uint32_t api_version, const fi_info* given);
  [[nodiscard]] bool want_scalable_endpoints() const noexcept;

  uint32_t version;
  bool any_mr_mode = true;
  fi_info info{};
  fi_tx_attr tx{};
  fi_rx_attr rx{};
  fi_ep_attr ep{};
  fi_domain_attr domain{};
  fi_fabric_attr fabric{};
};

// Throws the Refusal that gives FI_ENODATA.
[[noreturn]] void unmet(const std::string& reason);
// An answer without names or addresses. Throws Refusal if the hints cannot be met.
InfoPtr match_attributes(const Hints& hints, fi_ep_type type, const Settings& settings);

}  // namespace pinion
