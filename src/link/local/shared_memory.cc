// Making, checking and mapping memfds.
#include "link/local/shared_memory.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <string>

#include "base/os/kept_file.h"
#include "base/os/system.h"

namespace pinion::local {
namespace {

const char* cure_for(int code) noexcept {
  switch (code) {
    case EMFILE:
    case ETOOMANYREFS:
      return "; each peer on this node takes two descriptors, so raise `ulimit -n`";
    case EFBIG:
      return "; raise `ulimit -f` to 2 MiB or more";
    default:
      return "";
  }
}

}  // namespace

void throw_system_error(const char* action) {
  const int code = errno;
  throw Error(code, std::string("cannot ") + action + ": " + error_text(code) + cure_for(code));
}

FileDescriptor create_shared_memory(const char* name, size_t bytes) {
  if (file_size_limit_bytes() < bytes) {
    errno = EFBIG;
    throw_system_error("create shared memory");
  }
  FileDescriptor fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_system_error("create shared memory");
  }
  return fd;
}

void* map_shared_memory(int fd, size_t bytes) {
  const int seals = fcntl(fd, F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(fd, &status) != 0 ||
      status.st_size != static_cast<off_t>(bytes)) {
    throw Error(FI_EINVAL, "its shared memory is unsealed or has the wrong size");
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) throw_system_error("map shared memory");
  return memory;
}

std::pair<uint64_t, uint64_t> identify_shared_memory(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) throw Error(FI_EINVAL, "it sent no shared memory");
  return {status.st_dev, status.st_ino};
}

}  // namespace pinion::local
