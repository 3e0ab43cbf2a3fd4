// Turns a fault on memory that a peer has named into an error, with no system call on the way.
#pragma once

#include <pthread.h>

#include <atomic>
#include <csetjmp>

namespace pinion {

class FaultGuard {
 public:
  // Handles SIGSEGV and SIGBUS from now on. Any that `run` did not cause go where they went before. Throws
  // Error.
  static void install();

  // False if `access` faulted. It must hold nothing that needs releasing. Before `install`, a plain call.
  template <class Access>
  [[nodiscard, gnu::noinline]] static bool run(Access access) noexcept {
    if (!installed_.load(std::memory_order_acquire)) return access(), true;
    sigjmp_buf landing;
    if (sigsetjmp(landing, 0) != 0) return false;  // NOLINT(cert-err52-cpp)
    pthread_setspecific(landing_key_, static_cast<void*>(&landing));
    std::atomic_signal_fence(std::memory_order_seq_cst);
    access();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    pthread_setspecific(landing_key_, nullptr);
    return true;
  }

 private:
  friend struct FaultHandler;

  static inline std::atomic<bool> installed_{false};
  // Not thread_local, whose first use on a thread may allocate, which a signal handler must not.
  static inline pthread_key_t landing_key_{};
};

}  // namespace pinion
