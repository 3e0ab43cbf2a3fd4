// fi_getinfo: one answer for each endpoint type and NIC that meets the hints, with its addresses.
#pragma once

#include "prov/hints.h"

namespace pinion {

// Throws Refusal with the reason when nothing matches.
InfoPtr get_info(uint32_t version, const char* node, const char* service, uint64_t flags,
                 const fi_info* given);

}  // namespace pinion
