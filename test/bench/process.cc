#include "test/bench/process.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <rdma/fi_errno.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <stdexcept>

namespace pinion::bench {

void check(ssize_t result, const char* call) {
  if (result < 0) throw std::runtime_error(std::string(call) + ": " + fi_strerror(static_cast<int>(-result)));
}

void SideChannel::exchange(const void* mine, void* theirs, size_t bytes) const {
  if (send(socket.get(), mine, bytes, MSG_NOSIGNAL) < 0 || recv(socket.get(), theirs, bytes, 0) <= 0) {
    throw std::runtime_error("the other process has gone");
  }
}

bool SideChannel::has_input() const {
  pollfd input{.fd = socket.get(), .events = POLLIN};
  return ::poll(&input, 1, 0) > 0;
}

Process::Process(const std::function<void(const SideChannel&)>& body) {
  int ends[2];
  check(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 ? 0 : -errno, "socketpair");
  FileDescriptor child_end(ends[1]);
  socket.reset(ends[0]);
  pid_ = fork();
  check(pid_ < 0 ? -errno : 0, "fork");
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_PTRACER, getppid());
  socket = std::move(child_end);
  try {
    body(*this);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "benchmark: %s\n", error.what());
    _exit(1);
  }
  _exit(0);
}

Process::~Process() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::wait() {
  int status = -1;
  waitpid(std::exchange(pid_, 0), &status, 0);
  if (status != 0) throw std::runtime_error("the other process failed");
}

void pin_to_cpu(int index) {
  cpu_set_t cpus;
  sched_getaffinity(0, sizeof cpus, &cpus);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &cpus) || index-- > 0) continue;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
    return;
  }
  throw std::runtime_error("two CPUs are needed");
}

void deny_attach() {
  std::array<sock_filter, 5> code{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)}};
  const sock_fprog program{code.size(), code.data()};
  const bool denied = prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
                      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
  check(denied ? 0 : -errno, "seccomp");
}

}  // namespace pinion::bench
