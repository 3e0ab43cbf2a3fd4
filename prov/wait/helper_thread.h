// Drives a domain's endpoints while the application does not. docs/progress.md says when it wakes.
#pragma once

#include <poll.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <vector>

#include "base/containers/open_objects.h"
#include "core/control_thread.h"
#include "prov/wait/running_endpoint.h"

namespace pinion {

// How long a close, or the exit of the process, waits for queued injects that do not move.
inline constexpr std::chrono::seconds inject_patience{5};

class HelperThread {
 public:
  enum class Mode : uint8_t {
    on_demand,   // it sleeps until an endpoint summons it, or has not been polled for a while
    continuous,  // any packet wakes it, unless the application is polling
  };

  // Throws Error.
  explicit HelperThread(Mode mode);
  ~HelperThread();

  // Both under the endpoint's lock, which the helper never waits for. attach throws bad_alloc.
  void attach(const RunningEndpoint& endpoint);
  void detach(const RunningEndpoint& endpoint) noexcept;
  // Both are for a process that exits with endpoints open, whose buffers may be gone. The first is called as
  // early as can be. The second comes last of all, and sends the injects that are still queued.
  static void stop_unasked();
  static void finish_all();

 private:
  using Clock = std::chrono::steady_clock;

  struct Client {
    RunningEndpoint endpoint;
    WakeRequest request;
    bool due = false;  // for at least one poll
    bool armed = false;
    Clock::time_point stay_until;
    Clock::time_point spin_until;
  };

  void run() noexcept;
  // These three return how long the thread may sleep on `descriptors_`.
  Clock::duration serve_all();
  Clock::duration serve(Client& client, Clock::time_point now);
  Clock::duration drive(Client& client, Clock::time_point now, bool stays);
  std::unique_lock<std::mutex> stop(Clock::time_point deadline);
  static void finish(const RunningEndpoint& endpoint, Clock::time_point deadline);
  void on_timer();
  bool look(Clock::time_point now) noexcept;
  std::unique_lock<std::mutex> lock_clients() noexcept;

  const Mode mode_;
  Bell bell_;
  std::atomic<bool> stopping_{false};
  std::atomic<int> contenders_{0};  // for the mutex, which a busy helper would otherwise keep to itself
  std::mutex mutex_;
  std::list<Client> clients_;
  Clock::time_point next_look_;
  std::vector<pollfd> descriptors_{1};  // the thread's own
  FileDescriptor timer_;
  ControlWatch timer_watch_;
  OpenObjects<HelperThread>::Entry entry_{*this};
  pthread_t thread_;  // last, since it starts at once
};

}  // namespace pinion
