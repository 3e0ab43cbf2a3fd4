// What the kernel and /proc tell about a peer, and cross-memory attach.
#include "link/local/peer_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdio>
#include <string>
#include <string_view>

#include "base/os/cancel_state.h"
#include "base/os/compat.h"
#include "base/os/system.h"
#include "link/local/shared_memory.h"

namespace pinion::local {
namespace {

// Far shorter than it takes to use up all pids.
constexpr uint64_t pid_trust_ns = 10 * millisecond_ns;

using ProcText = std::array<char, 128>;

// The start of the file; empty if it cannot be read, with the cause in errno.
std::string_view read_thread_file(pid_t pid, pid_t thread, const char* name, ProcText& text) noexcept {
  std::snprintf(text.data(), text.size(), "/proc/%d/task/%d/%s", pid, thread, name);
  const Uncancellable uncancellable;
  const FileDescriptor file(open(text.data(), O_RDONLY | O_CLOEXEC));
  const ssize_t count = file ? ::read(file.get(), text.data(), text.size()) : -1;
  return {text.data(), count > 0 ? static_cast<size_t>(count) : 0};
}

bool starts_with_number(std::string_view text, long& number) noexcept {
  return std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc{};
}

bool has_event(int fd, short events) noexcept {
  const Uncancellable uncancellable;
  pollfd file{.fd = fd, .events = events};
  return poll(&file, 1, 0) > 0;
}

int copy_result(ssize_t copied, size_t length) noexcept {
  if (copied < 0) return errno;
  return static_cast<size_t>(copied) == length ? 0 : EFAULT;
}

iovec range_at(uint64_t address, size_t length) noexcept {
  return {reinterpret_cast<void*>(address), length};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

PeerProcess::PeerProcess(int socket) : socket_(socket) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) throw_system_error("identify a peer");
  if (peer.uid != geteuid()) {
    throw Error(FI_ECONNREFUSED, "it runs as user " + std::to_string(peer.uid) +
                                     " and this process as user " + std::to_string(geteuid()) +
                                     "; only one user's processes share memory");
  }
  pid_ = peer.pid;
  if (pid_ != 0) pidfd_.reset(static_cast<int>(syscall(SYS_pidfd_open, pid_, 0)));
  if (has_ended()) throw Error(FI_ECONNREFUSED, "its process has ended");
}

bool PeerProcess::has_ended() const noexcept {
  if (pidfd_) return has_event(pidfd_.get(), POLLIN);
  return pid_ != 0 && kill(pid_, 0) != 0 && errno == ESRCH;
}

bool PeerProcess::has_hung_up() const noexcept { return has_event(socket_, POLLRDHUP); }

// After an exec, or an exit while we were stopped, the pid names somebody else's memory.
bool PeerProcess::still_owns_pid() noexcept {
  const uint64_t now = now_ns();
  if (seen_ns_ != 0 && now - seen_ns_ < pid_trust_ns) return true;
  if (has_hung_up() || has_ended()) return false;
  seen_ns_ = now;
  return true;
}

int PeerProcess::read(void* into, uint64_t from, size_t length) noexcept {
  if (pid_ == 0) return EPERM;
  if (!still_owns_pid()) return ESRCH;
  const iovec here{into, length};
  const iovec there = range_at(from, length);
  return copy_result(process_vm_readv(pid_, &here, 1, &there, 1, 0), length);
}

int PeerProcess::write(const iovec* to, uint64_t from, size_t length) noexcept {
  if (pid_ == 0) return EPERM;
  if (!still_owns_pid()) return ESRCH;
  const iovec here = range_at(from, length);
  return copy_result(process_vm_writev(pid_, &here, 1, to, 1, 0), length);
}

bool PeerProcess::threads_are_visible(pid_t own_pid) const noexcept {
  if (pid_ == 0 || own_pid != pid_) return false;
  ProcText text{};
  // /proc may have been mounted for another PID namespace.
  const ssize_t count = readlink("/proc/self", text.data(), text.size());
  long self = 0;
  if (count <= 0 || !starts_with_number({text.data(), static_cast<size_t>(count)}, self)) return false;
  return self == getpid() && !read_thread_file(pid_, pid_, "stat", text).empty();
}

bool PeerProcess::may_be_writing(pid_t thread) const noexcept {
  ProcText text{};
  const std::string_view status = read_thread_file(pid_, thread, "stat", text);
  if (status.empty()) return errno != ENOENT && errno != ESRCH;
  const size_t name_end = status.rfind(')');
  if (name_end == std::string_view::npos || name_end + 2 >= status.size()) return true;
  // A thread stops or dies only between system calls.
  if (std::string_view("TtZX").find(status[name_end + 2]) != std::string_view::npos) return false;
  long blocked_in = 0;  // the file says "running" unless the thread is blocked
  return !starts_with_number(read_thread_file(pid_, thread, "syscall", text), blocked_in) ||
         blocked_in == SYS_process_vm_writev;
}

}  // namespace pinion::local
