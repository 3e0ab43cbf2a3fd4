// Lets real threads share the simulator, which is written for one.
#pragma once

namespace pinion::sim {

// Once World::threaded_process is set, one thread at a time is inside such a scope. ThreadSanitizer sees
// neither the lock nor what it guards: a real adapter would not order the callers' own memory accesses.
class Exclusive {
 public:
  Exclusive() noexcept;
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;
  ~Exclusive();

 private:
  bool locked_;
};

}  // namespace pinion::sim
