#include "memory/gpu/gpu_registrations.h"

#include <cerrno>

namespace pinion {
namespace {

constexpr Access transfer_access = Access::local_write | Access::remote_read;
// Of an allocation that is too large to be registered whole.
constexpr size_t slice_bytes = size_t{2} << 20;

}  // namespace

GpuRegistrations::GpuRegistrations(GpuProcess& process, DirectAccess& direct, std::optional<size_t> max_bytes)
    : process_(process), direct_(direct), max_bytes_(max_bytes) {
  process_.sweeper.add(*this);
}

GpuRegistrations::~GpuRegistrations() {
  process_.sweeper.remove(*this);
  flush();
}

bool GpuRegistrations::is_current(const Entry& entry, Range part) const noexcept {
  return std::ranges::all_of(entry.allocations, [&](const Allocation& allocation) {
    return !allocation.range.overlaps(part) ||
           process_.gpu->id_at(allocation.range.address()) == allocation.id;
  });
}

Pin GpuRegistrations::find(uint64_t first_id, Range range) noexcept {
  for (auto [found, end] = index_.equal_range(first_id); found != end; ++found) {
    const Entries::iterator entry = found->second;
    if (!entry->range.contains(range) || !is_current(*entry, range)) continue;
    entries_.splice(entries_.end(), entries_, entry);
    return entry->pin;
  }
  return {};
}

Pin GpuRegistrations::acquire(Range range) noexcept try {
  Gpu& gpu = *process_.gpu;
  GpuBuffer buffer;
  if (gpu.find(range.address(), buffer) != 0 || buffer.moves ||
      direct_.verdict(gpu, *buffer.context).method == DirectAccess::Method::none) {
    return {};
  }
  const std::lock_guard lock(mutex_);
  Pin pin = find(buffer.id, range);
  (pin ? stats_.hits : stats_.misses).add_shared();
  return pin ? pin : add(*buffer.context, range);
} catch (const std::bad_alloc&) {
  return {};
}

// The ids are read before the registration, so that a change in between shows as staleness.
Pin GpuRegistrations::add(GpuContext& context, Range range) {
  Gpu& gpu = *process_.gpu;
  Entry entry;
  for (Range rest = range; rest.start < rest.end; rest.start = entry.allocations.back().range.end) {
    GpuBuffer buffer;
    if (gpu.find(rest.address(), buffer) != 0 || buffer.moves || buffer.id == 0 ||
        buffer.context->device != context.device) {
      return {};
    }
    entry.allocations.push_back({gpu.extent(*buffer.context, rest.address()), buffer.id});
    if (!entry.allocations.back().range.contains(rest.prefix(1))) return {};
  }
  const size_t budget = gpu_cache_budget(max_bytes_, context);
  const Range whole = entry.allocations.front().range.joined(entry.allocations.back().range);
  const Range slices{std::max(whole.start, range.start / slice_bytes * slice_bytes),
                     std::min(whole.end, (range.end + slice_bytes - 1) / slice_bytes * slice_bytes)};
  drop_stale(whole);

  entry.range = whole.size() <= budget / 4 ? whole : slices;
  int error = direct_.pin(gpu, context, entry.range, transfer_access, entry.pin);
  // The window through which an adapter sees a GPU may be far smaller than its memory.
  if (error != 0 && entry.range != slices)
    error = direct_.pin(gpu, context, entry.range = slices, transfer_access, entry.pin);
  if (error != 0 && error != EOPNOTSUPP && !entries_.empty()) {
    while (!entries_.empty()) drop(entries_.begin(), stats_.evictions);
    error = direct_.pin(gpu, context, entry.range, transfer_access, entry.pin);
  }
  Pin pin = entry.pin;
  const size_t bytes = entry.range.size();
  if (error != 0 || bytes > budget || !process_.sweeper.wake()) return pin;

  while (bytes_ + bytes > budget || entries_.size() >= max_gpu_cache_entries)
    drop(entries_.begin(), stats_.evictions);
  Entries made{std::move(entry)};
  index_.emplace(made.front().allocations.front().id, made.begin());
  entries_.splice(entries_.end(), made);
  bytes_ += bytes;
  stats_.entries.add_shared();
  stats_.bytes.add_shared(bytes);
  return pin;
}

GpuRegistrations::Entries::iterator GpuRegistrations::drop(Entries::iterator entry, Stat& reason) noexcept {
  auto found = index_.equal_range(entry->allocations.front().id).first;
  while (found->second != entry) ++found;
  index_.erase(found);
  bytes_ -= entry->range.size();
  stats_.entries.sub_shared();
  stats_.bytes.sub_shared(entry->range.size());
  reason.add_shared();
  return entries_.erase(entry);
}

void GpuRegistrations::drop_stale(Range range) noexcept {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const bool stale = entry->range.overlaps(range) && !is_current(*entry, entry->range);
    entry = stale ? drop(entry, stats_.invalidations) : std::next(entry);
  }
}

bool GpuRegistrations::sweep() noexcept {
  const std::lock_guard lock(mutex_);
  drop_stale(all_addresses);
  return !entries_.empty();
}

void GpuRegistrations::flush() noexcept {
  const std::lock_guard lock(mutex_);
  while (!entries_.empty()) drop(entries_.begin(), stats_.evictions);
}

}  // namespace pinion
