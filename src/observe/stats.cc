#include "observe/stats.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <new>
#include <type_traits>

#include "base/os/fork.h"
#include "base/os/kept_file.h"
#include "base/os/pages.h"
#include "base/os/system.h"
#include "observe/log.h"
#include "observe/run_report.h"
#include "observe/stats_fields.h"
#include "observe/stats_segment.h"

namespace pinion {
namespace {

constexpr size_t segment_bytes = sizeof(StatsSegment);

// Guards the tables' bookkeeping, never the counters. No other lock is taken under it.
constinit std::mutex segment_mutex;
// Null until first use. Its address never changes, since owners keep pointers into it.
constinit std::atomic<StatsSegment*> segment{nullptr};
constinit KeptFile segment_file;
// Set in a forked child, which gets a segment of its own only if it goes on to use Pinion.
constinit bool awaits_publication = false;
constinit PinStats unmapped_pins;
constinit GpuStats unmapped_gpu;

// Leaves the untouched tail alone, so that it never takes memory.
size_t used_bytes(const StatsSegment& from) noexcept {
  const auto* end = from.endpoints.slots.data() + from.endpoints.high_water.get();
  return static_cast<size_t>(reinterpret_cast<const char*>(end) - reinterpret_cast<const char*>(&from));
}

// Puts `mapping` in the segment's place, with the segment's contents.
bool replace_pages(StatsSegment& current, void* mapping) noexcept {
  if (mapping == nullptr || mapping == MAP_FAILED) return false;
  std::memcpy(mapping, static_cast<void*>(&current), used_bytes(current));
  if (mremap(mapping, segment_bytes, segment_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, &current) != MAP_FAILED) {
    return true;
  }
  munmap(mapping, segment_bytes);
  return false;
}

// Returns 0 or an errno. On failure the counters still work, in private memory.
int publish(StatsSegment& current) noexcept {
  if (file_size_limit_bytes() < segment_bytes) return EFBIG;
  FileDescriptor file(memfd_create(stats_segment_name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), segment_bytes) != 0 || fchmod(file.get(), S_IRUSR) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
      !replace_pages(current,
                     mmap(nullptr, segment_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0))) {
    return errno;
  }
  segment_file.keep(std::move(file));
  return 0;
}

void note_job(JobStats& stats) noexcept try {
  const std::optional<JobPlace> place = own_job_place();
  if (!place) return;
  stats.is_rank.set(1);
  stats.rank.set(place->rank);
  std::ranges::copy(place->job, stats.name.begin());
} catch (const std::bad_alloc&) {
  return;  // It is shown without its rank.
}

// Null if not even private memory can be mapped.
StatsSegment* open_segment() noexcept {
  std::unique_lock lock(segment_mutex);
  StatsSegment* current = segment.load(std::memory_order_relaxed);
  if (current == nullptr) {
    current = static_cast<StatsSegment*>(map_pages(segment_bytes));
    if (current == nullptr) return nullptr;
    current->magic = stats_magic;
    current->version = stats_version;
    current->size_bytes = segment_bytes;
    note_job(current->job);
    awaits_publication = true;
  }
  const int error = std::exchange(awaits_publication, false) ? publish(*current) : 0;
  segment.store(current, std::memory_order_release);
  lock.unlock();
  if (error != 0) PINION_INFO("`pinion stat` will not see this process: {}", error_text(error));
  return current;
}

template <class T, size_t Capacity>
void disown(StatsTable<T, Capacity>& table) noexcept {
  std::ranges::replace(table.states, SlotState::live, SlotState::inherited);
  new (&table.retired) T;
  table.unlisted.set(0);
}

void leave_parent() noexcept {
  if (StatsSegment* current = segment.load(std::memory_order_relaxed)) {
    // Out of mappings or memory, zeroed pages are still better than the parent's.
    if (!replace_pages(*current, map_pages(segment_bytes))) {
      std::ignore = mmap(current, segment_bytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
    segment_file.close();
    new (&current->gpu) GpuStats;
    disown(current->caches);
    disown(current->endpoints);
    current->generation.store(0, std::memory_order_relaxed);
    awaits_publication = true;
  }
  segment_mutex.unlock();
}

// Registered at load so that it runs before every other fork handler of ours, which may write counters.
[[gnu::constructor]] void watch_forks() noexcept {
  at_fork([] { segment_mutex.lock(); }, [] { segment_mutex.unlock(); }, [] { leave_parent(); });
}

// Lets readers see that the tables changed under them.
class TableUpdate {
 public:
  explicit TableUpdate(StatsSegment& current) : lock_(segment_mutex), generation_(current.generation) {
    ++generation_;
  }
  ~TableUpdate() { ++generation_; }

 private:
  std::scoped_lock<std::mutex> lock_;
  std::atomic<uint64_t>& generation_;
};

template <class T>
auto& table_for(StatsSegment& current) noexcept {
  if constexpr (std::is_same_v<T, CacheStats>) {
    return current.caches;
  } else {
    return current.endpoints;
  }
}

template <class T>
T* take_slot(StatsSegment& current) noexcept {
  const TableUpdate update(current);
  auto& table = table_for<T>(current);
  const auto state = table.listed.get() < table.states.size()
                         ? std::ranges::find(table.states, SlotState::free)
                         : table.states.end();
  if (state == table.states.end()) return nullptr;
  const auto index = static_cast<size_t>(state - table.states.begin());
  T* stats = new (&table.slots[index].stats) T;
  *state = SlotState::live;
  table.listed.add();
  table.high_water.raise_to(index + 1);
  return stats;
}

// False if `stats` is on the heap.
template <class T>
bool retire(StatsSegment& current, const T* stats) noexcept {
  const TableUpdate update(current);
  auto& table = table_for<T>(current);
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(stats) - reinterpret_cast<uintptr_t>(table.slots.data());
  if (offset >= sizeof table.slots) {
    add_totals(table.retired, *stats);
    if (table.unlisted.get() > 0) table.unlisted.sub();
    return false;
  }
  SlotState& state = table.states[offset / sizeof table.slots[0]];
  if (state == SlotState::live) add_totals(table.retired, *stats);
  state = SlotState::free;
  table.listed.sub();
  return true;
}

bool has_endpoints(const StatsSegment& current) noexcept {
  return current.endpoints.listed.get() + current.endpoints.unlisted.get() > 0;
}

void report_closing(const StatsSegment& current) noexcept {
  const EndpointStats& closed = current.endpoints.retired;
  const auto carried = [](const TrafficStats& link) {
    return link.messages.get() + link.reads.get() + link.writes.get() + link.atomics.get() > 0;
  };
  if (closed.received_messages.get() > 0 || std::ranges::any_of(closed.traffic, carried)) {
    report_to_run(RunEvent::used);
  } else if (!has_endpoints(current)) {
    report_to_run(RunEvent::unused);
  }
}

}  // namespace

template <class T>
StatsSlot<T>::StatsSlot() {
  StatsSegment* current = open_segment();
  if (current == nullptr) throw std::bad_alloc();
  if (std::is_same_v<T, EndpointStats> && !has_endpoints(*current)) report_to_run(RunEvent::opened);
  stats_ = take_slot<T>(*current);
  if (stats_ != nullptr) return;
  stats_ = new T;
  const TableUpdate update(*current);
  table_for<T>(*current).unlisted.add();
}

template <class T>
StatsSlot<T>::~StatsSlot() {
  StatsSegment& current = *segment.load(std::memory_order_acquire);
  if (!retire(current, stats_)) delete stats_;
  if (std::is_same_v<T, EndpointStats>) report_closing(current);
}

template class StatsSlot<CacheStats>;
template class StatsSlot<EndpointStats>;

PinStats& pin_stats() noexcept {
  StatsSegment* current = segment.load(std::memory_order_acquire);
  if (current == nullptr) current = open_segment();
  return current != nullptr ? current->pins : unmapped_pins;
}

GpuStats& gpu_stats() noexcept {
  StatsSegment* current = segment.load(std::memory_order_acquire);
  if (current == nullptr) current = open_segment();
  return current != nullptr ? current->gpu : unmapped_gpu;
}

}  // namespace pinion
