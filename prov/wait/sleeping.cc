#include "prov/wait/sleeping.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/os/system.h"
#include "base/os/thread.h"
#include "prov/objects/object.h"

namespace pinion {

Deadline::Deadline(int timeout_ms) noexcept {
  if (timeout_ms >= 0) end_ = Clock::now() + std::chrono::milliseconds(timeout_ms);
}

BlockingCall::~BlockingCall() {
  if (callers_mask_) pthread_sigmask(SIG_SETMASK, &*callers_mask_, nullptr);
}

void BlockingCall::sleep(std::span<pollfd> descriptors, std::optional<Deadline::Clock::duration> limit) {
  if (!callers_mask_) {
    const sigset_t held = asynchronous_signals();
    pthread_sigmask(SIG_BLOCK, &held, &callers_mask_.emplace());
  }
  if (const auto& end = deadline_.end()) {
    limit = std::min(*end - Deadline::Clock::now(), limit.value_or(Deadline::Clock::duration::max()));
  }
  const int64_t left_ns = limit ? std::max<int64_t>(0, std::chrono::nanoseconds(*limit).count()) : 0;
  const timespec left{.tv_sec = left_ns / int64_t{second_ns}, .tv_nsec = left_ns % int64_t{second_ns}};
  const CancelState callers(uncancellable_.before());
  const int ready = ppoll(descriptors.data(), descriptors.size(), limit ? &left : nullptr, &*callers_mask_);
  interrupted_ |= ready < 0 && errno == EINTR;
  // A readable descriptor wins over a signal, which then stays pending.
  if (ready <= 0) next_check_ = Deadline(1);
}

bool arm(ProgressSource& source, GroupLock& lock, WakeRequest& request) noexcept {
  if (source.prepare_sleep()) {
    lock.sleepers().add(request);
    return true;
  }
  // The attempt may have drained and disarmed the descriptor on which others sleep.
  lock.sleepers().wake_all();
  return false;
}

bool Sleeper::arm(std::span<ProgressSource* const> sources, GroupLock& lock, WakeList* object) {
  disarm();
  bell_.clear();
  descriptors_.clear();
  also_watch(bell_.fd());
  for (ProgressSource* source : sources) {
    also_watch(source->wait_fd());
    if (!pinion::arm(*source, lock, on_group_)) return false;
  }
  lock.sleepers().add(on_group_);
  if (object != nullptr) object->add(on_object_);
  return true;
}

void Sleeper::disarm() noexcept {
  on_group_.hook.unlink();
  on_object_.hook.unlink();
}

WaitObject::WaitObject(fi_wait_obj kind) : kind_(kind) {
  if (kind == FI_WAIT_NONE || kind == FI_WAIT_UNSPEC || kind == FI_WAIT_YIELD) return;
  require(kind == FI_WAIT_FD || kind == FI_WAIT_POLLFD, FI_ENOSYS,
          "wait sets and FI_WAIT_MUTEX_COND are not offered: use FI_WAIT_UNSPEC or FI_WAIT_FD");
  set_.emplace("make a wait object");
}

void WaitObject::add(int fd) const {
  if (set_) set_->add(fd);
}

void WaitObject::add(ProgressSource& source) const {
  if (set_) set_->add(source.wait_fd());
}

void WaitObject::remove(ProgressSource& source) const {
  if (set_) set_->remove(source.wait_fd());
}

int WaitObject::control(int command, void* argument) const {
  if (command != FI_GETWAIT && command != FI_GETWAITOBJ) return -FI_ENOSYS;
  if (argument == nullptr) return -FI_EINVAL;
  if (command == FI_GETWAITOBJ) {
    *static_cast<fi_wait_obj*>(argument) = kind_;
    return 0;
  }
  if (!set_) return -FI_ENODATA;
  if (kind_ == FI_WAIT_FD) {
    *static_cast<int*>(argument) = set_->fd();
    return 0;
  }
  auto& set = *static_cast<fi_wait_pollfd*>(argument);
  set.change_index = 1;
  if (std::exchange(set.nfds, 1) == 0) return -FI_ETOOSMALL;
  set.fd[0] = {.fd = set_->fd(), .events = POLLIN};
  return 0;
}

}  // namespace pinion
