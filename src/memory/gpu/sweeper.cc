#include "memory/gpu/sweeper.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/os/thread.h"
#include "observe/log.h"

namespace pinion {

void Sweeper::add(Swept& cache) {
  const std::lock_guard lock(caches_mutex_);
  caches_.push_back(&cache);
}

void Sweeper::remove(Swept& cache) noexcept {
  const std::lock_guard lock(caches_mutex_);
  std::erase(caches_, &cache);
}

bool Sweeper::wake() noexcept try {
  const std::lock_guard lock(state_mutex_);
  woken_ = true;
  if (!running_) pthread_detach(start_thread<&Sweeper::run>("pinion-gpu", *this));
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
