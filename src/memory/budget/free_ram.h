// Pinning makes every page of a range resident, so a sparse mapping could get the process killed.
#pragma once

#include <cstddef>

#include "memory/range.h"

namespace pinion {

// What can be made resident without swapping, by the kernel's estimate and within our cgroup's limit.
// SIZE_MAX if there is neither.
size_t available_ram_bytes() noexcept;

// Whether the untouched part of `pages` fits half of that. The rest is for processes that pin at the same
// time. A small part always fits, so that it costs no look at /proc.
bool ram_can_hold(Range pages) noexcept;

}  // namespace pinion
