#include "prov/wait/helper_thread.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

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

}  // namespace

HelperThread::HelperThread(Mode mode)
    : mode_(mode),
      timer_(mode == Mode::on_demand ? start_look_timer() : FileDescriptor()),
      timer_watch_(timer_ ? ControlWatch(timer_.get(), [this] { on_timer(); }) : ControlWatch()),
      thread_(start_thread<&HelperThread::run>("pinion-progress", *this)) {}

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

void HelperThread::finish_all() {
  const Clock::time_point deadline = Clock::now() + inject_patience;
  OpenObjects<HelperThread>::for_each([deadline](HelperThread& helper) { helper.finish(deadline); });
}

void HelperThread::finish(Clock::time_point deadline) {
  const auto has_injects = [](Client& client) {
    return client.endpoint.engine->summons().has_injects_queued();
  };
  // It only tries the mutex, since exit may have been called by a signal handler, from anywhere.
  for (; Clock::now() < deadline; pause_briefly()) {
    const std::unique_lock guard(mutex_, std::try_to_lock);
    if (!guard || std::ranges::any_of(clients_, has_injects)) continue;
    stopping_ = true;
    return;
  }
  PINION_WARN("the process exits with injected messages that their receiver has not taken");
  stopping_ = true;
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
    shielded([&] {
      limit = serve_all();
      return 0;
    });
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
  if (!summoned && !stays && !client.due && now >= client.stay_until) return no_limit;
  // A poll before the summons says nothing: it may have been the last for a long time.
  const bool application_polls = client.endpoint.source->attendance().take_poll(Attendance::helper);
  if (application_polls && !summoned) {
    client.due = false;
    client.stay_until = now;
    return stays ? background_nap : no_limit;
  }
  client.due |= summoned;
  return drive(client, now, stays);
}

HelperThread::Clock::duration HelperThread::drive(Client& client, Clock::time_point now, bool stays) {
  const auto [engine, source, lock] = client.endpoint;
  const TryGuard guard(*lock);
  if (!guard) return retry_after;
  client.due = false;
  if (engine->progress_as_helper(*source)) {
    now = Clock::now();
    client.spin_until = now + spin_before_sleep;
    client.stay_until = now + linger;
    return at_once;
  }
  if (!stays && now >= client.stay_until) return no_limit;
  if (now < client.spin_until) return at_once;
  descriptors_.push_back({.fd = source->wait_fd(), .events = POLLIN});
  if (!arm(*source, *lock, client.request)) return at_once;
  return stays ? no_limit : client.stay_until - now;
}

}  // namespace pinion
