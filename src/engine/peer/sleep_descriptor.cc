#include "engine/peer/sleep_descriptor.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/os/cannot.h"
#include "base/os/system.h"

namespace pinion {
namespace {

int checked(int result) {
  if (result < 0) cannot("make the endpoint's wait descriptor");
  return result;
}

}  // namespace

int SleepDescriptor::descriptor(std::span<const std::unique_ptr<Link>> links) {
  if (events_) return events_.get();
  FileDescriptor events(checked(epoll_create1(EPOLL_CLOEXEC)));
  FileDescriptor timer(checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)));
  const auto add = [&events](int fd) {
    epoll_event event{.events = EPOLLIN};
    if (fd >= 0) checked(epoll_ctl(events.get(), EPOLL_CTL_ADD, fd, &event));
  };
  add(timer.get());
  for (const auto& link : links) add(link->wait_fd());
  timer_ = std::move(timer);
  events_ = std::move(events);
  return events_.get();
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
