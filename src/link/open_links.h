// Opens the links of one endpoint.
#pragma once

#include <memory>
#include <vector>

#include "base/address.h"
#include "config/settings.h"
#include "link/link.h"

namespace pinion {

class VerbsDomain;

struct LinkSet {
  Address name;
  std::vector<std::unique_ptr<Link>> links;  // in order of preference: self, local, verbs
};

// Opens an endpoint's links on one port, which is held on the local link even when that is not used.
// `name` has a concrete IP, of the adapter if there is one; port 0 picks a free port. `verbs` may be null.
// Throws Error.
LinkSet open_links(Address name, VerbsDomain* verbs, const Settings& settings);

}  // namespace pinion
