// What completion queues and counters share: driving their endpoints, and sleeping until they have events.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "prov/objects/domain.h"
#include "prov/objects/object.h"
#include "prov/wait/sleeping.h"

namespace pinion {

// Aligned, so that the queues of two threads share no cache line.
class alignas(64) Waitable {
 public:
  [[nodiscard]] Domain& domain() const noexcept { return *domain_; }
  [[nodiscard]] GroupLock& lock() noexcept { return lock_; }
  // Both under the lock, which has joined that of the source, and a source stays until it has been
  // detached as often as it was attached.
  void attach(ProgressSource& source);
  void detach(ProgressSource& source);
  // fi_trywait: 0 if the application may block on the wait object.
  int try_wait();
  // A counter's value and errors, as one observer last saw them.
  using Reading = std::pair<uint64_t, uint64_t>;
  // fi_poll: drives the endpoints, and says whether there is something to read. It updates `seen`.
  bool poll(Reading& seen);

 protected:
  Waitable(Domain& domain, fi_wait_obj kind);
  ~Waitable() = default;

  // These four are called under the lock.
  [[nodiscard]] virtual WakeList& sleepers() noexcept = 0;
  [[nodiscard]] virtual bool has_events(Reading& seen) noexcept = 0;
  // For fi_trywait. It consumes what it reports, unless reading does.
  [[nodiscard]] virtual bool must_not_sleep() noexcept = 0;
  bool progress() noexcept {
    bool moved = false;
    for (ProgressSource* source : sources_) {
      source->attendance().note_poll();
      moved |= source->progress();
    }
    if (moved) lock_.idle().note_work();
    return moved;
  }
  // A call that does not block: runs `read` under the lock, and then may yield if it says it found nothing.
  template <class Read>
  [[gnu::always_inline]] void poll_with(Read read) {
    {
      const Guard guard(lock_);
      if (read() || !lock_.idle().due()) return;
    }
    lock_.idle().yield();
  }

  // Ends the constructor of a derived class. `signal_fd` is that of fi_cq_signal, or -1.
  void open_wait_object(int signal_fd);
  void close_wait_object();
  // Drives the endpoints, and sleeps, until `done` holds under the lock. Returns 0, -FI_ETIMEDOUT or,
  // after a signal, -FI_EINTR.
  int wait_until(const std::function<bool()>& done, int timeout_ms);

  GroupLock lock_;
  WaitObject wait_object_;

 private:
  Sleeper& borrow_sleeper();

  Use<Domain> domain_;
  std::vector<ProgressSource*> sources_;
  std::map<ProgressSource*, size_t> attachments_;
  int signal_fd_ = -1;
  std::optional<Sleeper> application_;  // stands for the application's own poll
  std::vector<std::unique_ptr<Sleeper>> sleepers_;
  std::vector<Sleeper*> idle_sleepers_;
};

// Null unless `handle` is one of our completion queues or counters.
Waitable* waitable_from(fid* handle) noexcept;

}  // namespace pinion
