#include "memory/cache/process_memory.h"

#include <pthread.h>

namespace pinion {
namespace {

// Held across fork, so that the child never inherits a half-started monitor or a half-written patch.
constinit std::mutex lifetime_mutex;
constinit ProcessMemory* current = nullptr;
constinit pthread_once_t fork_handlers_once = PTHREAD_ONCE_INIT;

void after_fork_in_parent() noexcept {
  // Until Linux 5.12, the parent's next write could move it off a pinned page.
  if (current != nullptr && !kernel_is_at_least(5, 12)) publish_unmap({all_addresses, true});
  lifetime_mutex.unlock();
}

uint64_t lookups_of(const CacheStats& stats) noexcept { return stats.hits.get() + stats.registrations.get(); }

}  // namespace

void ProcessMemory::after_fork_in_child() noexcept {
  if (ProcessMemory* inherited = std::exchange(current, nullptr)) {
    for (Member& member : inherited->members_) member.store_.abandon();
    for (const auto& monitor : inherited->monitors_)
      if (monitor && *monitor) (*monitor)->abandon();
    // Takes inherited caches off their fast path, to where they notice.
    publish_unmap({all_addresses});
    PinStats& stats = pin_stats();
    for (Stat* stat : {&stats.monitor, &stats.pinned_bytes, &stats.peak_bytes, &stats.queue_bytes})
      stat->set(0);
  }
  lifetime_mutex.unlock();
}

ProcessMemory* ProcessMemory::join() {
  pin_stats();  // its own fork handlers must be older than ours, which use it
  pthread_once(&fork_handlers_once, [] {
    pthread_atfork([] { lifetime_mutex.lock(); }, after_fork_in_parent, after_fork_in_child);
  });
  const std::lock_guard lock(lifetime_mutex);
  if (current == nullptr) current = new ProcessMemory;
  ++current->users_;
  return current;
}

void ProcessMemory::Member::Leave::operator()(ProcessMemory* process) const noexcept {
  const std::lock_guard lock(lifetime_mutex);
  if (--process->users_ == 0) delete std::exchange(current, nullptr);
}

ProcessMemory::Member::Member(Registrar& registrar, MonitorChoice choice)
    : process_(join()), store_(registrar, process_->budget_) {
  const std::lock_guard lifetime(lifetime_mutex);
  monitor_ = process_->monitor_for(choice);
  const bool works = monitor_ != nullptr && !monitor_->deaf();
  pin_stats().monitor.set(static_cast<uint64_t>(works ? monitor_->kind() : MonitorChoice::none));
  const std::lock_guard lock(process_->members_mutex_);
  process_->members_.push_back(*this);
}

ProcessMemory::Member::~Member() {
  store_.displace(all_addresses);  // while others can still take what they need from it
  const std::scoped_lock lock(lifetime_mutex, process_->members_mutex_);
  hook_.unlink();
}

bool ProcessMemory::Member::reclaim(size_t bytes) noexcept {
  const std::lock_guard lock(process_->members_mutex_);
  size_t freed = 0;
  while (const size_t evicted = process_->evict_one()) {
    freed += evicted;
    if (freed >= bytes) break;
  }
  return freed != 0;
}

Monitor* ProcessMemory::monitor_for(MonitorChoice choice) {
  // Two userfaultfds would keep each other out of their mappings.
  for (const auto& running : monitors_) {
    if (!running || !*running) continue;
    const MonitorChoice kind = (*running)->kind();
    if (kind == choice || (choice == MonitorChoice::automatic && kind == MonitorChoice::userfaultfd))
      return running->get();
  }
  auto& monitor = monitors_.at(static_cast<size_t>(choice));
  if (!monitor) monitor = start_monitor(choice);
  return monitor->get();
}

size_t ProcessMemory::evict_one() noexcept {
  // A choice can miss when its owner starts to use the region meanwhile.
  constexpr int max_choices = 4;
  for (int choice = 0; choice < max_choices; ++choice) {
    Member* victim = nullptr;
    double highest = 0;
    for (Member& member : members_) {
      const uint64_t lookups = lookups_of(member.store_.stats());
      if (std::exchange(member.lookups_seen_, lookups) != lookups) member.evictions_slept_through_ = 0;
      const double score = static_cast<double>(member.store_.idle_bytes()) *
                           static_cast<double>(++member.evictions_slept_through_);
      if (score > highest) {
        highest = score;
        victim = &member;
      }
    }
    if (victim == nullptr) break;
    if (const size_t bytes = victim->store_.evict_one()) return bytes;
  }
  return 0;
}

}  // namespace pinion
