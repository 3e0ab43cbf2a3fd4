// The process at the other end of a Unix socket: who it is, whether it lives, and its memory.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>

#include "base/os/file_descriptor.h"

namespace pinion::local {

class PeerProcess {
 public:
  PeerProcess() = default;
  // Borrows `socket`. Throws Error, with FI_ECONNREFUSED if the process is another user's or has ended.
  explicit PeerProcess(int socket);

  [[nodiscard]] pid_t pid() const noexcept { return pid_; }
  // Readable once the process has ended; -1 where the kernel offers none.
  [[nodiscard]] int pidfd() const noexcept { return pidfd_.get(); }
  [[nodiscard]] bool has_ended() const noexcept;
  [[nodiscard]] bool has_hung_up() const noexcept;

  // Both copy everything and return 0, or return an errno.
  [[nodiscard]] int read(void* into, uint64_t from, size_t length) noexcept;
  // The kernel reads `to` itself, so whoever shortens it before the call begins shortens the write.
  [[nodiscard]] int write(const iovec* to, uint64_t from, size_t length) noexcept;

  // Whether may_be_writing can tell anything. `own_pid` is the pid that the process reports for itself.
  [[nodiscard]] bool threads_are_visible(pid_t own_pid) const noexcept;
  // False once `thread` has been seen outside the system call behind write().
  [[nodiscard]] bool may_be_writing(pid_t thread) const noexcept;

 private:
  [[nodiscard]] bool still_owns_pid() noexcept;

  int socket_ = -1;
  pid_t pid_ = 0;  // 0 if it lives in a PID namespace that we cannot see
  FileDescriptor pidfd_;
  uint64_t seen_ns_ = 0;
};

}  // namespace pinion::local
