// The lock of an endpoint, queue or counter. Objects that are bound to each other join their locks into one
// group, so threads that use separate groups share nothing.
//
// A group is a mutex until one thread has taken it many times in a row. That thread, its favourite, then gets
// the bias: it enters by plain stores. Any other thread ends the bias first, which costs a system call.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "base/containers/open_objects.h"
#include "core/wakeup.h"
#include "prov/wait/idle_yield.h"

namespace pinion {

class GroupLock {
 public:
  // Throws bad_alloc.
  GroupLock();

  // Merges the two groups for good. Call with neither locked, and never on two threads at once.
  void join(GroupLock& other);
  // Throws Error in a forked child.
  void refuse_if_inherited() const;
  // For the helper thread, which never waits for the application: holds the lock unless another thread does.
  [[nodiscard]] std::unique_lock<std::mutex> try_enter();

  // Both need the lock.
  // Those asleep on any endpoint of the group. They must look again when its endpoints change.
  [[nodiscard]] WakeList& sleepers() const noexcept { return group().sleepers; }
  [[nodiscard]] IdleYield& idle() const noexcept { return group().idle; }

 private:
  friend class Guard;

  struct alignas(64) Group {
    Group();
    void leave_parent() noexcept;
    void end_bias(bool by_helper) noexcept;
    void count_entry() noexcept;

    std::atomic<void*> biased_to{nullptr};  // the favourite, or null
    std::atomic<bool> favourite_inside{false};
    bool inherited = false;  // by a forked child, where every use fails
    WakeList sleepers;
    IdleYield idle;
    // The mutex guards the rest.
    std::mutex mutex;
    void* favourite = nullptr;  // never replaced, since it may write favourite_inside at any time
    void* last_thread = nullptr;
    uint32_t streak = 0;
    uint32_t streak_for_bias;
    uint8_t rank = 0;                  // the longest chain of successors that ends here
    std::shared_ptr<Group> successor;  // the group into which this one has merged
    OpenObjects<Group>::Entry entry{*this};
  };

  [[nodiscard]] Group& group() const noexcept { return *group_.load(std::memory_order_acquire); }
  // Locks the mutex of the present group and ends its bias. Null if it may not wait and another has the
  // mutex.
  Group* lock_mutex(bool may_wait);
  Group& enter_by_mutex(bool is_visit);

  std::shared_ptr<Group> first_;  // keeps its successors alive
  std::atomic<Group*> group_;
};

// Holds a lock. Throws Error in a forked child.
class Guard {
 public:
  // A visit comes from outside the group's own calls, and does not help its thread to the bias.
  enum Kind : bool { call, visit };

  explicit Guard(GroupLock& lock, Kind kind = call) : group_(&lock.group()) {
    if (group_->biased_to.load(std::memory_order_relaxed) == __builtin_thread_pointer()) [[likely]] {
      group_->favourite_inside.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);  // end_bias() supplies the CPU's barrier
      if (group_->biased_to.load(std::memory_order_relaxed) != nullptr) [[likely]]
        return;
      group_->favourite_inside.store(false, std::memory_order_release);
    }
    group_ = &lock.enter_by_mutex(kind == visit);
    has_mutex_ = true;
  }
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  [[gnu::always_inline]] ~Guard() {
    if (has_mutex_) [[unlikely]] {
      group_->mutex.unlock();
    } else {
      group_->favourite_inside.store(false, std::memory_order_release);
    }
  }

  void wake_sleepers() const noexcept { group_->sleepers.wake_all(); }

 private:
  GroupLock::Group* group_;
  bool has_mutex_ = false;
};

}  // namespace pinion
