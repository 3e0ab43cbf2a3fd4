#include "memory/gpu/sweeper.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/os/thread.h"
#include "observe/log.h"

namespace pinion {
namespace {

constinit std::atomic<Sweeper*> started{nullptr};
constinit std::atomic<pid_t> started_by{0};  // the child of a fork has no such thread

}  // namespace

void Sweeper::add(Swept& cache) {
  const std::lock_guard lock(caches_mutex_);
  caches_.push_back(&cache);
}

void Sweeper::remove(Swept& cache) noexcept {
  const std::lock_guard lock(caches_mutex_);
  std::erase(caches_, &cache);
}

// No visit may meet the driver's own teardown.
void Sweeper::stop_at_exit() noexcept {
  if (started_by != getpid()) return;
  const std::lock_guard lock(started.load()->caches_mutex_);
  started.load()->caches_.clear();
}

bool Sweeper::wake() noexcept try {
  // The program has used the driver by now, so this handler runs before the driver's.
  [[maybe_unused]] static const int watches_exit = std::atexit(stop_at_exit);
  const std::lock_guard lock(state_mutex_);
  woken_ = true;
  if (!running_) {
    started = this;
    started_by = getpid();
    pthread_detach(start_thread<&Sweeper::run>("pinion-gpu", *this));
  }
  running_ = true;
  return true;
} catch (const std::exception& error) {
  PINION_WARN("GPU memory is not cached: {}", error.what());
  return false;
}

void Sweeper::run() noexcept {
  for (bool goes_on = true; goes_on;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    goes_on = false;
    {
      const std::lock_guard lock(caches_mutex_);
      for (Swept* cache : caches_) goes_on |= cache->sweep();
    }
    const std::lock_guard lock(state_mutex_);
    goes_on |= std::exchange(woken_, false);
    running_ = goes_on;
  }
}

}  // namespace pinion
