// What all monitors share: which mappings can be watched, and which are.
#include "memory/monitor/monitor.h"

#include <new>

#include "base/error.h"
#include "memory/monitor/tripwire.h"
#include "observe/log.h"
#include "observe/stats.h"

namespace pinion {
namespace {

constexpr size_t max_remembered_ranges = 16384;

auto interval_of(Range range) noexcept {
  return boost::icl::interval<uintptr_t>::right_open(range.start, range.end);
}

}  // namespace

bool Monitor::watch(Range pages) noexcept {
  if (stopped()) return false;
  const std::lock_guard lock(mutex_);
  events_.drain([this](UnmapEvent event) {
    if (!event.mapping_stays) forget(event.range.whole_pages());
  });
  if (boost::icl::contains(watched_, interval_of(pages))) return true;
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
    if (watched_.iterative_size() >= max_remembered_ranges) watched_.clear();
    watched_.add(interval_of(watched));
    next = mapping->range.end;
  }
  return true;
}

void Monitor::forget(Range range) noexcept {
  // Forgetting too much only costs another look.
  if (!try_allocating([&] { watched_.subtract(interval_of(range)); })) watched_.clear();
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
