// The one lock of a domain, and the threads that sleep on what it guards.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>

#include "base/containers/list.h"
#include "core/wakeup.h"
#include "prov/wait/idle_yield.h"

namespace pinion {

class DomainLock {
 public:
  enum class Policy : uint8_t {
    biased,     // plain stores for the thread that made the lock, until a second one comes
    mutex,      // from then on
    inherited,  // in a forked child, where every use fails
  };

  explicit DomainLock(Policy policy);
  DomainLock(const DomainLock&) = delete;
  DomainLock& operator=(const DomainLock&) = delete;
  ~DomainLock();

  // All of these need the lock.
  // Those asleep on any endpoint of the domain. They must look again when another thread posts.
  [[nodiscard]] WakeList& sleepers() noexcept { return sleepers_; }
  [[nodiscard]] IdleYield& idle() noexcept { return idle_; }
  // While the application polls, background threads keep out of its way, until it goes to sleep.
  void note_poll() noexcept { ++polls_; }
  void note_sleep() noexcept { polls_at_sleep_ = polls_; }
  // Whether a thread has polled since the caller's last look, which `seen_polls` remembers, and is awake.
  [[nodiscard]] bool is_being_polled(uint64_t& seen_polls) const noexcept {
    return std::exchange(seen_polls, polls_) != polls_ && polls_ != polls_at_sleep_;
  }

 private:
  friend class Guard;

  // Returns the policy by which it locked. Throws Error in a forked child.
  Policy enter() {
    if (owner_.load(std::memory_order_relaxed) == __builtin_thread_pointer()) {
      owner_inside_.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);  // end_bias() supplies the CPU's barrier
      if (policy_.load(std::memory_order_relaxed) == Policy::biased) [[likely]]
        return Policy::biased;
      owner_inside_.store(false, std::memory_order_release);
    }
    enter_mutex();
    return Policy::mutex;
  }
  void leave(Policy held) noexcept {
    if (held == Policy::biased) {
      owner_inside_.store(false, std::memory_order_release);
    } else {
      mutex_.unlock();
    }
  }
  void enter_mutex();
  void end_bias() noexcept;

  WakeList sleepers_;
  uint64_t polls_ = 0;
  uint64_t polls_at_sleep_ = 0;
  IdleYield idle_;
  std::atomic<Policy> policy_;
  std::atomic<bool> owner_inside_{false};
  std::atomic<void*> owner_{nullptr};
  std::mutex mutex_;
  ListHook hook_;
  struct Registry;
};

class Guard {
 public:
  explicit Guard(DomainLock& lock) : lock_(lock), held_(lock.enter()) {}
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard() { lock_.leave(held_); }

  // Call after giving an engine new work. Without a mutex, no other thread can be asleep.
  void wake_sleepers() const noexcept {
    if (held_ == DomainLock::Policy::mutex) lock_.sleepers().wake_all();
  }

 private:
  DomainLock& lock_;
  DomainLock::Policy held_;
};

}  // namespace pinion
