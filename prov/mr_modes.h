// The bits of mr_mode: which ones fi_getinfo keeps, and what they mean to a domain.
#pragma once

#include <rdma/fabric.h>

#include "core/mr_mode.h"

namespace pinion {

inline constexpr int basic_mr_bits = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
// The whole modes of API 1.4, whose names newer headers warn about.
inline constexpr int mr_basic = 1;
inline constexpr int mr_scalable = 2;

constexpr MrMode mr_mode_of(int bits) noexcept {
  if ((bits & mr_basic) != 0) return {};
  return {.chosen_keys = (bits & FI_MR_PROV_KEY) == 0,
          .offsets = (bits & FI_MR_VIRT_ADDR) == 0,
          .unallocated = (bits & FI_MR_ALLOCATED) == 0};
}

constexpr int mr_bits_of(MrMode mode) noexcept {
  return (mode.chosen_keys ? 0 : FI_MR_PROV_KEY) | (mode.offsets ? 0 : FI_MR_VIRT_ADDR) |
         (mode.unallocated ? 0 : FI_MR_ALLOCATED);
}

}  // namespace pinion
