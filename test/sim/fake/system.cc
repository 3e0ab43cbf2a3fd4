// Replaces base/system.cc, and hides the machine that the simulator runs on.
#include "base/os/system.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <pthread.h>
#include <rdma/fi_errno.h>
#include <sys/resource.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "test/sim/fake/world.h"

namespace pinion {
namespace {

constexpr uint64_t pause_ns = 200 * sim::microsecond_ns;

thread_local int held_mutexes = 0;
std::array<char, 256> crash_note{};
std::array<struct sigaction, NSIG> earlier_actions{};

void show_crash_note(int signal) {
  std::ignore = write(STDERR_FILENO, crash_note.data(), std::strlen(crash_note.data()));
  sigaction(signal, &earlier_actions[signal], nullptr);
  // A fault happens again by itself, with the details that a sanitizer wants.
  if (signal != SIGSEGV) std::ignore = raise(signal);
}

}  // namespace

uint64_t precise_now_ns() noexcept {
  if (!sim::world_exists()) return 0;
  const sim::Exclusive exclusive;
  sim::Process* process = sim::RunAs::current();
  if (process == nullptr) return sim::world().now();
  process->afterlife_ns += process->creep_ns;
  return std::max(sim::world().now(), process->blocked_until_ns) + process->afterlife_ns;
}

uint64_t now_ns() noexcept {
  const uint64_t exact = precise_now_ns();
  return exact - exact % (4 * millisecond_ns);  // as coarse as the real clock
}

void pause_briefly() noexcept {
  const sim::RunAs simulator(nullptr);
  sim::World& world = sim::world();
  if (sim::Process* process = simulator.previous(); process != nullptr && process->dead()) {
    process->afterlife_ns += 100 * millisecond_ns;
    return;
  }
  world.advance(pause_ns);
  if (world.while_paused) world.while_paused();
}

uint64_t random_u64() noexcept {
  const sim::Exclusive exclusive;
  return sim::world_exists() ? sim::world().random.next() : 0;
}

std::string host_name() {
  const sim::Process* process = sim::RunAs::current();
  return process != nullptr ? "node-" + process->node.ip.ip_text() : "simulator";
}

const char* error_text(int code) noexcept { return fi_strerror(code); }

bool sim::holds_mutex() noexcept { return held_mutexes != 0; }

void sim::set_crash_note(const std::string& note) {
  if (crash_note[0] == '\0') {
    struct sigaction action {};
    action.sa_handler = show_crash_note;
    for (const int signal : {SIGSEGV, SIGABRT, SIGFPE, SIGILL, SIGALRM, SIGTERM}) {
      sigaction(signal, &action, &earlier_actions[signal]);
    }
  }
  crash_note = {};
  ("crashed or hung in: " + note + "\n").copy(crash_note.data(), crash_note.size() - 1);
}

}  // namespace pinion

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {

int __real_pthread_mutex_lock(pthread_mutex_t* mutex);
int __real_pthread_mutex_trylock(pthread_mutex_t* mutex);
int __real_pthread_mutex_unlock(pthread_mutex_t* mutex);
long __real_sysconf(int name);
int __real_getrlimit(int resource, rlimit* limit);

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  ++pinion::held_mutexes;
  return __real_pthread_mutex_lock(mutex);
}

int __wrap_pthread_mutex_trylock(pthread_mutex_t* mutex) {
  const int error = __real_pthread_mutex_trylock(mutex);
  if (error == 0) ++pinion::held_mutexes;
  return error;
}

int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
  --pinion::held_mutexes;
  return __real_pthread_mutex_unlock(mutex);
}

// Nothing is really pinned, and a seed must not depend on who runs it.
int __wrap_getrlimit(int resource, rlimit* limit) {
  if (resource != RLIMIT_MEMLOCK) return __real_getrlimit(resource, limit);
  *limit = {RLIM_INFINITY, RLIM_INFINITY};
  return 0;
}

long __wrap_sysconf(int name) {
  if (name == _SC_NPROCESSORS_ONLN) return pinion::sim::world_exists() ? pinion::sim::world().cores : 1;
  if (name != _SC_PHYS_PAGES) return __real_sysconf(name);
  return static_cast<long>(pinion::sim::world().memory_bytes) / __real_sysconf(_SC_PAGESIZE);
}

// The real timer never runs: whoever waits on it looks at the process's alarm.
int __wrap_timerfd_settime(int /*fd*/, int /*flags*/, const itimerspec* value, itimerspec* /*old*/) {
  const auto delay_ns = static_cast<uint64_t>(value->it_value.tv_sec) * pinion::second_ns +
                        static_cast<uint64_t>(value->it_value.tv_nsec);
  pinion::sim::RunAs::current()->alarm_ns =
      delay_ns == 0 ? UINT64_MAX : pinion::sim::world().now() + delay_ns;
  return 0;
}

// The home node's interface, with its link-local address first.
int __wrap_getifaddrs(ifaddrs** first) {
  static const pinion::sim::Node home{.ip = pinion::sim::World::home_ip()};
  static std::array addresses{home.link_local().to_sockaddr(), home.ip.to_sockaddr()};
  static std::array<char, 5> name{"sim0"};
  static std::array<ifaddrs, 2> entries{};
  for (size_t i = 0; i < entries.size(); ++i) {
    entries[i].ifa_name = name.data();
    entries[i].ifa_flags = IFF_UP | IFF_RUNNING;
    entries[i].ifa_addr = reinterpret_cast<sockaddr*>(&addresses[i]);
  }
  entries[0].ifa_next = &entries[1];
  *first = entries.data();
  return 0;
}

void __wrap_freeifaddrs(ifaddrs* /*first*/) {}

int __wrap_socket(int /*domain*/, int /*type*/, int /*protocol*/) {
  if (pinion::sim::world_exists()) pinion::sim::world().violation("the code under test opened a socket");
  errno = EACCES;
  return -1;
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
