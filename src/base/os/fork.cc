#include "base/os/fork.h"

#include <chrono>
#include <thread>

namespace pinion {

void ForkBarrier::close() noexcept {
  // The helper may be waiting for a lock that another library's handler has taken, so the wait has a limit.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(250);
  ++forks;
  while (holders != 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

}  // namespace pinion
