// Which monitor runs, and the test that it must pass first.
#include <sys/mman.h>

#include <cerrno>
#include <string>

#include "base/error.h"
#include "base/os/system.h"
#include "memory/monitor/monitor.h"
#include "observe/log.h"

namespace pinion {
namespace {

void* map_pages(void* address, size_t bytes, int flags) noexcept {
  return mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
}

// Each replaces the last of two pages.
struct Trial {
  const char* name;
  bool unmaps;
  bool (*run)(std::byte* first, size_t page);
};

constexpr Trial trials[] = {
    {"munmap", true, [](std::byte* first, size_t page) { return munmap(first + page, page) == 0; }},
    {"mremap", true,
     [](std::byte* first, size_t page) { return mremap(first, 2 * page, page, 0) != MAP_FAILED; }},
    {"madvise", false,
     [](std::byte* first, size_t page) { return madvise(first + page, page, MADV_DONTNEED) == 0; }},
    {"mmap with MAP_FIXED", false,
     [](std::byte* first, size_t page) { return map_pages(first + page, page, MAP_FIXED) != MAP_FAILED; }},
};

void await_events(Monitor& monitor, Range range) noexcept {
  const uint64_t deadline = now_ns() + 5 * second_ns;
  while (!monitor.is_current(range) && now_ns() < deadline) pause_briefly();
}

void run_trial(Monitor& monitor, const Trial& trial) {
  const size_t page = page_bytes();
  // MAP_NORESERVE keeps it from merging with the program's mappings, which would then be watched too.
  auto* first = static_cast<std::byte*>(map_pages(nullptr, 2 * page, MAP_NORESERVE));
  if (first == MAP_FAILED) throw Error(FI_ENOMEM, "there is no memory for its self-test");
  const Range last = Range::of(first + page, page);
  const bool watched = monitor.watch(last);
  UnmapReader events;
  // A call that the kernel refuses, as madvise is after mlockall, replaces nothing.
  const bool ran = watched && trial.run(first, page);
  bool seen = !ran;
  await_events(monitor, Range::of(first, page));
  events.drain([&](UnmapEvent event) { seen = seen || event.range.overlaps(last); });
  munmap(first, ran && trial.unmaps ? page : 2 * page);
  // Until this unmap is published too, the next mapping at the address would pass for watched.
  await_events(monitor, Range::of(first, page));
  if (!watched) throw Error(FI_EOPNOTSUPP, "it cannot watch plain memory; is /proc mounted?");
  if (!seen || monitor.deaf())
    throw Error(FI_EOPNOTSUPP, std::string("in its self-test it did not see ") + trial.name);
}

std::unique_ptr<Monitor> start_named(MonitorChoice choice, bool chosen_by_user) {
  switch (choice) {
    case MonitorChoice::userfaultfd:
      return start_userfaultfd_monitor();
    case MonitorChoice::memhooks:
      return start_memhooks_monitor();
    case MonitorChoice::external:
      return start_external_monitor(chosen_by_user);
    default:
      return nullptr;
  }
}

// In order of how much they see: Open MPI's hooks miss an mremap onto a buffer, which memhooks sees beneath
// them.
std::unique_ptr<Monitor> start_first_that_works() {
  std::string refusals;
  for (const MonitorChoice choice :
       {MonitorChoice::userfaultfd, MonitorChoice::memhooks, MonitorChoice::external}) {
    try {
      std::unique_ptr<Monitor> monitor = start_named(choice, false);
      if (!refusals.empty())
        PINION_WARN(
            "using the {0} memory monitor, which cannot see raw system calls.{1} Set "
            "FI_PINION_MONITOR={0} to accept this silently",
            name_of(choice), refusals);
      return monitor;
    } catch (const Error& error) {
      refusals += std::string(" Not ") + name_of(choice) + ": " + error.what() + ".";
    }
  }
  PINION_WARN(
      "no memory monitor works, so registrations are not cached and large transfers are slower.{} Set "
      "FI_PINION_MONITOR=none to accept this silently",
      refusals);
  return nullptr;
}

}  // namespace

void self_test(Monitor& monitor) {
  for (const Trial& trial : trials) run_trial(monitor, trial);
}

std::unique_ptr<Monitor> start_monitor(MonitorChoice choice) {
  try {
    std::unique_ptr<Monitor> monitor =
        choice == MonitorChoice::automatic ? start_first_that_works() : start_named(choice, true);
    PINION_INFO("memory monitor: {}", name_of(monitor ? monitor->kind() : MonitorChoice::none));
    return monitor;
  } catch (const Error& error) {
    throw Error(
        error.code(),
        std::string("the ") + name_of(choice) +
            " monitor, named by FI_PINION_MONITOR or FI_MR_CACHE_MONITOR, cannot start: " + error.what());
  }
}

}  // namespace pinion
