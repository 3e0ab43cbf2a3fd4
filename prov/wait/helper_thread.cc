#include "prov/wait/helper_thread.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "base/os/compat.h"
#include "base/os/fork.h"
#include "base/os/thread.h"
#include "engine/engine.h"
#include "prov/objects/object.h"
#include "prov/wait/sleeping.h"

namespace pinion {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::nanoseconds look_interval = 100ms;
// After its last work the helper listens to the links for this long, so that the next packet needs no
// summons.
constexpr auto linger = 20ms;
// The application is inside a call, which may be its last for a long time.
constexpr auto retry_after = 100us;
constexpr auto at_once = std::chrono::steady_clock::duration::zero();
constexpr auto no_limit = std::chrono::steady_clock::duration::max();

FileDescriptor start_look_timer() {
  FileDescriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!timer) throw Error(errno, "cannot create a timer for the helper thread (see ulimit -n)");
  constexpr timespec interval{.tv_nsec = look_interval.count()};
  constexpr itimerspec periodic{interval, interval};
  timerfd_settime(timer.get(), 0, &periodic, nullptr);
  return timer;
}

// The destructors of the main thread's thread-local objects are the first code that exit runs. If another
// thread opens the endpoints, atexit is the earliest there is.
void stop_helpers_at_exit() {
  struct AtMainThreadsEnd {
    ~AtMainThreadsEnd() {
      if (gettid() == getpid()) HelperThread::stop_unasked();
    }
  };
  thread_local const AtMainThreadsEnd early;
  [[maybe_unused]] static const int late = std::atexit(HelperThread::stop_unasked);
}

}  // namespace

HelperThread::HelperThread(Mode mode)
    : mode_(mode),
      timer_(mode == Mode::on_demand ? start_look_timer() : FileDescriptor()),
      timer_watch_(timer_ ? ControlWatch(timer_.get(), [this] { on_timer(); }) : ControlWatch()),
      thread_(start_thread<&HelperThread::run>("pinion-progress", *this)) {
  stop_helpers_at_exit();
}

HelperThread::~HelperThread() {
  stopping_ = true;
  bell_.ring();
  pthread_join(thread_, nullptr);
}

std::unique_lock<std::mutex> HelperThread::lock_clients() noexcept {
  ++contenders_;
  std::unique_lock guard(mutex_);
  --contenders_;
  return guard;
}

void HelperThread::attach(const RunningEndpoint& endpoint) {
  const auto guard = lock_clients();
  clients_.push_back({endpoint, {&bell_}});
  endpoint.engine->summons().direct_to(bell_);
  if (mode_ == Mode::continuous) bell_.ring();
}

void HelperThread::detach(const RunningEndpoint& endpoint) noexcept {
  const auto guard = lock_clients();
  clients_.remove_if([&](const Client& client) { return client.endpoint == endpoint; });
  bell_.ring();  // a sleeper would hold the endpoint's descriptor open
}

// Holding the mutex shows that the last step has ended. It is only tried, since a signal handler may have
// called exit from under it.
std::unique_lock<std::mutex> HelperThread::stop(Clock::time_point deadline) {
  stopping_ = true;
  std::unique_lock guard(mutex_, std::defer_lock);
  while (!guard.try_lock() && Clock::now() < deadline) pause_briefly();
  return guard;
}

// A program that asked for automatic progress may rely on it in its own exit handlers.
void HelperThread::stop_unasked() {
  const Clock::time_point deadline = Clock::now() + 1s;
  OpenObjects<HelperThread>::for_each([deadline](HelperThread& helper) {
    if (helper.mode_ == Mode::on_demand) helper.stop(deadline);
  });
}

void HelperThread::finish_all() {
  const Clock::time_point deadline = Clock::now() + inject_patience;
  OpenObjects<HelperThread>::for_each([deadline](HelperThread& helper) {
    const auto guard = helper.stop(deadline);
    if (!guard) return;
    for (const Client& client : helper.clients_) finish(client.endpoint, deadline);
  });
}

void HelperThread::finish(const RunningEndpoint& endpoint, Clock::time_point deadline) {
  if (!endpoint.engine->summons().was_ever_for_injects()) return;
  for (bool abandoned = false; Clock::now() < deadline; pause_briefly()) {
    const auto guard = endpoint.lock->try_enter();
    if (!guard) continue;
    if (endpoint.engine->injects_have_left()) return;
    if (!std::exchange(abandoned, true)) endpoint.engine->abandon_buffers();
    endpoint.engine->progress();
  }
  PINION_WARN("the process exits with injected messages that their receiver has not taken");
}

// On the control thread, so that the helper of a program that polls never wakes.
void HelperThread::on_timer() {
  uint64_t expiries = 0;
  std::ignore = read(timer_.get(), &expiries, sizeof expiries);
  // A helper that has the mutex is awake, and looks for itself.
  const std::unique_lock guard(mutex_, std::try_to_lock);
  if (guard && look(Clock::now())) bell_.ring();
}

// Finds the endpoints that nobody has polled since the last look, in case no peer is awake to ask for them.
bool HelperThread::look(Clock::time_point now) noexcept {
  if (now < next_look_) return false;
  next_look_ = now + look_interval * 9 / 10;
  bool found = false;
  for (Client& client : clients_) {
    Attendance& attendance = client.endpoint.source->attendance();
    if (attendance.take_poll(Attendance::periodic_look) || attendance.is_asleep()) continue;
    std::ignore = attendance.take_poll(Attendance::helper);
    found = client.due = true;
  }
  return found;
}

void HelperThread::run() noexcept {
  while (!stopping_) {
    Clock::duration limit = background_nap;  // also after a failure
    shielded([&] { limit = serve_all(); });
    if (limit == at_once) {
      std::this_thread::yield();  // or the application may never get the lock
      continue;
    }
    const int64_t limit_ns = std::chrono::nanoseconds(limit).count();
    const timespec timeout{limit_ns / int64_t{second_ns}, limit_ns % int64_t{second_ns}};
    ppoll(descriptors_.data(), descriptors_.size(), limit == no_limit ? nullptr : &timeout, nullptr);
    if (descriptors_.front().revents != 0) bell_.clear();
  }
}

HelperThread::Clock::duration HelperThread::serve_all() {
  descriptors_.assign(1, {.fd = bell_.fd(), .events = POLLIN});
  const ForkBarrier barrier;
  if (ForkBarrier::fork_is_waiting() || contenders_ != 0) return retry_after;
  const std::lock_guard guard(mutex_);
  if (stopping_) return at_once;
  const Clock::time_point now = Clock::now();
  if (mode_ == Mode::on_demand) look(now);
  Clock::duration limit = no_limit;
  for (Client& client : clients_) limit = std::min(limit, serve(client, now));
  return limit;
}

HelperThread::Clock::duration HelperThread::serve(Client& client, Clock::time_point now) {
  Summons& summons = client.endpoint.engine->summons();
  const bool summoned = summons.take_for_peer();
  const bool stays = mode_ == Mode::continuous || summons.is_for_injects();
  if (!summoned && !stays && !client.due && !client.armed && now >= client.stay_until) return no_limit;
  // A poll before the summons says nothing: it may have been the last for a long time.
  const bool application_polls = client.endpoint.source->attendance().take_poll(Attendance::helper);
  if (application_polls && !summoned) {
    client.due = client.armed = false;
    client.stay_until = now;
    return stays ? background_nap : no_limit;
  }
  client.due |= summoned;
  return drive(client, now, stays);
}

HelperThread::Clock::duration HelperThread::drive(Client& client, Clock::time_point now, bool stays) {
  const auto [engine, source, lock] = client.endpoint;
  const auto guard = lock->try_enter();
  if (!guard) return retry_after;
  client.due = false;
  const bool holds_back = mode_ == Mode::on_demand && engine->has_many_unread();
  if (!holds_back && engine->progress_as_helper(*source)) {
    now = Clock::now();
    client.spin_until = now + spin_before_sleep;
    client.stay_until = now + linger;
    return at_once;
  }
  if (holds_back || (!stays && now >= client.stay_until)) {
    if (std::exchange(client.armed, false)) engine->end_sleep();
    return stays ? look_interval : no_limit;
  }
  if (now < client.spin_until) return at_once;
  descriptors_.push_back({.fd = source->wait_fd(), .events = POLLIN});
  client.armed = true;
  if (!arm(*source, *lock, client.request)) return at_once;
  return stays ? no_limit : client.stay_until - now;
}

}  // namespace pinion
