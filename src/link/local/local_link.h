// The link to other processes of this node, through shared memory.
#pragma once

#include <memory>

#include "base/os/file_descriptor.h"
#include "link/link.h"

namespace pinion {

// `socket` holds `name`; see local::bind_name. Throws Error.
std::unique_ptr<Link> open_local_link(FileDescriptor socket, const Address& name);

}  // namespace pinion
