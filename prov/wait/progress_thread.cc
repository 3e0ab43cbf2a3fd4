#include "prov/wait/progress_thread.h"

#include <thread>

#include "base/os/thread.h"
#include "prov/objects/object.h"

namespace pinion {

ProgressThread::ProgressThread(DomainLock& lock, const std::vector<ProgressSource*>& sources)
    : lock_(lock), sources_(sources), thread_(start_thread<&ProgressThread::run>("pinion-progress", *this)) {}

ProgressThread::~ProgressThread() {
  stopping_ = true;
  stop_bell_.ring();
  pthread_join(thread_, nullptr);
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
    if (next == Next::sleep) poll(sleeper_.descriptors().data(), sleeper_.descriptors().size(), -1);
  }
}

}  // namespace pinion
