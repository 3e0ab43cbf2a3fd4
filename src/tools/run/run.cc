// `pinion run`: starts a launch line in the job's environment, and stands in for it until it ends.
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>

#include "base/os/system.h"
#include "tools/commands.h"
#include "tools/files.h"
#include "tools/probe.h"
#include "tools/run/installation.h"
#include "tools/run/job_environment.h"
#include "tools/run/mpi_installation.h"
#include "tools/run/shared_windows.h"
#include "tools/run/witness.h"
#include "tools/text.h"

namespace pinion {
namespace {

constexpr std::array passed_signals{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU};
// As shells have them.
constexpr int cannot_execute_status = 126, not_found_status = 127;

// A launcher such as srun, or a script, may start any MPI.
Mpi mpi_of(const std::string& launcher) {
  if (std::filesystem::path(launcher).filename() == "oshrun") return Mpi::none;
  return find_program(launcher).ends_with("/mpiexec.hydra") ? Mpi::mpich : Mpi::any;
}

// `-x LD_PRELOAD=...` would drop the library that mends MPI_Mrecv.
void keep_preload(std::vector<std::string>& command) {
  const std::string start = "LD_PRELOAD=";
  for (std::string& word : command) {
    if (word.starts_with(start)) word = start + with_entries(word.substr(start.size()), mrecv_library(), ':');
  }
}

void allow_shared_windows(const std::vector<std::string>& command, Mpi mpi) {
  if (!variable("MPIR_CVAR_NOLOCAL").empty()) return;
  const std::string program = find_program_sharing_windows(command);
  if (program.empty()) return;
  set_variable("MPIR_CVAR_NOLOCAL", "0");
  if (mpi == Mpi::mpich)
    print_error(program + " needs shared windows, so MPICH will use Pinion only between nodes.");
}

[[noreturn]] void become(const std::vector<std::string>& command, const sigset_t& mask) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  execute(command);
  const int error = errno;
  print_error("cannot run " + command[0] + ": " + error_text(error));
  _exit(error == ENOENT ? not_found_status : cannot_execute_status);
}

// Returns the child's wait status.
int supervise(pid_t child, int signals, Witness& witness) {
  uint64_t pause_ns = 20 * millisecond_ns;
  uint64_t next_look_ns = now_ns() + pause_ns;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    std::array watched{pollfd{signals, POLLIN}, pollfd{witness.descriptor(), POLLIN}};
    poll(watched.data(), watched.size(),
         witness.has_reports() ? -1 : static_cast<int>(pause_ns / millisecond_ns));
    witness.read_reports();
    for (signalfd_siginfo signal{}; read(signals, &signal, sizeof signal) > 0;) {
      // The terminal sends its keys to the launcher too, and a second Ctrl-C would mean "kill at once".
      const bool from_keyboard =
          signal.ssi_code == SI_KERNEL && (signal.ssi_signo == SIGINT || signal.ssi_signo == SIGQUIT);
      if (signal.ssi_signo != SIGCHLD && !from_keyboard) kill(child, static_cast<int>(signal.ssi_signo));
    }
    if (witness.has_reports() || now_ns() < next_look_ns) continue;
    witness.look_at_ranks();
    pause_ns = std::min(pause_ns * 5 / 4, 10 * second_ns);
    next_look_ns = now_ns() + pause_ns;
  }
  witness.read_reports();
  return status;
}

[[noreturn]] void die_of(int signal) {
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::ignore = std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  std::ignore = raise(signal);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  _exit(128 + signal);
}

}  // namespace

ExitCode run_job(const RunOptions& options) {
  std::vector<std::string> command = options.command;
  const Mpi mpi = options.mpi.value_or(mpi_of(command[0]));
  Witness witness;
  std::vector<std::string> forwarded = fabric_variables();
  forwarded.emplace_back(run_variable);
  set_variable(run_variable, witness.name().c_str());
  if (mpi == Mpi::any || mpi == Mpi::mpich) allow_shared_windows(command, mpi);
  for (const JobVariable& each : job_environment(mpi, forwarded))
    set_variable(each.name.c_str(), each.merged().c_str());
  if (mpi == Mpi::any || mpi == Mpi::open_mpi) keep_preload(command);

  sigset_t handled, original;
  sigemptyset(&handled);
  sigaddset(&handled, SIGCHLD);
  for (const int signal : passed_signals) sigaddset(&handled, signal);
  std::ignore = std::signal(SIGCHLD, SIG_DFL);  // our own parent may have left it ignored
  pthread_sigmask(SIG_BLOCK, &handled, &original);
  const FileDescriptor signals(signalfd(-1, &handled, SFD_CLOEXEC | SFD_NONBLOCK));
  const pid_t child = signals ? fork() : -1;
  if (child < 0) cannot("start " + command[0]);
  if (child == 0) become(command, original);

  const int status = supervise(child, signals.get(), witness);
  if (WIFSIGNALED(status)) die_of(WTERMSIG(status));
  const int code = WEXITSTATUS(status);
  const std::string complaint = witness.complaint(command);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);  // the status matters more than the complaint
  if (!complaint.empty() && code != not_found_status && code != cannot_execute_status) print_error(complaint);
  return static_cast<ExitCode>(code);
}

}  // namespace pinion
