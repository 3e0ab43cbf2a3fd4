// What all monitors share: which mappings can be watched, and which are.
#include "memory/monitor/monitor.h"

#include <new>

#include "memory/monitor/tripwire.h"
#include "observe/log.h"
#include "observe/stats.h"

namespace pinion {
namespace {

constexpr size_t max_remembered_ranges = 16384;

}  // namespace

bool Monitor::watch(Range pages) noexcept {
  if (stopped()) return false;
  const std::lock_guard lock(mutex_);
  events_.drain([this](UnmapEvent event) {
    if (!event.mapping_stays) forget(event.range.whole_pages());
  });
  if (is_watched(pages)) return true;
  for (Range& refused : refused_) {
    if (!refused.overlaps(pages)) continue;
    if (is_file_mapping(refused)) return false;
    refused = {};
  }
  try {
    return watch_mappings(pages);
  } catch (const std::bad_alloc&) {
    return false;
  }
}

bool Monitor::watch_mappings(Range pages) {
  MappingReader reader;
  for (uintptr_t next = pages.start; next < pages.end;) {
    const std::optional<Mapping> mapping = reader.at_or_after(next);
    if (!mapping || mapping->range.start > next) return false;
    if (!mapping->private_anonymous) {
      refused_[refusals_++ % refused_.size()] = mapping->range;
      return false;
    }
    const Range watched = watch_mapping(*mapping, pages);
    if (watched.size() == 0) return false;
    remember(watched);
    next = mapping->range.end;
  }
  return true;
}

bool Monitor::is_watched(Range pages) const noexcept {
  const auto known = watched_.lower_bound(pages.end);
  return known != watched_.end() && known->second <= pages.start;
}

void Monitor::remember(Range range) {
  if (watched_.size() >= max_remembered_ranges) watched_.clear();
  auto known = watched_.lower_bound(range.start);
  for (; known != watched_.end() && known->second <= range.end; known = watched_.erase(known))
    range = range.joined({known->second, known->first});
  watched_.emplace_hint(known, range.end, range.start);
}

void Monitor::forget(Range range) noexcept {
  auto known = watched_.upper_bound(range.start);
  if (known == watched_.end() || known->second >= range.end) return;
  const uintptr_t first_start = known->second;
  while (known != watched_.end() && known->first <= range.end) known = watched_.erase(known);
  if (known != watched_.end()) known->second = std::max(known->second, range.end);
  try {
    if (first_start < range.start) watched_.emplace_hint(known, range.start, first_start);
  } catch (const std::bad_alloc&) {
    return;  // forgetting too much only costs another look
  }
}

void Monitor::stop(const char* why) noexcept {
  const bool first = !stopped_.exchange(true);
  publish_unmap({all_addresses});
  Tripwire::await_trips();
  if (!first) return;
  pin_stats().monitor.set(static_cast<uint64_t>(MonitorChoice::none));
  PINION_WARN("the {} monitor has stopped, so registrations are no longer cached (monitor none): {}",
              name_of(kind_), why);
}

}  // namespace pinion
