// How much RAM the job has left. Pinning makes every page of a range resident, so a sparse mapping could get
// the process killed.
#pragma once

#include <cstddef>

#include "base/os/file_descriptor.h"
#include "memory/range.h"

namespace pinion {

// What can be made resident without swapping, by the kernel's estimate and within our cgroup's limit.
// SIZE_MAX if there is neither.
size_t available_ram_bytes() noexcept;

// A node may run a rank on each of these, so shares of its resources are divided by it.
size_t online_cores() noexcept;

// Whether a rank on every core could pin this many untouched pages at once, within half of what is available.
// A small number always fits, so that it costs no look at /proc.
bool fits_ram_share(Range pages) noexcept;

// Leave to make the untouched part of `pages` resident, which may take half of what is available. Processes
// that want more than their share take turns, so each sees what the one before has left. Hold it while
// pinning.
class RamClaim {
 public:
  explicit RamClaim(Range pages) noexcept;
  ~RamClaim();

  explicit operator bool() const noexcept { return granted_; }

 private:
  bool wait_for_turn() noexcept;

  FileDescriptor turn_;
  bool granted_;
};

}  // namespace pinion
