// The userfaultfd monitor. The kernel reports unmaps of registered mappings, and holds the unmapping thread
// until the report is read. Mappings are registered for write protection and never protected, so no page
// fault comes our way.
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <cerrno>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/os/compat.h"
#include "base/os/system.h"
#include "base/os/thread.h"
#include "memory/monitor/guard_page_hooks.h"
#include "memory/monitor/monitor.h"
#include "memory/monitor/self_test.h"
#include "memory/monitor/syscall_hook.h"
#include "memory/monitor/syscall_patch.h"
#include "memory/monitor/tripwire.h"
#include "memory/monitor/waiting_calls.h"
#include "observe/log.h"

namespace pinion {
namespace {

// How long a lookup waits for another thread's unmap before it does without the cache.
constexpr int waiting_yields = 8;
constexpr int waiting_pauses = 8;
constexpr size_t watches_between_counts = 1024;
constexpr const char* newer_kernel = "it needs Linux 5.15, or a kernel with its changes to userfaultfd";

[[noreturn]] void fail(const char* call, int error, const char* cure) {
  throw Error(error, std::string(call) + " failed (" + error_text(error) + "); " + cure);
}

// A seccomp profile or a sysctl may deny the system call to a process that has been given the device.
int create_userfaultfd() {
  constexpr int flags = O_CLOEXEC | O_NONBLOCK;
  long fd = syscall(SYS_userfaultfd, flags | UFFD_USER_MODE_ONLY);
  if (fd < 0 && errno == EINVAL) fd = syscall(SYS_userfaultfd, flags);
  if (fd >= 0) return static_cast<int>(fd);
  const int error = errno;
  const Uncancellable uncancellable;
  if (const FileDescriptor device{open("/dev/userfaultfd", O_RDWR | O_CLOEXEC)})
    fd = ioctl(device.get(), USERFAULTFD_IOC_NEW, flags | UFFD_USER_MODE_ONLY);
  if (fd >= 0) return static_cast<int>(fd);
  fail("the userfaultfd system call", error,
       "allow it in the container's seccomp profile or the unit's SystemCallFilter, or give access to "
       "/dev/userfaultfd");
}

FileDescriptor open_userfaultfd() {
  FileDescriptor file(create_userfaultfd());
  uffdio_api api{.api = UFFD_API,
                 .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
  if (ioctl(file.get(), UFFDIO_API, &api) != 0) fail("UFFDIO_API", errno, newer_kernel);
  if ((api.features & UFFD_FEATURE_PAGEFAULT_FLAG_WP) == 0)
    throw Error(FI_EOPNOTSUPP, "this kernel's userfaultfd has no write-protect mode; use one that has");
  return file;
}

class UserfaultfdMonitor final : public Monitor {
 public:
  UserfaultfdMonitor();
  ~UserfaultfdMonitor() override;
  bool is_current(Range range) noexcept override;
  bool prepare_for_tripwires() noexcept override;
  void abandon() noexcept override;
  void hook_guard_pages(bool required);

 private:
  enum class Probe : uint8_t { registered, unregistered, changing, broken };

  Range watch_mapping(const Mapping& mapping, Range pages) noexcept override;

  [[nodiscard]] Probe probe(Range pages) const noexcept;
  [[nodiscard]] Probe probe_across_mappings(Range pages) const noexcept;
  [[nodiscard]] Probe probe_once_quiet(Range pages) noexcept;
  [[nodiscard]] bool register_range(Range range) const noexcept;
  bool unregister_range(Range range) const noexcept;
  [[nodiscard]] bool has_room_for_mappings() noexcept;
  void test_probe();
  [[nodiscard]] bool counts_unread_events(Range from, Range to);
  [[nodiscard]] bool guard_page_hooks_work() noexcept;
  void unregister_all() noexcept;
  void read_events(bool is_own_thread) noexcept;
  void run() noexcept;

  FileDescriptor userfaultfd_ = open_userfaultfd();
  FileDescriptor stop_{eventfd(0, EFD_CLOEXEC)};
  std::atomic<bool> stopping_{false};  // orders our last use of `userfaultfd_` before the thread closes it
  pthread_t thread_{};
  // Reading an event releases the unmapping thread, so from before the read until the event is published
  // the log cannot be trusted.
  std::atomic<int> readers_{0};
  size_t watches_ = 0;
  bool room_for_mappings_ = true;
  std::optional<bool> shmat_is_hooked_;             // under monitor_setup_mutex
  std::optional<GuardPageHooks> guard_page_hooks_;  // only on kernels that need them
};

UserfaultfdMonitor::UserfaultfdMonitor() : Monitor(MonitorChoice::userfaultfd) {
  if (!stop_) fail("eventfd", errno, "raise ulimit -n");
  test_probe();
  thread_ = start_thread<&UserfaultfdMonitor::run>("pinion-unmaps", *this);
}

UserfaultfdMonitor::~UserfaultfdMonitor() {
  unregister_all();
  stopping_.store(true);
  eventfd_write(stop_.get(), 1);
  pthread_join(thread_, nullptr);
}

void UserfaultfdMonitor::abandon() noexcept {
  userfaultfd_.reset();
  stop_.reset();
}

// UFFDIO_CONTINUE can do nothing to anonymous memory, and its way of failing answers two questions in one
// constant-time call. Is an event unread? The kernel frees an address before it queues the event, so another
// thread may be reusing it already. Is the range still registered? shmat with SHM_REMAP sends no event.
UserfaultfdMonitor::Probe UserfaultfdMonitor::probe(Range pages) const noexcept {
  uffdio_continue request{.range = {pages.start, pages.size()}, .mode = UFFDIO_CONTINUE_MODE_DONTWAKE};
  if (ioctl(userfaultfd_.get(), UFFDIO_CONTINUE, &request) == 0) return Probe::unregistered;
  switch (errno) {
    case EINVAL:
    case EFAULT:  // huge pages
      return Probe::registered;
    case EAGAIN:
    case ENOMEM:
      return Probe::changing;
    case EBADF:
    case ENOTTY:
      return Probe::broken;
    default:
      return Probe::unregistered;
  }
}

// The kernel also says "unregistered" of a range that spans two registered mappings.
// NOLINTNEXTLINE(misc-no-recursion): halves the range each time
UserfaultfdMonitor::Probe UserfaultfdMonitor::probe_across_mappings(Range pages) const noexcept {
  const Probe whole = probe(pages);
  if (whole != Probe::unregistered || pages.size() == page_bytes()) return whole;
  const Range low = pages.prefix(pages.size() / 2).whole_pages();
  const Probe first = probe_across_mappings(low);
  return first == Probe::registered ? probe_across_mappings({low.end, pages.end}) : first;
}

UserfaultfdMonitor::Probe UserfaultfdMonitor::probe_once_quiet(Range pages) noexcept {
  for (int attempt = 0; attempt < waiting_yields + waiting_pauses; ++attempt) {
    const Probe state = probe_across_mappings(pages);
    if (state != Probe::changing && readers_.load() == 0) return state;
    read_events(false);  // our thread may be starved
    if (attempt < waiting_yields) {
      sched_yield();
    } else {
      pause_briefly();
    }
  }
  return Probe::changing;
}

bool UserfaultfdMonitor::is_current(Range range) noexcept {
  if (!guard_page_hooks_work()) return false;
  const Range pages = range.whole_pages();
  const Probe state = probe_once_quiet(pages);
  if (state == Probe::unregistered) publish_unmap({pages});
  if (state == Probe::broken) stop("the program closed its file descriptor");
  return state != Probe::changing;
}

bool UserfaultfdMonitor::register_range(Range range) const noexcept {
  uffdio_register request{.range = {range.start, range.size()}, .mode = UFFDIO_REGISTER_MODE_WP};
  return ioctl(userfaultfd_.get(), UFFDIO_REGISTER, &request) == 0;
}

bool UserfaultfdMonitor::unregister_range(Range range) const noexcept {
  uffdio_range request{range.start, range.size()};
  return ioctl(userfaultfd_.get(), UFFDIO_UNREGISTER, &request) == 0;
}

// Always the whole mapping: a split would make the program's own mremap of it fail.
Range UserfaultfdMonitor::watch_mapping(const Mapping& mapping, Range pages) noexcept {
  Range range = mapping.range;
  const Probe state = probe_once_quiet(range.prefix(page_bytes()));
  if (state != Probe::registered) {
    if (!has_room_for_mappings()) return {};
    // The heap's last page stays unregistered, so that the heap's growth can merge with it. Otherwise each
    // growth would be a mapping of its own.
    if (mapping.heap && pages.end < range.end && state == Probe::unregistered) range.end -= page_bytes();
    // A region cached here belongs to an earlier mapping, which the probe cannot tell once this is
    // registered.
    publish_unmap({range, true});
  }
  if (register_range(range)) return range;
  if (errno == EBUSY)
    PINION_WARN("another userfaultfd in this process owns the memory at {}, so it is registered uncached",
                range.address());
  return {};
}

// A registered mapping no longer merges with new neighbours, so watching uses up vm.max_map_count.
bool UserfaultfdMonitor::has_room_for_mappings() noexcept {
  if (++watches_ % watches_between_counts == 0) {
    const size_t count = count_mappings();
    room_for_mappings_ = count < max_mappings() / 2;
    if (!room_for_mappings_)
      PINION_WARN(
          "the process has {} mappings, over half of vm.max_map_count, so new ones are registered "
          "uncached. Raise it with sysctl",
          count);
  }
  return room_for_mappings_;
}

// Distributions backport, so the kernel's version says little. This runs before the reading thread does, so
// the pages are unregistered before they are unmapped.
void UserfaultfdMonitor::test_probe() {
  const size_t page = page_bytes();
  void* pages = mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail("mmap", errno, "the process is out of memory");
  const Range first = Range::of(pages, page);
  const Range second = Range::of(first.end, page);
  const bool works = probe(first) == Probe::unregistered && register_range(first) &&
                     probe(first) == Probe::registered && counts_unread_events(first, second) &&
                     unregister_range(second);
  if (!works) userfaultfd_.reset();
  munmap(second.address(), page);
  if (!works) throw Error(FI_EOPNOTSUPP, std::string("userfaultfd failed its test; ") + newer_kernel);
}

// Older kernels keep a flag where later ones count unread events, so one unmap can hide another. Moving a
// mapping makes two events, and the probe must say "changing" for as long as either is unread. This consumes
// the mapping at `from`.
bool UserfaultfdMonitor::counts_unread_events(Range from, Range to) {
  struct Move {
    void run() noexcept {
      call_kernel(call);
      done.store(true);
    }
    SystemCall call;
    std::atomic<bool> done{false};
  } move{{SYS_mremap, {from.start, from.size(), to.size(), MREMAP_MAYMOVE | MREMAP_FIXED, to.start}}};
  const Uncancellable uncancellable;
  const pthread_t mover = start_thread<&Move::run>("pinion-test", move);
  int events = 0;
  int counted = 0;
  while (!move.done.load()) {
    pollfd file{userfaultfd_.get(), POLLIN, 0};
    if (poll(&file, 1, 1) <= 0) continue;
    counted += probe(to) == Probe::changing ? 1 : 0;
    uffd_msg message{};
    events += read(file.fd, &message, sizeof message) > 0 ? 1 : 0;
  }
  pthread_join(mover, nullptr);
  return events >= 2 && counted == events;
}

void UserfaultfdMonitor::hook_guard_pages(bool required) try {
  guard_page_hooks_.emplace();
} catch (const Error& error) {
  const std::string why =
      std::string("userfaultfd does not report MADV_GUARD_INSTALL, and it cannot be hooked: ") + error.what();
  if (required)
    throw Error(error.code(),
                why + "; set FI_PINION_MONITOR=userfaultfd if the program does not use it on buffers");
  PINION_INFO("{}", why);
}

// shmat with SHM_REMAP sends no event. A lookup finds it out afterwards, but a peer's adapter makes no
// lookup.
bool UserfaultfdMonitor::prepare_for_tripwires() noexcept {
  const std::lock_guard lock(monitor_setup_mutex);
  if (shmat_is_hooked_) return *shmat_is_hooked_;
  try {
    divert_memory_calls(Diverted::without_events, publish_and_call);
    shmat_is_hooked_ = true;
  } catch (const std::exception& error) {
    PINION_INFO("RMA to regions without FI_MR_ALLOCATED goes as packets, since shmat cannot be hooked: {}",
                error.what());
    shmat_is_hooked_ = false;
  }
  return *shmat_is_hooked_;
}

bool UserfaultfdMonitor::guard_page_hooks_work() noexcept try {
  return !guard_page_hooks_ || guard_page_hooks_->check();
} catch (const std::exception&) {
  stop("another library has rewritten madvise() in a way that hides MADV_GUARD_INSTALL");
  return false;
}

// Closing the descriptor is not enough: a child made by a raw clone may hold a copy, and then an unmap would
// wait for a reader for ever. Unregistering would also take a mapping from another userfaultfd, so each is
// first registered again, which succeeds only for our own.
void UserfaultfdMonitor::unregister_all() noexcept {
  MappingReader reader;
  for (uintptr_t next = 0; const std::optional<Mapping> mapping = reader.at_or_after(next);) {
    const Range range = mapping->range;
    next = range.end;
    if (!mapping->private_anonymous) continue;
    const Probe state = probe(range.prefix(page_bytes()));
    if (state == Probe::broken) return;
    if (state != Probe::unregistered && register_range(range)) unregister_range(range);
  }
}

void UserfaultfdMonitor::read_events(bool is_own_thread) noexcept {
  std::array<uffd_msg, 16> messages;
  readers_.fetch_add(1);
  size_t wanted = messages.size();
  if (Tripwire::any_is_armed()) {
    // Only the oldest event is sure to have waited since before the look, and only if nobody else reads.
    wanted = is_own_thread ? 1 : 0;
    if (is_own_thread) {
      sched_yield();  // /proc sleeps for a tick if the unmapping thread has yet to leave this core
      publish_waiting_calls();
      Tripwire::await_trips();
    }
  }
  // Not read(), which is a cancellation point.
  const long bytes =
      wanted != 0 ? syscall(SYS_read, userfaultfd_.get(), messages.data(), wanted * sizeof(uffd_msg)) : 0;
  for (size_t i = 0; bytes > 0 && i < static_cast<size_t>(bytes) / sizeof(uffd_msg); ++i) {
    const uffd_msg& message = messages[i];
    if (message.event == UFFD_EVENT_REMAP) {
      publish_unmap({Range::of(message.arg.remap.from, message.arg.remap.len)});
      publish_unmap({Range::of(message.arg.remap.to, message.arg.remap.len)});
    } else if (message.event == UFFD_EVENT_UNMAP || message.event == UFFD_EVENT_REMOVE) {
      publish_unmap({{message.arg.remove.start, message.arg.remove.end}, message.event == UFFD_EVENT_REMOVE});
    }
  }
  readers_.fetch_sub(1);
}

void UserfaultfdMonitor::run() noexcept {
  std::array<pollfd, 2> files{{{userfaultfd_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
  while (!stopping_.load()) {
    if (poll(files.data(), files.size(), -1) <= 0) continue;
    if ((files[0].revents & ~POLLIN) != 0) return;          // the program closed the userfaultfd
    if (files[1].revents != 0 && !stopping_.load()) break;  // or the eventfd
    read_events(true);
  }
  // Closed here: an exiting thread discards its stack, and would wait for ever for that event to be read.
  userfaultfd_.reset();
}

}  // namespace

std::unique_ptr<Monitor> start_userfaultfd_monitor(bool named) {
  auto monitor = std::make_unique<UserfaultfdMonitor>();
  self_test(*monitor);
  if (!kernel_reports_guard_pages(*monitor)) monitor->hook_guard_pages(!named);
  return monitor;
}

}  // namespace pinion
