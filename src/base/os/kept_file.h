// A descriptor that is kept for the life of the process. The host program may close it and reuse its
// number, as daemons do, so it is checked before each use.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <cstdint>

#include "base/os/file_descriptor.h"

namespace pinion {

// The file's offset marks it as ours, so it is for pread, pwrite and mmap only. Asking fstat for the inode
// instead would make NFS write the file back at each check.
class KeptFile {
 public:
  void keep(FileDescriptor file) noexcept {
    mark_ = 0x5a5a'0001 + 2 * file.get();
    if (lseek(file.get(), mark_, SEEK_SET) == mark_) fd_ = file.release();
  }

  // -1 if the number is no longer ours.
  [[nodiscard]] int get() const noexcept { return lseek(fd_, 0, SEEK_CUR) == mark_ ? fd_ : -1; }

  void close() noexcept {
    const FileDescriptor file(get());
    fd_ = -1;
  }

 private:
  int fd_ = -1;
  off_t mark_ = 0;
};

// Writing to any file past this, a memfd included, kills the process with SIGXFSZ.
inline uint64_t file_size_limit_bytes() noexcept {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

}  // namespace pinion
