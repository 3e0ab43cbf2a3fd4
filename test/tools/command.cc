#include "command.h"

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "api/harness/process.h"
#include "tools/files.h"

namespace pinion::test {
namespace {

constexpr unsigned command_timeout_s = 150;

}  // namespace

Command::Command(std::vector<std::string> arguments, const Launch& launch)
    : out_(memfd_create("out", MFD_CLOEXEC)), err_(memfd_create("err", MFD_CLOEXEC)), pid_(fork()) {
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(command_timeout_s);
  dup2(out_.get(), STDOUT_FILENO);
  dup2(err_.get(), STDERR_FILENO);
  // The suite's own link must not colour what the doctor finds.
  unsetenv("FI_PINION_LINK");
  unsetenv("COLUMNS");
  setenv("FI_PROVIDER_PATH", PINION_BUILD_DIR "/.libs", 1);
  setenv("FI_PROVIDER", "pinion", 1);
  for (const auto& [name, value] : launch.settings) setenv(name.c_str(), value.c_str(), 1);
  if (launch.prepare) launch.prepare();
  arguments.insert(arguments.begin(), PINION_BUILD_DIR "/pinion");
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& argument) { return argument.data(); });
  execv(argv[0], argv.data());
  _exit(127);
}

Command::~Command() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string Command::out_so_far() const { return read_whole(out_.get()); }

std::string Command::err_so_far() const { return read_whole(err_.get()); }

Result Command::wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), out_so_far(),
          read_whole(err_.get())};
}

std::string stat_of(pid_t pid) {
  const Result run = run_pinion({"stat", std::to_string(pid)});
  EXPECT_EQ(run.status, 0) << run.err;
  return run.out;
}

testing::AssertionResult says(const std::string& text, const std::vector<std::string>& phrases) {
  for (const std::string& phrase : phrases) {
    if (!contains(text, phrase))
      return testing::AssertionFailure() << "no \"" << phrase << "\" in:\n" << text;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult omits(const std::string& text, const std::string& phrase) {
  if (!contains(text, phrase)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "\"" << phrase << "\" is in:\n" << text;
}

testing::AssertionResult refused(const Result& run, int status, const std::string& cause) {
  if (run.status == status && run.out.empty() && std::ranges::count(run.err, '\n') == 1) {
    return says(run.err, {"pinion: ", cause});
  }
  return testing::AssertionFailure() << "status " << run.status << ", output:\n" << run.out << run.err;
}

void limit_memlock(size_t bytes) {
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK);  // refused to users who do not need it
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  ASSERT_EQ(syscall(SYS_capget, &header, sets.data()), 0);
  for (auto* set : {&sets[0].effective, &sets[0].permitted, &sets[0].inheritable})
    *set &= ~(1U << CAP_IPC_LOCK);
  ASSERT_EQ(syscall(SYS_capset, &header, sets.data()), 0);
}

void deny_system_call(int number, int error) {
  std::array<sock_filter, 4> steps{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(number), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<uint32_t>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{steps.size(), steps.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

bool has_rdma_device() { return !list_directory("/sys/class/infiniband").empty(); }

Subject::Subject(const std::function<void()>& prepare) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0 || (pid_ = fork()) < 0) throw std::runtime_error("cannot fork");
  const FileDescriptor reading(ends[0]);
  FileDescriptor writing(ends[1]);
  if (pid_ == 0) {
    alarm(command_timeout_s);
    try {
      prepare();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    if (testing::Test::HasFailure() || write(writing.get(), "r", 1) != 1) _exit(1);
    while (true) pause();
  }
  writing.reset();
  char ready = 0;
  EXPECT_EQ(read(reading.get(), &ready, 1), 1) << "the subject ended early";
}

void Subject::stop() const {
  ::kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void Subject::kill() {
  if (!std::exchange(alive_, false)) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

}  // namespace pinion::test
