// The ways in which the self-test replaces pages, and how it sees that they were reported.
#include "memory/monitor/self_test.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <string>

#include "base/error.h"
#include "base/os/system.h"
#include "memory/monitor/syscall_patch.h"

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

constexpr Trial guard_by_system_call{
    "MADV_GUARD_INSTALL", false, [](std::byte* first, size_t page) {
      return call_kernel(
                 {SYS_madvise, {reinterpret_cast<uintptr_t>(first + page), page, madv_guard_install}}) == 0;
    }};

constexpr Trial guards_by_library[] = {
    {"madvise()", false,
     [](std::byte* first, size_t page) { return madvise(first + page, page, madv_guard_install) == 0; }},
    {"syscall()", false,
     [](std::byte* first, size_t page) {
       return syscall(SYS_madvise, first + page, page, long{madv_guard_install}) == 0;
     }},
};

// Hooks publish before the call returns, so they need no monitor to wait for.
void await_events(Monitor* monitor, Range range) noexcept {
  const uint64_t deadline = now_ns() + 5 * second_ns;
  while (monitor != nullptr && !monitor->is_current(range) && now_ns() < deadline) pause_briefly();
}

// A call that the kernel refuses replaces nothing, and so counts as seen.
bool is_seen(const Trial& trial, Monitor* monitor) {
  const size_t page = page_bytes();
  // MAP_NORESERVE keeps it from merging with the program's mappings, which would then be watched too.
  auto* first = static_cast<std::byte*>(map_pages(nullptr, 2 * page, MAP_NORESERVE));
  if (first == MAP_FAILED) throw Error(FI_ENOMEM, "there is no memory for its self-test");
  munlock(first, 2 * page);  // after mlockall, the kernel would refuse to discard the pages
  const Range last = Range::of(first + page, page);
  const bool watched = monitor == nullptr || monitor->watch(last);
  UnmapReader events;
  const bool ran = watched && trial.run(first, page);
  bool seen = !ran;
  await_events(monitor, Range::of(first, page));
  events.drain([&](UnmapEvent event) { seen = seen || event.range.overlaps(last); });
  munmap(first, ran && trial.unmaps ? page : 2 * page);
  // Until this unmap is published too, the next mapping at the address would pass for watched.
  await_events(monitor, Range::of(first, page));
  if (!watched) throw Error(FI_EOPNOTSUPP, "it cannot watch plain memory; is /proc mounted?");
  return seen;
}

}  // namespace

void self_test(Monitor& monitor) {
  for (const Trial& trial : trials)
    if (!is_seen(trial, &monitor) || monitor.stopped())
      throw Error(FI_EOPNOTSUPP, std::string("in its self-test it did not see ") + trial.name);
}

bool kernel_reports_guard_pages(Monitor& monitor) { return is_seen(guard_by_system_call, &monitor); }

void test_guard_page_hooks() {
  for (const Trial& trial : guards_by_library)
    if (!is_seen(trial, nullptr)) throw Error(FI_EOPNOTSUPP, std::string("no hook sees ") + trial.name);
}

}  // namespace pinion
