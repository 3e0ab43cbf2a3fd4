// The parent of a job: it relays notes between the ranks, signals them and judges how they ended.
#include "api/harness/job.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <system_error>

#include "api/harness/channel.h"
#include "api/harness/process.h"
#include "base/os/compat.h"

namespace pinion::test {
namespace {

using namespace std::chrono_literals;

constexpr size_t max_failures = 20;
// How long ranks get to say what they were waiting for, once the job has failed.
constexpr auto last_words = 3s;

int checked(long result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return static_cast<int>(result);
}

bool contains_any(const std::string& line, const std::vector<std::string>& texts) {
  return std::ranges::any_of(texts, [&](const std::string& text) { return contains(line, text); });
}

std::string plugin_folder() {
  const char* folder = std::getenv("FI_PROVIDER_PATH");
  return folder != nullptr ? folder : PINION_PLUGIN_DIR;
}

// Loading starts nothing, but ranks then share its pages, which an emulator otherwise translates anew for
// each. A failure shows when a rank looks for the provider.
void keep_plugin_mapped() {
  [[maybe_unused]] static const void* plugin =
      dlopen((plugin_folder() + "/libpinion-fi.so").c_str(), RTLD_NOW);
}

struct Child {
  pid_t pid = -1;  // -1 once reaped
  int exit_fd = -1;
  int socket = -1;
  int output = -1;
  std::optional<std::string> gathered;
};

class Parent {
 public:
  explicit Parent(const Job& job) : job_(job), children_(job.ranks) {
    void* page = mmap(nullptr, sizeof(JobState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    checked(page == MAP_FAILED ? -1 : 0, "mmap");
    state_ = new (page) JobState{Clock::now() + std::chrono::seconds(job.deadline_s * scaled(1, 3))};
  }
  Parent(const Parent&) = delete;
  Parent& operator=(const Parent&) = delete;

  ~Parent() {
    for (Child& child : children_) {
      if (child.pid > 0) kill_child(child);
      close_descriptors(child);
    }
    munmap(state_, sizeof(JobState));
  }

  Outcome run(const std::function<void(Process&)>& body) {
    if (over_verbs()) keep_plugin_mapped();
    std::ignore = std::fflush(nullptr);
    for (int rank = 0; rank < job_.ranks; ++rank) start(rank, body);
    serve();
    for (int rank = 0; rank < job_.ranks; ++rank) {
      if (children_[rank].pid > 0) {
        if (!state_->skipped) fail(rank, "still running when the job had ended, and killed");
        kill_child(children_[rank]);
      }
      read_output(rank);
    }
    for (const std::string& text : job_.must_warn) {
      const auto has_text = [&](const std::string& line) { return contains(line, text); };
      if (state_->skipped || state_->failed || std::ranges::any_of(outcome_.warnings, has_text)) continue;
      outcome_.failures.push_back({__FILE__, __LINE__, "no rank warned of \"" + text + "\""});
    }
    if (wants_device_buffers_ && !met_device_buffers_ && !state_->skipped && !state_->failed)
      outcome_.failures.push_back(
          {__FILE__, __LINE__, "the provider met no device buffer; see test/gpu/api-tests"});
    return outcome_;
  }

 private:
  void start(int rank, const std::function<void(Process&)>& body) {
    Child& child = children_[rank];
    std::array<int, 2> pair{};
    checked(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair.data()), "socketpair");
    child.socket = pair[0];
    child.output = checked(memfd_create("output", MFD_CLOEXEC), "memfd_create");
    checked(fcntl(child.output, F_SETFL, O_APPEND), "fcntl");
    child.pid = checked(fork(), "fork");
    if (child.pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      dup2(child.output, STDERR_FILENO);
      for (Child& other : children_) close_descriptors(other);
      set_environment(rank);
      run_child({rank, job_.ranks, pair[1], state_}, body);
    }
    close(pair[1]);
    child.exit_fd = checked(syscall(SYS_pidfd_open, child.pid, 0), "pidfd_open");
  }

  void set_environment(int rank) const {
    setenv("FI_PROVIDER_PATH", plugin_folder().c_str(), 1);
    // libfabric's own verbs provider declines on this value, and so does not probe the device in every rank.
    setenv("FI_VERBS_TX_SIZE", "-1", 0);
    setenv("FI_PROVIDER", "pinion", 1);
    for (const auto& [name, value] : job_.settings) setenv(name.c_str(), value.c_str(), 1);
    if (const auto own = job_.rank_settings.find(rank); own != job_.rank_settings.end()) {
      for (const auto& [name, value] : own->second) setenv(name.c_str(), value.c_str(), 1);
    }
  }

  void serve() {
    auto limit = state_->deadline + last_words;
    while (std::ranges::any_of(children_, [](const Child& child) { return child.pid > 0; })) {
      if (state_->failed || state_->skipped) limit = std::min(limit, Clock::now() + last_words);
      if (Clock::now() > limit) return;
      std::vector<pollfd> watched;
      for (const Child& child : children_) {
        watched.push_back({child.pid > 0 ? child.socket : -1, POLLIN, 0});
        watched.push_back({child.pid > 0 ? child.exit_fd : -1, POLLIN, 0});
      }
      poll(watched.data(), watched.size(), 200);
      for (size_t i = 0; i < watched.size(); ++i) {
        const int rank = static_cast<int>(i / 2);
        if (watched[i].revents == 0) continue;
        while (auto note = read_note(children_[rank].socket)) handle(rank, *note);
        if (i % 2 == 1 && children_[rank].pid > 0) judge_exit(rank);
        if (i % 2 == 0 && (watched[i].revents & POLLHUP) != 0)
          close(std::exchange(children_[rank].socket, -1));
      }
      finish_gather();
    }
  }

  void handle(int rank, const Note& note) {
    switch (note.kind) {
      case NoteKind::failure: {
        const size_t split = note.text.find('\n');
        fail(rank, note.text.substr(split + 1), {note.text.substr(0, split).c_str(), note.number});
        break;
      }
      case NoteKind::skip:
        outcome_.skipped = note.text.empty() ? "skipped" : note.text;
        break;
      case NoteKind::operations:
        outcome_.operations += std::stoull(note.text);
        break;
      case NoteKind::device_buffers:
        (note.number != 0 ? met_device_buffers_ : wants_device_buffers_) = true;
        break;
      case NoteKind::gather:
        children_[rank].gathered = note.text;
        break;
      case NoteKind::relay:
        answer(note.rank, {NoteKind::relay, rank, 0, note.text});
        break;
      case NoteKind::signal:
        signal_child(children_.at(note.rank), note.number);
        answer(rank, {NoteKind::signal, note.rank});
        break;
    }
  }

  void answer(int rank, const Note& note) {
    if (!write_note(children_.at(rank).socket, note, MSG_DONTWAIT) && errno == EAGAIN) {
      fail(rank, "has too many unread notes");
    }
  }

  // A rank that has gone takes no part, and its share is zeroes.
  void finish_gather() {
    size_t share = 0;
    for (const Child& child : children_) {
      if (child.pid > 0 && !child.gathered) return;
      if (child.gathered) share = std::max(share, child.gathered->size());
    }
    if (state_->failed || state_->skipped) return;
    Note all{NoteKind::gather};
    for (Child& child : children_) {
      std::string part = std::exchange(child.gathered, std::nullopt).value_or("");
      part.resize(share);
      all.text += part;
    }
    for (int rank = 0; rank < job_.ranks; ++rank) answer(rank, all);
  }

  static void signal_child(Child& child, int signal) {
    if (child.pid <= 0) return;
    if (signal == SIGKILL) return kill_child(child);
    kill(child.pid, signal);
    siginfo_t info{};
    if (signal == SIGSTOP) waitid(P_PID, child.pid, &info, WSTOPPED | WEXITED | WNOWAIT);
  }

  static void kill_child(Child& child) {
    kill(child.pid, SIGKILL);
    waitpid(std::exchange(child.pid, -1), nullptr, 0);
  }

  static void close_descriptors(Child& child) {
    for (int* fd : {&child.exit_fd, &child.socket, &child.output}) {
      if (*fd >= 0) close(std::exchange(*fd, -1));
    }
  }

  void judge_exit(int rank) {
    int status = 0;
    waitpid(std::exchange(children_[rank].pid, -1), &status, 0);
    if (status == 0) return;
    state_->failed = true;
    fail(rank, WIFSIGNALED(status) ? "died of signal " + std::to_string(WTERMSIG(status))
                                   : "exited with status " + std::to_string(WEXITSTATUS(status)));
  }

  void read_output(int rank) {
    const std::string& output = outcome_.output.emplace_back(read_whole(children_[rank].output));
    for (const std::string& line : warnings_in(output)) {
      outcome_.warnings.push_back(line);
      if (contains_any(line, job_.must_warn) || contains_any(line, job_.may_warn)) continue;
      // The count of a warning's repeats has only the start of its text, which was judged when it came first.
      if (contains(line, "... (seen ")) continue;
      if (!state_->skipped) fail(rank, "unexpected warning: " + line);
    }
  }

  void fail(int rank, const std::string& text, Where where = {}) {
    if (outcome_.failures.size() == max_failures) {
      state_->failed = true;
      return;
    }
    outcome_.failures.push_back({where.file, where.line, "rank " + std::to_string(rank) + ": " + text});
  }

  const Job& job_;
  std::vector<Child> children_;
  JobState* state_;
  Outcome outcome_;
  bool wants_device_buffers_ = false;
  bool met_device_buffers_ = false;
};

}  // namespace

bool over_verbs() {
  const char* link = std::getenv("FI_PINION_LINK");
  return link != nullptr && std::string_view(link) == "verbs";
}

Outcome collect(const Job& job, const std::function<void(Process&)>& body) { return Parent(job).run(body); }

void report(const Outcome& outcome) {
  for (const Failure& failure : outcome.failures) {
    ADD_FAILURE_AT(failure.file.c_str(), failure.line) << failure.text;
  }
  const bool verbose = !outcome.failures.empty() || std::getenv("PINION_TEST_VERBOSE") != nullptr;
  for (size_t rank = 0; verbose && rank < outcome.output.size(); ++rank) {
    const std::string& output = outcome.output[rank];
    if (!output.empty()) std::printf("--- standard error of rank %zu\n%s", rank, output.c_str());
  }
  if (outcome.failures.empty() && !outcome.skipped.empty()) GTEST_SKIP() << outcome.skipped;
}

Outcome run_processes(const Job& job, const std::function<void(Process&)>& body) {
  Outcome outcome = collect(job, body);
  report(outcome);
  return outcome;
}

}  // namespace pinion::test
