#include "prov/wait/waitable.h"

#include "prov/objects/cntr.h"
#include "prov/objects/cq.h"

namespace pinion {

Waitable::Waitable(Domain& domain, fi_wait_obj kind) : wait_object_(kind), domain_(domain) {}

void Waitable::open_wait_object(int signal_fd) {
  signal_fd_ = signal_fd;
  if (!wait_object_.has_descriptor()) return;
  wait_object_.add(signal_fd);
  wait_object_.add(application_.emplace().fd());
  try_wait();
}

void Waitable::close_wait_object() {
  const Guard guard(lock_);
  application_.reset();
  // That of a cancelled thread is still on the wake lists.
  idle_sleepers_.clear();
  sleepers_.clear();
}

void Waitable::attach(ProgressSource& source) {
  if (attachments_[&source]++ != 0) return;
  sources_.push_back(&source);
  wait_object_.add(source);
}

void Waitable::detach(ProgressSource& source) {
  const auto attached = attachments_.find(&source);
  if (attached == attachments_.end() || --attached->second != 0) return;
  attachments_.erase(attached);
  if (std::erase(sources_, &source) != 0) wait_object_.remove(source);
}

int Waitable::try_wait() {
  if (!application_) return -FI_EINVAL;
  const Guard guard(lock_);
  progress();
  return !must_not_sleep() && application_->arm(sources_, lock_, &sleepers()) ? 0 : -FI_EAGAIN;
}

bool Waitable::poll(Reading& seen) {
  const Guard guard(lock_);
  progress();
  return has_events(seen);
}

Sleeper& Waitable::borrow_sleeper() {
  if (idle_sleepers_.empty()) {
    idle_sleepers_.reserve(sleepers_.size() + 1);
    return *sleepers_.emplace_back(std::make_unique<Sleeper>());
  }
  Sleeper& sleeper = *idle_sleepers_.back();
  idle_sleepers_.pop_back();
  return sleeper;
}

int Waitable::wait_until(const std::function<bool()>& done, int timeout_ms) {
  BlockingCall call(timeout_ms);
  std::optional<Deadline> spin;
  Sleeper* sleeper = nullptr;
  for (;; call.check_signals()) {
    {
      const Guard guard(lock_);
      if (sleeper != nullptr) {
        sleeper->disarm();
        idle_sleepers_.push_back(std::exchange(sleeper, nullptr));
      }
      const bool moved = progress();
      if (done()) return 0;
      if (call.timed_out()) return -FI_ETIMEDOUT;
      if (call.interrupted()) return -FI_EINTR;
      if (moved || !spin) spin.emplace(spin_before_sleep);
      if (!spin->passed()) continue;
      sleeper = &borrow_sleeper();
      if (!sleeper->arm(sources_, lock_, &sleepers())) continue;
      sleeper->also_watch(signal_fd_);
      for (ProgressSource* source : sources_) source->attendance().note_sleep();
    }
    call.sleep(sleeper->descriptors());
  }
}

Waitable* waitable_from(fid* handle) noexcept {
  if (Cq* queue = Cq::from(handle)) return queue;
  return Cntr::from(handle);
}

}  // namespace pinion
