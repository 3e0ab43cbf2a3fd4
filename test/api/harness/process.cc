#include "api/harness/process.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <gtest/gtest-spi.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "api/harness/channel.h"
#include "api/harness/endpoint.h"
#include "api/harness/jitter.h"

// As it loads, libfabric's own verbs provider reads every kernel symbol twice, to look for GPU support. That
// would be most of each rank's time, so it gets an empty list.
extern "C" [[gnu::visibility("default")]] FILE* fopen(const char* filename, const char* modes) {
  static const auto next = reinterpret_cast<decltype(&fopen)>(dlsym(RTLD_NEXT, "fopen"));
  return next(std::strcmp(filename, "/proc/kallsyms") == 0 ? "/dev/null" : filename, modes);
}

namespace pinion::test {
namespace {

Seat seat{-1, 0, -1, nullptr};
std::vector<Note> inbox;

void write_failure(const char* file, int line, const std::string& text) {
  const std::string place = file != nullptr ? file : "unknown file";
  write_note(seat.socket, {NoteKind::failure, 0, line, place + "\n" + text.substr(0, 16384)});
}

// Hands GoogleTest's results, from every thread, to the parent.
class Forwarder : public testing::ScopedFakeTestPartResultReporter {
 public:
  Forwarder() : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr) {}

  void ReportTestPartResult(const testing::TestPartResult& result) override {
    if (result.fatally_failed()) abandon(result.message(), {result.file_name(), result.line_number()});
    if (result.failed()) write_failure(result.file_name(), result.line_number(), result.message());
    if (result.skipped()) {
      write_note(seat.socket, {NoteKind::skip, 0, 0, result.message()});
      seat.state->skipped = true;
      _exit(0);
    }
  }
};

void leave_if_job_ended(Where where) {
  if (seat.state->skipped) _exit(0);
  if (Clock::now() > seat.state->deadline) abandon("still waiting here at the deadline", where);
  if (!seat.state->failed) return;
  std::ignore = std::fprintf(stderr, "was waiting at %s:%d\n%s", where.file, where.line,
                             Endpoint::describe_all().c_str());
  _exit(0);
}

auto find_note(NoteKind kind, int rank) {
  while (auto note = read_note(seat.socket)) inbox.push_back(std::move(*note));
  return std::ranges::find_if(inbox,
                              [&](const Note& note) { return note.kind == kind && note.rank == rank; });
}

void poll_endpoints(Progress progress) {
  for (int round = 0; progress == Progress::yes && round < 32; ++round) Endpoint::poll_all();
}

// Returns at once when the parent has written.
void idle(Progress progress, Where where) {
  leave_if_job_ended(where);
  poll_endpoints(progress);
  pollfd readable{seat.socket, POLLIN, 0};
  const timespec pause{0, progress == Progress::yes ? 10'000L * seat.size : 100'000'000L};
  ppoll(&readable, 1, &pause, nullptr);
}

Note await_note(NoteKind kind, int rank, Progress progress, Where where) {
  for (;; idle(progress, where)) {
    const auto found = find_note(kind, rank);
    if (found == inbox.end()) continue;
    Note note = std::move(*found);
    inbox.erase(found);
    // As if it had lost its core just before the note came, or just after.
    if (fall_behind(2)) poll_endpoints(progress);
    fall_behind(4);
    return note;
  }
}

void signal_rank(int peer, int signal) {
  write_note(seat.socket, {NoteKind::signal, peer, signal});
  await_note(NoteKind::signal, peer, Progress::no, {});
}

}  // namespace

void run_child(const Seat& own_seat, const std::function<void(Process&)>& body) {
  seat = own_seat;
  start_jitter(seat.rank);
  const Forwarder forwarder;
  try {
    choose_buffers();
    Process process(seat.rank, seat.size);
    body(process);
  } catch (const std::exception& error) {
    abandon(std::string("exception: ") + error.what());
  }
  // Not _exit: unloading the provider and the sanitizers' last checks are part of every test.
  std::exit(0);
}

void count_operations(uint64_t count) {
  write_note(seat.socket, {NoteKind::operations, 0, 0, std::to_string(count)});
}

void note_device_buffers(bool met_by_provider) {
  write_note(seat.socket, {NoteKind::device_buffers, 0, met_by_provider ? 1 : 0});
}

void abandon(const std::string& reason, Where where) {
  if (seat.state == nullptr) throw std::logic_error("outside a job: " + reason);
  write_failure(where.file, where.line, reason);
  seat.state->failed = true;
  std::ignore = std::fputs(Endpoint::describe_all().c_str(), stderr);
  _exit(0);
}

void must(long result, Where where) {
  if (result == 0) return;
  const int code = static_cast<int>(std::abs(result));
  abandon("the call gave " + std::to_string(result) + " (" + fi_strerror(code) + ")", where);
}

void relax(Where where) {
  thread_local unsigned rounds = 0;
  if (++rounds % 128 != 0) return;
  leave_if_job_ended(where);
  // On a busy machine sched_yield gives away a whole time slice, while a sleeper runs again at once.
  const timespec pause{0, 1000L * seat.size};
  nanosleep(&pause, nullptr);
  fall_behind(256);
}

std::string read_whole(int fd) {
  std::string text;
  std::array<char, 4096> block{};
  for (ssize_t got = 0; (got = pread(fd, block.data(), block.size(), static_cast<off_t>(text.size()))) > 0;) {
    text.append(block.data(), got);
  }
  return text;
}

std::vector<std::string> warnings_in(const std::string& output) {
  std::vector<std::string> warnings;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("pinion [")) warnings.push_back(line);
  }
  return warnings;
}

size_t resident_bytes() {
  const int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  const std::string pages = read_whole(fd);
  close(fd);
  return std::stoull(pages.substr(pages.find(' '))) * getpagesize();
}

size_t open_descriptors() {
  DIR* folder = opendir("/proc/self/fd");
  if (folder == nullptr) abandon("cannot list /proc/self/fd");
  size_t count = 0;
  while (readdir(folder) != nullptr) ++count;
  closedir(folder);
  return count;
}

std::string Process::gather(const std::string& own, Progress progress, Where where) {
  write_note(seat.socket, {NoteKind::gather, 0, 0, own});
  return await_note(NoteKind::gather, 0, progress, where).text;
}

void Process::relay(int peer, const std::string& bytes) {
  fall_behind(4);
  write_note(seat.socket, {NoteKind::relay, peer, 0, bytes});
  fall_behind(4);
}

std::string Process::relayed(int peer, size_t length, Progress progress, Where where) {
  std::string bytes = await_note(NoteKind::relay, peer, progress, where).text;
  if (bytes.size() != length) abandon("the peer told a value of another type", where);
  return bytes;
}

bool Process::has_news(int peer) {
  const auto found = find_note(NoteKind::relay, peer);
  return found != inbox.end();
}

void Process::kill(int peer) { signal_rank(peer, SIGKILL); }
void Process::stop(int peer) { signal_rank(peer, SIGSTOP); }
void Process::resume(int peer) { signal_rank(peer, SIGCONT); }

void Process::await_death(Progress progress, Where where) {
  for (;;) idle(progress, where);
}

std::string Process::output() { return read_whole(STDERR_FILENO); }

}  // namespace pinion::test
