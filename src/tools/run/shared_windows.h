// MPICH sends a node's own traffic through libfabric only if it takes each rank for a node. It then aborts a
// shared window on any communicator but those of MPI_Comm_split_type, which have one rank.
#pragma once

#include <string>
#include <vector>

namespace pinion {

// The first word of a launch line that names a program which would meet that abort, or else nothing.
std::string find_program_sharing_windows(const std::vector<std::string>& command);

}  // namespace pinion
