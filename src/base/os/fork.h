// What Pinion does around fork: its handlers, and a barrier that keeps helper threads out of the way.
#pragma once

#include <pthread.h>

#include <atomic>

namespace pinion {

// Fork waits until no thread holds one, so that the child inherits no lock that a helper thread had taken.
class ForkBarrier {
 public:
  ForkBarrier() noexcept { ++holders; }
  ForkBarrier(const ForkBarrier&) = delete;
  ForkBarrier& operator=(const ForkBarrier&) = delete;
  ~ForkBarrier() { --holders; }

  // If so, let go at once and try again later.
  [[nodiscard]] static bool fork_is_waiting() noexcept { return forks != 0; }

 private:
  template <class Prepare, class Parent, class Child>
  friend int at_fork(Prepare /*prepare*/, Parent /*parent*/, Child /*child*/) noexcept;
  static void close() noexcept;

  static inline std::atomic<int> holders{0};
  static inline std::atomic<int> forks{0};
};

// pthread_atfork, for lambdas without captures. Each passes the barrier first, since any of them may be the
// first to run, and a helper may need the lock that it takes.
template <class Prepare, class Parent, class Child>
int at_fork(Prepare /*prepare*/, Parent /*parent*/, Child /*child*/) noexcept {
  return pthread_atfork(
      [] {
        ForkBarrier::close();
        Prepare{}();
      },
      [] {
        Parent{}();
        --ForkBarrier::forks;
      },
      [] {
        ForkBarrier::forks = ForkBarrier::holders = 0;
        Child{}();
      });
}

}  // namespace pinion
