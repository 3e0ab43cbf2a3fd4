#include "tools/probe.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>

#include "base/os/system.h"
#include "tools/files.h"
#include "tools/text.h"

namespace pinion {
namespace {

constexpr uint64_t timeout_ns = 60 * second_ns;
constexpr int failed_status = 100;

[[noreturn]] void run_trial(const std::function<std::string()>& trial, int answer, int output) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  // A trial must not overwrite the job's trace, or bury its own warnings.
  for (const char* name : {"FI_PINION_TRACE", "FI_PINION_STATS", "FI_LOG_LEVEL"}) set_variable(name, nullptr);
  set_variable("FI_PROVIDER", "pinion");
  set_variable("FI_PINION_NAME", nullptr);
  try {
    _exit(write_all(answer, trial()) ? 0 : failed_status);
  } catch (const std::exception& error) {
    std::ignore = write_all(answer, error.what());
    _exit(failed_status);
  }
}

std::string first_warnings(const std::string& output) {
  std::vector<std::string> lines;
  for (std::string line : split(output, '\n')) {
    if (line.starts_with("pinion [")) line.erase(0, line.find("]: ") + 3);
    if (line.find("is not a setting") == std::string::npos && lines.size() < 2) lines.push_back(line);
  }
  return joined(lines, "; ");
}

}  // namespace

Probe::Probe(const std::function<std::string()>& trial)
    : answer_(memfd_create("answer", MFD_CLOEXEC)), output_(memfd_create("output", MFD_CLOEXEC)) {
  std::ignore = std::signal(SIGCHLD, SIG_DFL);  // a launcher may have left it ignored
  pid_ = answer_ && output_ ? fork() : -1;
  if (pid_ < 0) cannot("start a trial process");
  if (pid_ == 0) run_trial(trial, answer_.get(), output_.get());
}

Probe::~Probe() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  // One that is stuck inside a driver does not die, and must not hold up the report.
  const uint64_t deadline = now_ns() + second_ns;
  while (waitpid(pid_, nullptr, WNOHANG) == 0 && now_ns() < deadline) usleep(1000);
}

ProbeResult Probe::wait() {
  int status = 0;
  const uint64_t deadline = now_ns() + timeout_ns;
  while (waitpid(pid_, &status, WNOHANG) == 0) {
    if (now_ns() > deadline) {
      return {false, "no answer within " + duration_text(timeout_ns),
              first_warnings(read_text(output_.get()))};
    }
    usleep(1000);
  }
  pid_ = 0;
  ProbeResult result{status == 0, read_text(answer_.get()), first_warnings(read_text(output_.get()))};
  if (WIFSIGNALED(status)) {
    result.text = fmt::format("the trial died of signal {}", WTERMSIG(status));
  } else if (!result.ok && WEXITSTATUS(status) != failed_status) {
    result.text = fmt::format("the trial exited with status {}", WEXITSTATUS(status));
  }
  return result;
}

// NOLINTBEGIN(concurrency-mt-unsafe): called before the trial starts any thread
void set_variable(const char* name, const char* value) {
  if (value != nullptr) {
    setenv(name, value, 1);
  } else {
    unsetenv(name);
  }
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace pinion
