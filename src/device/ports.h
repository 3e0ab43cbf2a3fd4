// The ports that libibverbs can open.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/settings.h"
#include "device/handles.h"
#include "network/networks.h"

namespace pinion {

// Chooses among those of `ports` that have a driver. Throws Error if FI_PINION_DEVICE names none that is
// usable, and warns if all are unusable although FI_PINION_LINK demands one.
NetworkChoice usable_networks(std::vector<Port> ports, const Settings& settings,
                              const std::optional<Address>& source = std::nullopt);

// Throws Error.
ContextHandle open_context(const std::string& device);

}  // namespace pinion
