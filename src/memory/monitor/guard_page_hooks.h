// Hooks that see MADV_GUARD_INSTALL, which discards pages without a userfaultfd event (Linux 6.13 and later).
#pragma once

#include <atomic>

#include "memory/monitor/patched_code.h"

namespace pinion {

class GuardPageHooks {
 public:
  // Patches madvise(), process_madvise() and syscall(), and tests the result. Throws Error.
  GuardPageHooks();

  // Whether the hooks are known to work. Open MPI and UCX rewrite madvise() when they start and end; after
  // that, this publishes an unmap of everything, and patches and tests again. False while another thread does
  // so. Throws Error if the hooks are lost.
  [[nodiscard]] bool check();

 private:
  void install();

  const CodeChecksum code_;
  std::atomic<uint64_t> expected_{0};
};

}  // namespace pinion
