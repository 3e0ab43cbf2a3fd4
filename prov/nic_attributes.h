// The `nic` of an fi_info, by which MPI libraries find the port nearest to a rank.
#pragma once

#include <rdma/fabric.h>

#include <string>

#include "network/ports.h"

namespace pinion {

// fi_freeinfo closes it, and fi_dupinfo copies it. `root` is as for discover_ports. Throws bad_alloc.
fid_nic* describe_nic(const Port& port, bool with_pci_address, const std::string& root = "");

}  // namespace pinion
