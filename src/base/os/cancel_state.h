// Guards against pthread_cancel, which unwinds from calls such as write and close, and aborts the process at
// a noexcept function. Only the sleep of a blocking call may be cancelled.
#pragma once

#include <pthread.h>

#include <mutex>

namespace pinion {

// Sets the thread's cancel state for a scope.
class CancelState {
 public:
  explicit CancelState(int state) noexcept { pthread_setcancelstate(state, &before_); }
  CancelState(const CancelState&) = delete;
  CancelState& operator=(const CancelState&) = delete;
  ~CancelState() { pthread_setcancelstate(before_, &before_); }

  [[nodiscard]] int before() const noexcept { return before_; }

 private:
  int before_ = PTHREAD_CANCEL_DISABLE;
};

// Transfers and polls cannot afford one for the whole call, so each of their slow branches that may reach a
// cancellation point has its own.
struct Uncancellable : CancelState {
  Uncancellable() noexcept : CancelState(PTHREAD_CANCEL_DISABLE) {}
};

class UncancellableLock {
 public:
  explicit UncancellableLock(std::mutex& mutex) : lock_(mutex) {}

 private:
  Uncancellable uncancellable_;
  std::lock_guard<std::mutex> lock_;
};

}  // namespace pinion
