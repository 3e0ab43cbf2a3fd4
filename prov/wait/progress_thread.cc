#include "prov/wait/progress_thread.h"

#include <pthread.h>

#include <csignal>

#include "prov/objects/object.h"

namespace pinion {
namespace {

// A thread inherits this mask, and so never takes a signal that the host program waits for.
class AllSignalsBlocked {
 public:
  AllSignalsBlocked() noexcept {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~AllSignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

ProgressThread::ProgressThread(DomainLock& lock, const std::vector<ProgressSource*>& sources)
    : lock_(lock), sources_(sources) {
  const AllSignalsBlocked blocked;
  thread_ = std::thread([this] { run(); });
  pthread_setname_np(thread_.native_handle(), "pinion-progress");
}

ProgressThread::~ProgressThread() {
  stopping_ = true;
  stop_bell_.ring();
  thread_.join();
}

ProgressThread::Next ProgressThread::step() {
  const Guard guard(lock_);
  sleeper_.disarm();
  if (stopping_) return Next::stop;
  bool moved = false;
  for (ProgressSource* source : sources_) moved |= source->progress();
  const bool application_polls = lock_.is_being_polled(seen_polls_);
  if (moved) {
    spin_ = Deadline(spin_before_sleep);
    return Next::poll;
  }
  // Arming now would make each of the application's messages cost a system call.
  if (application_polls) return Next::nap;
  if (!spin_.passed() || !sleeper_.arm(sources_, lock_, nullptr)) return Next::poll;
  sleeper_.also_watch(stop_bell_.fd());
  return Next::sleep;
}

void ProgressThread::run() noexcept {
  for (Next next = Next::poll; next != Next::stop;) {
    next = Next::nap;  // also after a failure
    shielded([&] {
      next = step();
      return 0;
    });
    if (next == Next::poll) std::this_thread::yield();  // or the application may never get the lock
    if (next == Next::nap) std::this_thread::sleep_for(background_nap);
    if (next == Next::sleep) sleeper_.sleep(Deadline(-1), PTHREAD_CANCEL_DISABLE);
  }
}

}  // namespace pinion
