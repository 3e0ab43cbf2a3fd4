// FI_PINION_NAME, which is read apart from the other settings: libfabric asks for the name when it loads the
// plugin, whatever else is wrong, and the name cannot change afterwards.
#pragma once

#include <string>

namespace pinion {

// The name of the provider whose place Pinion takes, or empty. It lives until the process ends.
const std::string& provider_alias();

}  // namespace pinion
