#include "engine/peer/sleep_descriptor.h"

#include <sys/timerfd.h>

#include "base/os/system.h"

namespace pinion {

int SleepDescriptor::descriptor(std::span<const std::unique_ptr<Link>> links) {
  if (events_) return events_->fd();
  constexpr const char* action = "make the endpoint's wait descriptor";
  WaitSet events(action);
  FileDescriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer) cannot(action);
  events.add(timer.get());
  for (const auto& link : links) events.add(link->wait_fd());
  timer_ = std::move(timer);
  return events_.emplace(std::move(events)).fd();
}

void SleepDescriptor::arm(uint64_t delay_ns) noexcept {
  armed_ = true;
  if (delay_ns != 0 || timer_set_) set_timer(delay_ns);
}

void SleepDescriptor::ring_now() noexcept {
  armed_ = false;
  set_timer(1);
}

// Setting the timer also clears an expiry that has not been read.
void SleepDescriptor::set_timer(uint64_t delay_ns) noexcept {
  if (!timer_) return;
  const itimerspec time{
      .it_value = {static_cast<time_t>(delay_ns / second_ns), static_cast<long>(delay_ns % second_ns)}};
  timerfd_settime(timer_.get(), 0, &time, nullptr);
  timer_set_ = delay_ns != 0;
}

}  // namespace pinion
