// fi_getinfo: one answer for each endpoint type and NIC that meets the hints, with its addresses.
#pragma once

#include <string_view>

#include "prov/hints.h"

namespace pinion {

// Throws Refusal with the reason when nothing matches.
InfoPtr get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
                 const fi_info* given);

// Whether get_info may give a fabric that name.
bool is_fabric_name(std::string_view name) noexcept;

}  // namespace pinion
