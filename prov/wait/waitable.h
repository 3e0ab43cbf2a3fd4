// What completion queues and counters share: driving their endpoints, and sleeping until there is news.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "prov/objects/domain.h"
#include "prov/objects/object.h"
#include "prov/wait/sleeping.h"

namespace pinion {

class Waitable {
 public:
  Waitable(const Waitable&) = delete;
  Waitable& operator=(const Waitable&) = delete;

  [[nodiscard]] Domain& domain() const noexcept { return *domain_; }
  // Both under the lock, and both may be repeated.
  void attach(ProgressSource& source);
  void detach(ProgressSource& source);
  // fi_trywait: 0 if the application may block on the wait object.
  int try_wait();
  // Drives the endpoints, and says whether there is something for the application to read.
  bool poll_news();

 protected:
  Waitable(Domain& domain, fi_wait_obj kind);
  ~Waitable() = default;

  // These three are called under the lock.
  [[nodiscard]] virtual WakeList& sleepers() noexcept = 0;
  [[nodiscard]] virtual bool take_news() noexcept = 0;
  bool progress() noexcept {
    ++lock_.polls;
    bool moved = false;
    for (ProgressSource* source : sources_) moved |= source->progress();
    if (moved) lock_.idle.note_work();
    return moved;
  }
  // A call that does not block: runs `read` under the lock, and then may yield if it says it found nothing.
  template <class Read>
  [[gnu::always_inline]] void poll_with(Read read) {
    {
      const Guard guard(lock_);
      if (read() || !lock_.idle.due()) return;
    }
    lock_.idle.yield();
  }

  // Ends the constructor of a derived class. `signal_fd`, unless negative, ends every sleep.
  void open_wait_object(int signal_fd);
  void close_wait_object();
  // Drives the endpoints, and sleeps, until `done` holds under the lock. False at the timeout.
  bool wait_until(const std::function<bool()>& done, int timeout_ms);

  DomainLock& lock_;
  WaitObject wait_object_;

 private:
  Sleeper& borrow_sleeper();

  Use<Domain> domain_;
  std::vector<ProgressSource*> sources_;
  int signal_fd_ = -1;
  std::optional<Sleeper> application_;  // stands for the application's own poll
  std::vector<std::unique_ptr<Sleeper>> sleepers_;
  std::vector<Sleeper*> idle_sleepers_;
};

// Null unless `handle` is one of our completion queues or counters.
Waitable* waitable_from(fid* handle) noexcept;

}  // namespace pinion
