#include "observe/trace.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <ctime>
#include <mutex>
#include <tuple>
#include <vector>

#include "base/enum_name.h"
#include "base/error.h"
#include "base/os/kept_file.h"
#include "base/os/system.h"
#include "observe/log.h"
#include "observe/trace_format.h"

namespace pinion {

constinit std::atomic<bool> tracing{false};

namespace {

// Powers of two.
constexpr uint64_t max_records = uint64_t{1} << 19;
constexpr uint64_t min_records = uint64_t{1} << 10;

struct Ring {
  TraceHeader* header;
  uint64_t capacity;  // the header's copy can be changed from outside
};

// Guards starting and finishing.
constinit std::mutex trace_mutex;
// Never freed: a thread may be inside record_trace at any time.
constinit std::atomic<const Ring*> current_ring{nullptr};
constinit KeptFile trace_file;

constexpr uint64_t file_bytes(uint64_t records) noexcept {
  return sizeof(TraceHeader) + records * sizeof(TraceRecord);
}

// now_ns() is too coarse for a timeline. These times steer nothing, so the simulator need not own them.
uint64_t precise_ns(clockid_t clock) noexcept {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<uint64_t>(time.tv_sec) * second_ns + static_cast<uint64_t>(time.tv_nsec);
}

[[noreturn]] void refuse(int code, const std::string& path, const std::string& reason) {
  throw Error(code, "FI_PINION_TRACE: cannot write " + path + ": " + reason);
}

std::string expand(const std::string& pattern) {
  std::string path;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '%') {
      path += pattern[i];
    } else if (pattern[++i] == 'h') {
      std::string host = host_name();
      std::ranges::replace(host, '/', '_');
      path += host;
    } else if (pattern[i] == 'p') {
      path += std::to_string(getpid());
    } else if (pattern[i] == '%') {
      path += '%';
    } else {
      refuse(FI_EINVAL, pattern, "after % only h (host), p (process id) and % are accepted");
    }
  }
  return path;
}

// Empty if a running process may be writing to the file.
FileDescriptor claim(const std::string& path) {
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC,
                           S_IRUSR | S_IWUSR));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) {
    const int error = errno;
    refuse(error, path, error == ELOOP ? "it is a symbolic link" : error_text(error));
  }
  if (!S_ISREG(status.st_mode)) refuse(FI_EINVAL, path, "it is not a regular file");
  if (status.st_uid != geteuid()) refuse(FI_EACCES, path, "it belongs to another user");
  if (status.st_nlink > 1) refuse(FI_EACCES, path, "it has other hard links");
  // Where the file system has no locks, only an empty file is known to be unused.
  if (flock(file.get(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || status.st_size > 0)) return {};
  std::array<char, trace_magic.size()> magic{};
  if (pread(file.get(), magic.data(), magic.size(), 0) != 0 && magic != trace_magic) {
    refuse(EEXIST, path, "it exists and is not a Pinion trace, so it was left alone");
  }
  return file;
}

// A store to a mapped hole on a full disk raises SIGBUS, so every block is written first. Returns how
// many records fit.
uint64_t reserve(int fd, const std::string& path) {
  const uint64_t wanted = std::min(file_bytes(max_records), file_size_limit_bytes());
  std::vector<char> block(size_t{256} << 10);
  std::ranges::copy(trace_magic, block.begin());
  uint64_t written = 0;
  int error = EFBIG;
  while (written < wanted) {
    const ssize_t count = pwrite(fd, block.data(), std::min<uint64_t>(block.size(), wanted - written),
                                 static_cast<off_t>(written));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      error = errno;
      break;
    }
    written += static_cast<uint64_t>(count);
    std::fill_n(block.begin(), trace_magic.size(), 0);
  }
  if (written < file_bytes(min_records)) {
    std::ignore = ftruncate(fd, 0);
    refuse(error, path, error_text(error));
  }
  const uint64_t records = std::bit_floor((written - sizeof(TraceHeader)) / sizeof(TraceRecord));
  if (ftruncate(fd, static_cast<off_t>(file_bytes(records))) != 0) refuse(errno, path, error_text(errno));
  if (records < max_records) {
    PINION_WARN("the trace {} will keep only the last {} events: {}", path, records, error_text(error));
  }
  return records;
}

// Cuts the ring loose from its file. Threads that are still recording go on into private memory.
bool detach(const Ring& ring) noexcept {
  tracing.store(false, std::memory_order_relaxed);
  // The kernel swaps the pages atomically. ThreadSanitizer would take mmap() for a write to all of them.
  return syscall(SYS_mmap, ring.header, file_bytes(ring.capacity), long{PROT_READ | PROT_WRITE},
                 long{MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE}, -1L, 0L) != -1;
}

void leave_parent() noexcept {
  if (tracing.load(std::memory_order_relaxed)) {
    detach(*current_ring.load(std::memory_order_relaxed));
    trace_file.take();
  }
  new (&trace_mutex) std::mutex;  // its holder may not have come through the fork
}

// Registered at load so that it runs before every other fork handler of ours, which may record events.
[[gnu::constructor]] void watch_forks() noexcept { pthread_atfork(nullptr, nullptr, leave_parent); }

}  // namespace

void start_trace(const std::string& path) {
  const std::scoped_lock lock(trace_mutex);
  if (tracing.load(std::memory_order_relaxed)) return;
  std::string name = expand(path);
  FileDescriptor file = claim(name);
  if (!file) {
    name += expand(".%h.%p");
    PINION_WARN(
        "another process writes to FI_PINION_TRACE={}, so this one uses {}; put %h and %p in the path", path,
        name);
    file = claim(name);
    if (!file) refuse(FI_EBUSY, name, "another process is writing to it");
  }
  const uint64_t capacity = reserve(file.get(), name);
  void* mapping = mmap(nullptr, file_bytes(capacity), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) refuse(errno, name, error_text(errno));
  auto* header = new (mapping) TraceHeader{.magic = trace_magic,
                                           .version = trace_version,
                                           .pid = static_cast<uint32_t>(getpid()),
                                           .capacity = capacity,
                                           .start_ns = precise_ns(CLOCK_MONOTONIC),
                                           .start_unix_ns = precise_ns(CLOCK_REALTIME)};
  host_name().copy(header->host.data(), header->host.size() - 1);
  current_ring.store(new Ring{header, capacity}, std::memory_order_release);
  trace_file.keep(std::move(file));
  tracing.store(true, std::memory_order_release);
}

[[gnu::destructor]] void finish_trace() noexcept {
  const std::scoped_lock lock(trace_mutex);
  if (!tracing.exchange(false, std::memory_order_relaxed)) return;
  const Ring& ring = *current_ring.load(std::memory_order_relaxed);
  const FileDescriptor file = trace_file.take();
  ring.header->finished = 1;
  TraceHeader last{};
  if (detach(ring) && pread(file.get(), &last, sizeof last, 0) == sizeof last &&
      last.events < ring.capacity) {
    std::ignore = ftruncate(file.get(), static_cast<off_t>(file_bytes(last.events)));
  }
}

void record_trace(TraceEvent event, uint64_t subject, uint64_t amount, uint16_t detail) noexcept {
  const Ring* ring = current_ring.load(std::memory_order_acquire);
  if (ring == nullptr) return;
  const uint64_t number = std::atomic_ref(ring->header->events).fetch_add(1, std::memory_order_relaxed);
  TraceRecord& record = reinterpret_cast<TraceRecord*>(ring->header + 1)[number & (ring->capacity - 1)];
  std::atomic_ref(record.stamp).exchange(0, std::memory_order_acquire);
  record.time_ns = precise_ns(CLOCK_MONOTONIC);
  record.subject = subject;
  record.amount = amount;
  record.detail = detail;
  record.event = event;
  std::atomic_ref(record.stamp).store(trace_stamp(number), std::memory_order_release);
}

const char* name_of(TraceEvent event) noexcept {
  return enum_name(event, {"unknown", "registration", "deregistration", "hit", "miss", "eviction", "unmap",
                           "pin_failure", "request"});
}

const char* name_of(RequestState state) noexcept {
  return enum_name(state, {"posted", "fenced", "queued", "sending", "awaiting_ack", "awaiting_reply",
                           "awaiting_adapter", "announced", "offering", "copying", "awaiting_done", "reading",
                           "assembling", "transferring", "done", "failed"});
}

}  // namespace pinion
