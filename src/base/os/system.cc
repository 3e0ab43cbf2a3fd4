#include "base/os/system.h"

#include <rdma/fi_errno.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <ctime>

#include "base/os/cancel_state.h"

namespace pinion {
namespace {

uint64_t read_clock_ns(clockid_t clock) noexcept {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<uint64_t>(time.tv_sec) * second_ns + static_cast<uint64_t>(time.tv_nsec);
}

}  // namespace

uint64_t now_ns() noexcept { return read_clock_ns(CLOCK_MONOTONIC_COARSE); }
uint64_t precise_now_ns() noexcept { return read_clock_ns(CLOCK_MONOTONIC); }

void pause_briefly() noexcept {
  const timespec pause{0, 50'000};
  const Uncancellable uncancellable;
  nanosleep(&pause, nullptr);
}

uint64_t random_u64() noexcept {
  uint64_t value = 0;
  const Uncancellable uncancellable;
  if (getrandom(&value, sizeof value, GRND_NONBLOCK) == sizeof value) return value;
  // Early boot or a seccomp filter. Callers need values that differ, not secrets.
  return (read_clock_ns(CLOCK_REALTIME) ^ (static_cast<uint64_t>(getpid()) << 40)) * 0x9e3779b97f4a7c15;
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown host";
}

const char* error_text(int code) noexcept { return fi_strerror(code); }

}  // namespace pinion
