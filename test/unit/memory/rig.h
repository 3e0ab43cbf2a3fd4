// Monitors change the whole process, so each test's body runs in a child of its own.
#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <functional>
#include <span>

#include "api/harness/bytes.h"
#include "api/harness/job.h"
#include "api/harness/process.h"
#include "memory/cache/registration_cache.h"
#include "memory/monitor/unmap_log.h"
#include "unit/memory/registrars.h"

namespace pinion::test {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;  // malloc is the sanitizer's own, and makes raw system calls
#else
inline constexpr bool sanitized = false;
#endif

using Span = std::span<uint8_t>;

inline constexpr int read_write = PROT_READ | PROT_WRITE;
inline constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
inline const size_t page = page_bytes();

// Any warning but those in `must_warn` fails the test.
Outcome in_child(const std::function<void()>& body, std::vector<std::string> must_warn = {});
// The same, skipped where io_uring or the monitor is not allowed.
Outcome with_real_pins(MonitorChoice monitor, const std::function<void()>& body,
                       std::vector<std::string> must_warn = {});
// A tenth of `count` under emulation or a sanitizer.
size_t rounds(size_t count);

// A mapping that merges with no other, since a page on each side is closed. It lasts as long as the child.
Span map_apart(size_t bytes);
// Fills a hole without MAP_FIXED, which a monitor would see.
void map_into_hole(Span hole, int flags = anonymous, int fd = -1);
void remap(Span pages);

Settings with_monitor(MonitorChoice monitor);
uint64_t misses(const RegistrationCache& cache, MissReason reason);
MonitorChoice monitor_in_use();

// A cache over real pins.
struct Rig {
  explicit Rig(MonitorChoice choice) : monitor(choice), cache(registrar, with_monitor(choice)) {}

  // Writes new bytes, then transfers in both directions through the cache.
  [[nodiscard]] testing::AssertionResult transfers(Span buffer);
  // What a host program owes the external monitor.
  void announce(Span pages) const;

  MonitorChoice monitor;
  UringRegistrar registrar;
  RegistrationCache cache;
  uint64_t seed = 0;
};

}  // namespace pinion::test
