// Pinning makes every page of a range resident, so a sparse mapping could get the process killed.
#pragma once

#include <cstddef>

#include "memory/range.h"

namespace pinion {

// What can be made resident without swapping, by the kernel's estimate. SIZE_MAX if it gives none.
size_t available_ram_bytes() noexcept;

// Whether the untouched part of `pages` fits half of that. The rest is for processes that pin at the same
// time. Small ranges always fit, so that they cost no look at /proc.
bool ram_can_hold(Range pages) noexcept;

}  // namespace pinion
