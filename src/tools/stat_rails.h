// An endpoint's rails, as every report of `pinion stat` shows them.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "base/enum_name.h"
#include "observe/stats_fields.h"

namespace pinion {

inline constexpr auto rail_counters = std::to_array<StatField<RailStats>>({
    {"bytes", &RailStats::bytes, "Bytes sent, written or read through the rail"},
    {"breaks", &RailStats::breaks, "Connections that broke on the rail"},
    {"resumptions", &RailStats::resumptions,
     "Times that a session went on over a new connection on the rail"},
});

// The home rail comes first.
inline std::span<const RailStats> listed_rails(const EndpointStats& endpoint) {
  const auto is_absent = [](const RailStats& rail) {
    return rail.state.get() == static_cast<uint64_t>(RailState::absent);
  };
  return {endpoint.rail, std::ranges::find_if(endpoint.rail, is_absent)};
}

// Another process wrote it, so it may lack its terminator.
inline std::string rail_name(const RailStats& rail) {
  return {rail.name.begin(), std::ranges::find(rail.name, '\0')};
}

inline const char* rail_state(const RailStats& rail) noexcept {
  return enum_name(rail.state.get(), {"absent", "working", "broken", "removed"});
}

}  // namespace pinion
