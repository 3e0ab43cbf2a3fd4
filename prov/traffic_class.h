// libfabric's traffic classes, and the IP header's.
#pragma once

#include <rdma/fabric.h>

#include <cstdint>
#include <optional>

#include "config/settings.h"

namespace pinion {

// Only a DSCP is applied. Which class a label such as FI_TC_LOW_LATENCY should have is the site's business,
// and a guess would move the traffic out of the one class that its switches keep lossless.
inline std::optional<uint8_t> tos_for(uint32_t tclass, const Settings& settings) noexcept {
  constexpr uint32_t max_dscp = 63;
  if (settings.tos || (tclass & ~max_dscp) != FI_TC_DSCP) return settings.tos;
  return static_cast<uint8_t>(fi_tc_dscp_get(tclass) << 2);
}

// What fi_getinfo answers: the class that the traffic will have.
inline uint32_t tclass_in_effect(uint32_t wanted, const Settings& settings) noexcept {
  const std::optional<uint8_t> tos = tos_for(wanted, settings);
  return tos ? fi_tc_dscp_set(*tos >> 2) : uint32_t{FI_TC_UNSPEC};
}

}  // namespace pinion
