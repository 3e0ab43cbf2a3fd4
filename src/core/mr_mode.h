// What a domain's mr_mode says about its regions.
#pragma once

namespace pinion {

// The default is FI_MR_BASIC.
struct MrMode {
  bool chosen_keys = false;  // no FI_MR_PROV_KEY
  bool offsets = false;      // no FI_MR_VIRT_ADDR
  bool unallocated = false;  // no FI_MR_ALLOCATED: a region stands for addresses, whatever pages they have

  // Only then does a key itself tell a peer's adapter how to reach the region.
  [[nodiscard]] bool is_basic() const noexcept { return !chosen_keys && !offsets && !unallocated; }
  bool operator==(const MrMode&) const = default;
};

}  // namespace pinion
