// A descriptor that is kept for the life of the process. The host program may close it and reuse its
// number, as daemons do, so it is checked before each use.
#pragma once

#include <sys/resource.h>
#include <sys/stat.h>

#include <cstdint>

#include "base/os/file_descriptor.h"

namespace pinion {

class KeptFile {
 public:
  void keep(FileDescriptor file) noexcept {
    struct stat status {};
    if (fstat(file.get(), &status) != 0) return;
    fd_ = file.release();
    device_ = status.st_dev;
    inode_ = status.st_ino;
  }

  // Empty if the number is no longer ours.
  FileDescriptor take() noexcept {
    const int fd = std::exchange(fd_, -1);
    struct stat status {};
    const bool ours =
        fd >= 0 && fstat(fd, &status) == 0 && status.st_dev == device_ && status.st_ino == inode_;
    return FileDescriptor(ours ? fd : -1);
  }

 private:
  int fd_ = -1;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

// Growing any file past this, a memfd included, kills the process with SIGXFSZ.
inline uint64_t file_size_limit_bytes() noexcept {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}

}  // namespace pinion
