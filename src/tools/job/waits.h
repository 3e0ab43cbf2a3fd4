// Who waits for whom, among the processes of one node.
#pragma once

#include <span>
#include <string>

#include "tools/snapshot.h"

namespace pinion {

// Fills in `waits` and `cycle` of each.
void relate(std::span<Snapshot> snapshots);

// "rank 3", or "process 4242" outside a job.
std::string process_name(const Snapshot& snapshot);
// "rank 3", an address, or "anyone".
std::string peer_name(const Wait& wait);
// " with tag 5", " in a collective" and the like, or nothing.
std::string tag_text(const Snapshot& snapshot, const Wait& wait);
// Empty unless the process is a rank, and the tag has the look of one that an MPI program chose.
std::optional<uint64_t> mpi_tag(const Snapshot& snapshot, const Wait& wait);
// "message from rank 3 with tag 5"
std::string wait_text(const Snapshot& snapshot, const Wait& wait);

}  // namespace pinion
