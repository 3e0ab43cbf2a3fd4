// A thread that visits the GPU caches while any of them holds something. No call tells us that GPU memory has
// been freed, and a process that is computing must not keep it from the GPU. Thread-safe.
#pragma once

#include <mutex>
#include <vector>

namespace pinion {

class Swept {
 public:
  // Drops what is stale or has lain idle. Returns whether anything is left.
  virtual bool sweep() noexcept = 0;

 protected:
  ~Swept() = default;
};

// It is never destroyed.
class Sweeper {
 public:
  // Throws bad_alloc.
  void add(Swept& cache);
  // Waits for a visit that is under way.
  void remove(Swept& cache) noexcept;
  // A cache has something new. False if no thread can be started, so that nothing may be kept.
  [[nodiscard]] bool wake() noexcept;

 private:
  static void stop_at_exit() noexcept;
  void run() noexcept;

  std::mutex caches_mutex_;
  std::vector<Swept*> caches_;
  std::mutex state_mutex_;
  bool running_ = false;
  bool woken_ = false;  // since the last visit ended
};

}  // namespace pinion
