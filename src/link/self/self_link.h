// The link from an endpoint to itself, which needs no connection and no descriptor.
#pragma once

#include <memory>

#include "link/link.h"

namespace pinion {

std::unique_ptr<Link> open_self_link(const Address& name);

}  // namespace pinion
