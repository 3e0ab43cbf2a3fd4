#include "prov/wait/group_lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/os/cancel_state.h"

namespace pinion {
namespace {

// The streak doubles each time the bias is ended, so that frequent visitors seldom pay for ending it. The
// helper thread does not count: nobody waits for it, and the application should soon have the bias back.
constexpr uint32_t first_streak = 64;
constexpr uint32_t longest_streak = 16384;

long membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0); }

// Registering takes milliseconds once a process has threads, so the first lock does it, before Pinion has
// any.
bool can_interrupt_threads() noexcept {
  static const bool registered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0;
  return registered;
}

// Every other thread of the process executes a full memory barrier.
void interrupt_threads() noexcept {
  if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0) return;
  const Uncancellable uncancellable;
  // A seccomp filter came later. No CPU holds a store back for this long.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

}  // namespace

GroupLock::Group::Group() : streak_for_bias(can_interrupt_threads() ? first_streak : 0) {}

// Fork disables every group, so that the data path need not ask.
void GroupLock::Group::leave_parent() noexcept {
  biased_to = nullptr;
  inherited = true;
}

// Afterwards the favourite cannot enter without the mutex, though it may still be inside.
void GroupLock::Group::end_bias(bool by_helper) noexcept {
  if (biased_to.exchange(nullptr) == nullptr) return;
  interrupt_threads();
  streak = 0;
  if (!by_helper) streak_for_bias = std::min(2 * streak_for_bias, longest_streak);
}

void GroupLock::Group::count_entry() noexcept {
  void* const thread = __builtin_thread_pointer();
  if (std::exchange(last_thread, thread) != thread) streak = 0;
  if (streak == streak_for_bias || ++streak != streak_for_bias) return;
  if (favourite == nullptr) favourite = thread;
  if (favourite == thread) biased_to = thread;
}

GroupLock::GroupLock() : first_(std::make_shared<Group>()), group_(first_.get()) {}

void GroupLock::refuse_if_inherited() const {
  if (group().inherited)
    throw Error(FI_EOPBADSTATE, "a forked child cannot use its parent's libfabric objects: open new ones");
}

GroupLock::Group* GroupLock::lock_mutex(bool may_wait) {
  refuse_if_inherited();
  for (;;) {
    Group* present = &group();
    if (may_wait) {
      present->mutex.lock();
    } else if (!present->mutex.try_lock()) {
      return nullptr;
    }
    if (present->biased_to.load(std::memory_order_relaxed) != nullptr) present->end_bias(!may_wait);
    while (may_wait && present->favourite_inside.load(std::memory_order_acquire)) std::this_thread::yield();
    const bool entered = may_wait || !present->favourite_inside.load(std::memory_order_acquire);
    Group* const successor = entered ? present->successor.get() : nullptr;
    if (entered && successor == nullptr) return present;
    present->mutex.unlock();
    if (!entered) return nullptr;
    group_.compare_exchange_strong(present, successor);
  }
}

GroupLock::Group& GroupLock::enter_by_mutex(bool is_visit) {
  Group& entered = *lock_mutex(true);
  if (!is_visit) entered.count_entry();
  return entered;
}

void GroupLock::join(GroupLock& other) {
  // Only joins change the chains, so their ends can be found without a lock.
  const auto last_of = [](std::shared_ptr<Group> group) {
    while (group->successor) group = group->successor;
    return group;
  };
  std::shared_ptr<Group> merged = last_of(first_);
  std::shared_ptr<Group> kept = last_of(other.first_);
  if (merged == kept) return;
  // Keeping the higher rank keeps the chains short, however many endpoints come and go on one queue.
  const bool keeps_own = merged->rank > kept->rank;
  if (keeps_own) merged.swap(kept);
  if (merged->rank == kept->rank) ++kept->rank;
  const std::lock_guard guard((keeps_own ? other : *this).lock_mutex(true)->mutex, std::adopt_lock);
  merged->successor = std::move(kept);
  merged->sleepers.wake_all();
}

std::unique_lock<std::mutex> GroupLock::try_enter() {
  Group* entered = lock_mutex(false);
  return entered != nullptr ? std::unique_lock(entered->mutex, std::adopt_lock)
                            : std::unique_lock<std::mutex>();
}

}  // namespace pinion
