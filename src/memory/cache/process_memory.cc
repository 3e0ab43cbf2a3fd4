// How caches join and leave the process's shared state, evict from each other, and pass through a fork.
#include "memory/cache/process_memory.h"

#include <pthread.h>

#include "base/os/fork.h"

namespace pinion {
namespace {

constinit ProcessMemory* current = nullptr;  // under monitor_setup_mutex
constinit pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;

uint64_t lookups_of(const CacheStats& stats) noexcept { return stats.hits.get() + stats.registrations.get(); }

}  // namespace

// An idle region may cover memory that has long been freed and reused, which the child must inherit as usual.
void ProcessMemory::before_fork() noexcept {
  monitor_setup_mutex.lock();
  if (current == nullptr) return;
  for (const Cache& cache : current->caches_)
    if (cache.hidden_from_children) cache.store->evict_all();
}

void ProcessMemory::after_fork_in_child() noexcept {
  if (ProcessMemory* inherited = std::exchange(current, nullptr)) {
    for (const Cache& cache : inherited->caches_) cache.store->abandon();
    for (const auto& [choice, monitor] : inherited->monitors_)
      if (monitor) monitor->abandon();
    PinStats& stats = pin_stats();
    for (Stat* stat : {&stats.monitor, &stats.pinned_bytes, &stats.peak_bytes, &stats.queue_bytes})
      stat->set(0);
  }
  monitor_setup_mutex.unlock();
}

ProcessMemory* ProcessMemory::join() {
  pin_stats();  // its own fork handlers must be older than ours, which use it
  pthread_once(&fork_handlers_once, [] {
    at_fork([] { before_fork(); }, [] { monitor_setup_mutex.unlock(); }, [] { after_fork_in_child(); });
  });
  const std::lock_guard lock(monitor_setup_mutex);
  if (current == nullptr) current = new ProcessMemory;
  ++current->users_;
  return current;
}

void ProcessMemory::Member::Leave::operator()(ProcessMemory* process) const noexcept {
  const std::lock_guard lock(monitor_setup_mutex);
  if (--process->users_ == 0) delete std::exchange(current, nullptr);
}

ProcessMemory::Member::Member(Registrar& registrar, MonitorChoice choice)
    : process_(join()), store_(registrar, process_->budget_) {
  const std::lock_guard setup(monitor_setup_mutex);
  monitor_ = process_->monitor_for(choice);
  const bool works = monitor_ != nullptr && !monitor_->stopped();
  pin_stats().monitor.set(static_cast<uint64_t>(works ? monitor_->kind() : MonitorChoice::none));
  const std::lock_guard lock(process_->caches_mutex_);
  process_->caches_.push_back({&store_, registrar.limits().hidden_from_children});
}

ProcessMemory::Member::~Member() {
  store_.remove(all_addresses);  // first, or its bytes would be charged while no other cache can evict them
  const std::scoped_lock lock(monitor_setup_mutex, process_->caches_mutex_);
  std::erase_if(process_->caches_, [this](const Cache& cache) { return cache.store == &store_; });
}

Monitor* ProcessMemory::monitor_for(MonitorChoice choice) {
  // Two userfaultfds would keep each other out of their mappings.
  const MonitorChoice kind = choice == MonitorChoice::automatic ? MonitorChoice::userfaultfd : choice;
  for (const auto& [chosen_as, running] : monitors_)
    if (running && running->kind() == kind) return running.get();
  if (!monitors_.contains(choice)) monitors_.emplace(choice, start_monitor(choice));
  return monitors_[choice].get();
}

bool ProcessMemory::reclaim(size_t bytes) noexcept {
  const std::lock_guard lock(caches_mutex_);
  size_t freed = 0;
  while (const size_t evicted = evict_one()) {
    freed += evicted;
    if (freed >= bytes) break;
  }
  return freed != 0;
}

// The victim is the cache with the most idle bytes, weighted by how long it has lain unused.
size_t ProcessMemory::evict_one() noexcept {
  // Another thread may start to use the victim's last idle region meanwhile.
  constexpr int max_attempts = 4;
  for (int attempt = 0; attempt < max_attempts; ++attempt) {
    RegistrationStore* victim = nullptr;
    double highest = 0;
    for (Cache& cache : caches_) {
      const uint64_t lookups = lookups_of(cache.store->stats());
      if (std::exchange(cache.lookups_seen, lookups) != lookups) cache.evictions_since_use = 0;
      const double score =
          static_cast<double>(cache.store->idle_bytes()) * static_cast<double>(++cache.evictions_since_use);
      if (score > highest) {
        highest = score;
        victim = cache.store;
      }
    }
    if (victim == nullptr) break;
    if (const size_t bytes = victim->evict_one()) return bytes;
  }
  return 0;
}

}  // namespace pinion
