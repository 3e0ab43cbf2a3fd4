#include "prov/wait/domain_lock.h"

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/os/cancel_state.h"

namespace pinion {
namespace {

long membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0); }

bool can_interrupt_threads() noexcept {
  const long commands = membarrier(MEMBARRIER_CMD_QUERY);
  return commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0;
}

// Every other thread of the process executes a full memory barrier.
void interrupt_threads() noexcept {
  if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 &&
      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0) {
    return;
  }
  const Uncancellable uncancellable;
  // A seccomp filter came later. No CPU holds a store back for this long.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

}  // namespace

// Every lock of the process, so that fork can disable them at no cost to the data path.
struct DomainLock::Registry {
  std::mutex mutex;
  List<DomainLock, &DomainLock::hook_> locks;

  static Registry& get() {
    static auto* registry = new Registry;
    return *registry;
  }

  Registry() {
    pthread_atfork(
        [] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
        [] {
          get().locks.clear_and_dispose([](DomainLock* lock) { lock->policy_ = Policy::inherited; });
          get().mutex.unlock();
        });
  }
};

DomainLock::DomainLock(Policy policy) : policy_(policy) {
  if (policy == Policy::biased) {
    if (can_interrupt_threads()) {
      owner_ = __builtin_thread_pointer();
    } else {
      policy_ = Policy::mutex;
    }
  }
  Registry& registry = Registry::get();
  const std::lock_guard guard(registry.mutex);
  registry.locks.push_back(*this);
}

DomainLock::~DomainLock() {
  const std::lock_guard guard(Registry::get().mutex);
  hook_.unlink();
}

void DomainLock::enter_mutex() {
  if (policy_.load(std::memory_order_relaxed) == Policy::inherited) {
    throw Error(FI_EOPBADSTATE, "a forked child cannot use its parent's libfabric objects: open new ones");
  }
  mutex_.lock();
  if (policy_.load(std::memory_order_relaxed) == Policy::biased) end_bias();
}

void DomainLock::end_bias() noexcept {
  policy_ = Policy::mutex;
  interrupt_threads();
  while (owner_inside_.load(std::memory_order_acquire)) std::this_thread::yield();
  owner_ = nullptr;
}

}  // namespace pinion
