// The kernel reports unmaps of registered mappings, and holds the unmapping thread until the report is read.
// Mappings are registered for write protection and never protected, so no page fault comes our way.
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
#include <string>

#include "base/error.h"
#include "base/os/system.h"
#include "base/os/thread.h"
#include "memory/monitor/monitor.h"
#include "observe/log.h"

namespace pinion {
namespace {

// How long a lookup waits for another thread's unmap before it goes round the cache.
constexpr int settle_yields = 8;
constexpr int settle_pauses = 8;
constexpr size_t arms_between_counts = 1024;
constexpr uint64_t feature_of_linux_5_18 = uint64_t{1} << 11;  // UFFD_FEATURE_EXACT_ADDRESS

[[noreturn]] void fail(const char* call, int error, const char* cure) {
  throw Error(error, std::string(call) + " failed (" + error_text(error) + "); " + cure);
}

FileDescriptor open_userfaultfd() {
  constexpr int flags = O_CLOEXEC | O_NONBLOCK;
  long fd = syscall(SYS_userfaultfd, flags | UFFD_USER_MODE_ONLY);
  if (fd < 0 && errno == EINVAL) fd = syscall(SYS_userfaultfd, flags);
  if (fd < 0)
    fail("the userfaultfd system call", errno,
         "allow it in the container's seccomp profile or the unit's SystemCallFilter");
  FileDescriptor file(static_cast<int>(fd));
  uffdio_api api{.api = UFFD_API,
                 .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP};
  if (ioctl(file.get(), UFFDIO_API, &api) != 0) fail("UFFDIO_API", errno, "it needs Linux 5.15 or later");
  // Older kernels keep a flag where later ones count unread events, so two unmaps at once can hide one.
  if ((api.features & feature_of_linux_5_18) == 0 && !kernel_is_at_least(5, 15))
    throw Error(FI_EOPNOTSUPP, "it needs Linux 5.15 or later");
  if ((api.features & UFFD_FEATURE_PAGEFAULT_FLAG_WP) == 0)
    throw Error(FI_EOPNOTSUPP, "this kernel's userfaultfd has no write-protect mode");
  return file;
}

class UserfaultfdMonitor final : public Monitor {
 public:
  UserfaultfdMonitor();
  ~UserfaultfdMonitor() override;
  void abandon() noexcept override;

 private:
  enum class Probe : uint8_t { registered, unregistered, changing, broken };

  Range arm(const Mapping& mapping, Range pages) noexcept override;
  bool catch_up(Range range) noexcept override;

  [[nodiscard]] Probe probe(Range pages) const noexcept;
  [[nodiscard]] Probe probe_across_mappings(Range pages) const noexcept;
  [[nodiscard]] Probe settle(Range pages) noexcept;
  [[nodiscard]] bool register_range(Range range) const noexcept;
  [[nodiscard]] bool has_room_for_mappings() noexcept;
  void check_probe();
  void unregister_all() noexcept;
  void read_events() noexcept;
  void run() noexcept;

  FileDescriptor faults_ = open_userfaultfd();
  FileDescriptor stop_{eventfd(0, EFD_CLOEXEC)};
  std::atomic<bool> stopping_{false};  // orders our last use of `faults_` before the thread closes it
  pthread_t thread_{};
  // Reading an event releases the unmapping thread, so from before the read until the event is published
  // the log cannot be trusted.
  std::atomic<int> readers_{0};
  size_t arms_ = 0;
  bool room_for_mappings_ = true;
};

UserfaultfdMonitor::UserfaultfdMonitor() : Monitor(MonitorChoice::userfaultfd, true) {
  if (!stop_) fail("eventfd", errno, "raise ulimit -n");
  check_probe();
  thread_ = start_thread<&UserfaultfdMonitor::run>("pinion-unmaps", *this);
}

UserfaultfdMonitor::~UserfaultfdMonitor() {
  unregister_all();
  stopping_.store(true);
  eventfd_write(stop_.get(), 1);
  pthread_join(thread_, nullptr);
}

void UserfaultfdMonitor::abandon() noexcept {
  faults_.reset();
  stop_.reset();
}

// UFFDIO_CONTINUE can do nothing to anonymous memory, and its way of failing answers two questions in one
// constant-time call. Is an event unread? The kernel frees an address before it queues the event, so another
// thread may be reusing it already. Is the range still registered? shmat with SHM_REMAP sends no event.
UserfaultfdMonitor::Probe UserfaultfdMonitor::probe(Range pages) const noexcept {
  uffdio_continue request{.range = {pages.start, pages.size()}, .mode = UFFDIO_CONTINUE_MODE_DONTWAKE};
  if (ioctl(faults_.get(), UFFDIO_CONTINUE, &request) == 0) return Probe::unregistered;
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

UserfaultfdMonitor::Probe UserfaultfdMonitor::settle(Range pages) noexcept {
  for (int attempt = 0; attempt < settle_yields + settle_pauses; ++attempt) {
    const Probe state = probe_across_mappings(pages);
    if (state != Probe::changing && readers_.load() == 0) return state;
    read_events();  // our thread may be starved
    if (attempt < settle_yields) {
      sched_yield();
    } else {
      pause_briefly();
    }
  }
  return Probe::changing;
}

bool UserfaultfdMonitor::catch_up(Range range) noexcept {
  const Range pages = range.whole_pages();
  const Probe state = settle(pages);
  if (state == Probe::unregistered) publish_unmap({pages});
  if (state == Probe::broken) go_deaf("the program closed its file descriptor");
  return state != Probe::changing;
}

bool UserfaultfdMonitor::register_range(Range range) const noexcept {
  uffdio_register request{.range = {range.start, range.size()}, .mode = UFFDIO_REGISTER_MODE_WP};
  return ioctl(faults_.get(), UFFDIO_REGISTER, &request) == 0;
}

// Always the whole mapping: a split would make the program's own mremap of it fail.
Range UserfaultfdMonitor::arm(const Mapping& mapping, Range pages) noexcept {
  Range range = mapping.range;
  const Probe state = settle(range.prefix(page_bytes()));
  if (state != Probe::registered) {
    if (!has_room_for_mappings()) return {};
    // Except for the heap's last page. Without it to join, each growth would stay a mapping of its own.
    if (mapping.heap && pages.end < range.end && state == Probe::unregistered) range.end -= page_bytes();
    // Whatever is cached here predates the mapping, and the probe is about to stop saying so.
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
  if (++arms_ % arms_between_counts == 0) {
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

// Runs before the thread does, so the page is unregistered before it is unmapped.
void UserfaultfdMonitor::check_probe() {
  void* page = mmap(nullptr, page_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) fail("mmap", errno, "the process is out of memory");
  const Range range = Range::of(page, page_bytes());
  const bool works =
      probe(range) == Probe::unregistered && register_range(range) && probe(range) == Probe::registered;
  uffdio_range request{range.start, range.size()};
  const bool unregistered = ioctl(faults_.get(), UFFDIO_UNREGISTER, &request) == 0;
  if (!works || !unregistered) faults_.reset();
  munmap(page, range.size());
  if (!faults_) throw Error(FI_EOPNOTSUPP, "this kernel cannot tell which memory is being watched");
}

// Closing the descriptor is not enough: a child made by a raw clone may hold a copy, and then an unmap would
// wait for a reader for ever. Registering first proves that a mapping is ours, which unregistering ignores.
void UserfaultfdMonitor::unregister_all() noexcept {
  MappingReader reader;
  for (uintptr_t next = 0; const std::optional<Mapping> mapping = reader.at_or_after(next);) {
    const Range range = mapping->range;
    next = range.end;
    if (!mapping->private_anonymous) continue;
    const Probe state = probe(range.prefix(page_bytes()));
    uffdio_range request{range.start, range.size()};
    if (state == Probe::broken) return;
    if (state != Probe::unregistered && register_range(range))
      ioctl(faults_.get(), UFFDIO_UNREGISTER, &request);
  }
}

void UserfaultfdMonitor::read_events() noexcept {
  std::array<uffd_msg, 16> messages;
  readers_.fetch_add(1);
  // Not read(), which is a cancellation point.
  const long bytes = syscall(SYS_read, faults_.get(), messages.data(), sizeof messages);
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
  std::array<pollfd, 2> files{{{faults_.get(), POLLIN, 0}, {stop_.get(), POLLIN, 0}}};
  while (!stopping_.load()) {
    if (poll(files.data(), files.size(), -1) <= 0) continue;
    if ((files[0].revents & ~POLLIN) != 0) return;          // the program closed it
    if (files[1].revents != 0 && !stopping_.load()) break;  // or the other one
    read_events();
  }
  // A thread that exits discards its stack, which nobody would be left to hear.
  faults_.reset();
}

}  // namespace

std::unique_ptr<Monitor> start_userfaultfd_monitor() {
  auto monitor = std::make_unique<UserfaultfdMonitor>();
  self_test(*monitor);
  return monitor;
}

}  // namespace pinion
