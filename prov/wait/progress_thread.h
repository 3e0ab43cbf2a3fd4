// Drives a domain's endpoints while the application does not.
#pragma once

#include <pthread.h>

#include <vector>

#include "prov/wait/domain_lock.h"
#include "prov/wait/sleeping.h"

namespace pinion {

class ProgressThread {
 public:
  // `sources` belongs to `lock`; both outlive the thread.
  ProgressThread(DomainLock& lock, const std::vector<ProgressSource*>& sources);
  ~ProgressThread();

 private:
  enum class Next : uint8_t { poll, nap, sleep, stop };

  void run() noexcept;
  Next step();

  DomainLock& lock_;
  const std::vector<ProgressSource*>& sources_;
  Sleeper sleeper_;
  Bell stop_bell_;
  std::atomic<bool> stopping_{false};
  uint64_t seen_polls_ = 0;
  Deadline spin_{0};
  pthread_t thread_;  // last, since it starts at once
};

}  // namespace pinion
