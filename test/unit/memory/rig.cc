#include "unit/memory/rig.h"

#include <sys/syscall.h>

#include "memory/monitor/machine_code.h"

namespace pinion::test {
namespace {

// Asks the kernel and not the monitor, so that a broken monitor fails its tests instead of skipping them.
const char* why_not_allowed(MonitorChoice monitor) {
  constexpr int user_mode_only = 1;
  if (!UringRegistrar::available()) return "io_uring with sparse buffers is not available";
  if (monitor == MonitorChoice::userfaultfd &&
      !FileDescriptor(static_cast<int>(syscall(SYS_userfaultfd, user_mode_only))))
    return "userfaultfd is not allowed";
#ifndef PINION_PATCHES_CODE
  if (monitor == MonitorChoice::memhooks) return "memhooks needs x86-64 or aarch64";
#endif
  return nullptr;
}

}  // namespace

Outcome in_child(const std::function<void()>& body, std::vector<std::string> must_warn) {
  return run_processes({.ranks = 1, .must_warn = std::move(must_warn), .deadline_s = 120},
                       [&](Process&) { body(); });
}

Outcome with_real_pins(MonitorChoice monitor, const std::function<void()>& body,
                       std::vector<std::string> must_warn) {
  return in_child(
      [&] {
#ifdef __SANITIZE_THREAD__
        if (monitor == MonitorChoice::memhooks) {
          GTEST_SKIP()
              << "an ending thread runs the hook after ThreadSanitizer has freed that thread's state";
        }
#endif
        if (const char* reason = why_not_allowed(monitor)) GTEST_SKIP() << reason;
        body();
      },
      std::move(must_warn));
}

size_t rounds(size_t count) { return over_verbs() || sanitized ? count / 10 : count; }

Span map_apart(size_t bytes) {
  auto* outer =
      static_cast<uint8_t*>(mmap(nullptr, bytes + 2 * page, PROT_NONE, anonymous | MAP_NORESERVE, -1, 0));
  if (outer == MAP_FAILED) abandon("mmap failed");
  must(mprotect(outer + page, bytes, read_write));
  return {outer + page, bytes};
}

void map_into_hole(Span hole, int flags, int fd) {
  if (mmap(hole.data(), hole.size(), read_write, flags | MAP_FIXED_NOREPLACE, fd, 0) != hole.data())
    abandon("the address was taken");
}

void remap(Span pages) {
  must(munmap(pages.data(), pages.size()));
  map_into_hole(pages, anonymous | MAP_NORESERVE);
}

Settings with_monitor(MonitorChoice monitor) {
  Settings settings;
  settings.monitor = monitor;
  return settings;
}

uint64_t misses(const RegistrationCache& cache, MissReason reason) {
  return cache.stats().misses[static_cast<size_t>(reason)].get();
}

MonitorChoice monitor_in_use() { return static_cast<MonitorChoice>(pin_stats().monitor.get()); }

testing::AssertionResult Rig::transfers(Span buffer) {
  fill(buffer, ++seed);
  Pin pin;
  if (const int error = cache.acquire(buffer.data(), buffer.size(), Access::local_write, pin))
    return testing::AssertionFailure() << "acquire gave " << error;
  Bytes wire(buffer.size());
  registrar.send(pin.keys(), buffer.data(), wire);
  if (!holds(wire, seed)) return holds(wire, seed) << " in what was sent";
  fill(wire, ++seed);
  registrar.receive(pin.keys(), buffer.data(), wire);
  return holds(buffer, seed) << " in what was received";
}

void Rig::announce(Span pages) const {
  if (monitor == MonitorChoice::external) report_unmap(pages.data(), pages.size());
}

}  // namespace pinion::test
