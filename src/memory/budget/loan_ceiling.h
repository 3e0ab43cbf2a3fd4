// How far an endpoint may go beyond its budget for unexpected messages.
#pragma once

#include <cstddef>

namespace pinion {

// At least 1.
size_t endpoints_on_node(const char* socket_table = "/proc/net/unix") noexcept;

// A quarter of the memory that the job has left, divided among the node's endpoints. What this one has
// `loaned` already counts as left, so that its own loans do not lower its ceiling. Reads /proc and the
// cgroup's files.
size_t loan_ceiling_bytes(size_t loaned) noexcept;

}  // namespace pinion
