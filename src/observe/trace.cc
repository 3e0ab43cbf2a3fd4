// Each event goes to the file in a write of its own. A buffer would lose the last events of a crash, and a
// mapping would raise SIGBUS in the host program once somebody emptied the file.
#include "observe/trace.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <tuple>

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

constinit std::mutex trace_mutex;  // guards the next two
constinit KeptFile trace_file;
constinit TraceHeader header{};

constexpr uint64_t file_bytes(uint64_t records) noexcept {
  return sizeof(TraceHeader) + records * sizeof(TraceRecord);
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

// Refuses whatever is not an empty file or an old trace of this user's. Empty if there is no such file.
FileDescriptor open_trace(const std::string& path, int create) {
  FileDescriptor file(open(path.c_str(), create | O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC,
                           S_IRUSR | S_IWUSR));
  if (!file && errno == ENOENT && create == 0) return {};
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) {
    const int error = errno;
    refuse(error, path, error == ELOOP ? "it is a symbolic link" : error_text(error));
  }
  if (!S_ISREG(status.st_mode)) refuse(FI_EINVAL, path, "it is not a regular file");
  if (status.st_uid != geteuid()) refuse(FI_EACCES, path, "it belongs to another user");
  if (status.st_nlink > 1) refuse(FI_EACCES, path, "it has other hard links");
  std::array<char, trace_magic.size()> magic{};
  if (pread(file.get(), magic.data(), magic.size(), 0) != 0 && magic != trace_magic) {
    refuse(EEXIST, path, "it exists and is not a Pinion trace, so it was left alone");
  }
  return file;
}

// False if a running process may be writing to the file.
bool lock(const FileDescriptor& file) noexcept {
  // Where the file system has no locks, only an empty file is known to be unused.
  return flock(file.get(), LOCK_EX | LOCK_NB) == 0 ||
         (errno != EWOULDBLOCK && lseek(file.get(), 0, SEEK_END) == 0);
}

// Sets errno if it fails.
template <class T>
bool write_at(int fd, const T& data, uint64_t offset) noexcept {
  errno = EFBIG;
  return offset + sizeof data <= file_size_limit_bytes() &&
         pwrite(fd, &data, sizeof data, static_cast<off_t>(offset)) == sizeof data;
}

// Empties the file and claims disk space for the ring. Returns how many records fit.
uint64_t reserve(int fd, const std::string& path) {
  int error = EFBIG;
  for (uint64_t records = max_records; records >= min_records; records /= 2) {
    if (file_bytes(records) > file_size_limit_bytes()) continue;
    error = ftruncate(fd, 0) == 0 && write_at(fd, trace_magic, 0)
                ? posix_fallocate(fd, 0, static_cast<off_t>(file_bytes(records)))
                : errno;
    if (error == 0) return records;
  }
  std::ignore = ftruncate(fd, 0);
  refuse(error, path, error_text(error));
}

void stop_recording() noexcept {
  tracing.store(false, std::memory_order_relaxed);
  trace_file.close();
}

void leave_parent() noexcept {
  if (tracing.load(std::memory_order_relaxed)) stop_recording();
  new (&trace_mutex) std::mutex;  // its holder may not have come through the fork
}

// Registered at load so that it runs before every other fork handler of ours, which may record events.
[[gnu::constructor]] void watch_forks() noexcept { pthread_atfork(nullptr, nullptr, leave_parent); }

}  // namespace

void check_trace_path(const std::string& path) {
  const std::string name = expand(path);
  if (open_trace(name, 0)) return;
  std::string trial = name + "XXXXXX";
  const FileDescriptor file(mkstemp(trial.data()));
  if (!file) refuse(errno, name, error_text(errno));
  unlink(trial.c_str());
  reserve(file.get(), name);
}

void start_trace(const std::string& path) {
  using namespace std::chrono;
  const UncancellableLock guard(trace_mutex);
  if (tracing.load(std::memory_order_relaxed)) return;
  std::string name = expand(path);
  FileDescriptor file = open_trace(name, O_CREAT);
  if (!lock(file)) {
    name += expand(".%h.%p");
    PINION_WARN(
        "another process writes to FI_PINION_TRACE={}, so this one uses {}; put %h and %p in the path", path,
        name);
    file = open_trace(name, O_CREAT);
    if (!lock(file)) refuse(FI_EBUSY, name, "another process is writing to it");
  }
  header = {.magic = trace_magic,
            .version = trace_version,
            .pid = static_cast<uint32_t>(getpid()),
            .capacity = reserve(file.get(), name),
            .start_ns = precise_now_ns(),
            .start_unix_ns = static_cast<uint64_t>(system_clock::now().time_since_epoch() / 1ns)};
  host_name().copy(header.host.data(), header.host.size() - 1);
  if (!write_at(file.get(), header, 0)) refuse(errno, name, error_text(errno));
  if (header.capacity < max_records) {
    PINION_WARN("the trace {} will keep only the last {} events: the disk or `ulimit -f` allows no more",
                name, header.capacity);
  }
  trace_file.keep(std::move(file));
  tracing.store(true, std::memory_order_relaxed);
}

[[gnu::destructor]] void finish_trace() noexcept {
  const UncancellableLock guard(trace_mutex);
  if (!tracing.load(std::memory_order_relaxed)) return;
  const int fd = trace_file.get();
  const uint64_t used_bytes = file_bytes(std::min(header.events, header.capacity));
  header.finished = 1;
  if (write_at(fd, header, 0) && used_bytes <= file_size_limit_bytes()) {
    std::ignore = ftruncate(fd, static_cast<off_t>(used_bytes));
  }
  stop_recording();
}

void record_trace(TraceEvent event, uint64_t subject, uint64_t amount, uint16_t detail) noexcept {
  const UncancellableLock guard(trace_mutex);
  if (!tracing.load(std::memory_order_relaxed)) return;
  const int saved_errno = errno;
  const int fd = trace_file.get();
  const uint64_t number = header.events++;
  const TraceRecord record{precise_now_ns(), subject, amount, detail, event, 0, trace_stamp(number)};
  // The whole header is written, so that a file that has been emptied is a trace again.
  if (!write_at(fd, record, file_bytes(number % header.capacity)) || !write_at(fd, header, 0)) {
    PINION_WARN("the trace ends here: {}", fd < 0 ? "the program closed its file" : error_text(errno));
    stop_recording();
  }
  errno = saved_errno;
}

const char* name_of(TraceEvent event) noexcept {
  return enum_name(event, {"unknown", "registration", "deregistration", "hit", "miss", "eviction", "unmap",
                           "pin_failure", "request", "cancel"});
}

const char* name_of(RequestState state) noexcept {
  return enum_name(state, {"posted", "fenced", "queued", "sending", "awaiting_ack", "awaiting_reply",
                           "awaiting_adapter", "announced", "offering", "copying", "awaiting_done", "reading",
                           "assembling", "transferring", "done", "failed"});
}

}  // namespace pinion
