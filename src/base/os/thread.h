// The one way to start a thread inside the host program.
#pragma once

#include <pthread.h>

#include <csignal>
#include <functional>
#include <string>

#include "base/error.h"
#include "base/os/cancel_state.h"
#include "base/os/system.h"

namespace pinion {

// All but those that a thread's own instructions raise. Blocking one of those would kill the process, where
// the host's handler might have mended the fault.
inline sigset_t asynchronous_signals() noexcept {
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS}) sigdelset(&signals, fault);
  return signals;
}

class SignalsBlocked {
 public:
  SignalsBlocked() noexcept {
    const sigset_t all = asynchronous_signals();
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// Calls `Run`, a method of `object` or a function that takes it, on a new thread that the caller must join or
// detach. The thread blocks asynchronous signals, so it never takes one that the host program waits for.
// `name` has 15 characters at most. Throws Error.
//
// Unlike std::thread, it frees nothing on the new thread, where the host's malloc would set up an arena.
template <auto Run, class T>
pthread_t start_thread(const char* name, T& object) {
  const auto run = [](void* argument) -> void* {
    std::invoke(Run, *static_cast<T*>(argument));
    return nullptr;
  };
  const Uncancellable uncancellable;
  const SignalsBlocked blocked;
  pthread_t thread{};
  if (const int code = pthread_create(&thread, nullptr, run, &object); code != 0) {
    throw Error(code, std::string("cannot start the thread ") + name + " (" + error_text(code) +
                          "); raise ulimit -u");
  }
  pthread_setname_np(thread, name);
  return thread;
}

}  // namespace pinion
