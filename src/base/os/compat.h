// What the headers of glibc 2.28 and Linux 4.18, as on RHEL 8, lack. The running kernel may still refuse
// these calls, so their callers must cope with ENOSYS or EINVAL.
#pragma once

#include <dirent.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// These are the same on x86-64 and aarch64.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_process_madvise
#define SYS_process_madvise 440
#endif
#ifndef MADV_PAGEOUT
#define MADV_PAGEOUT 21
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif
#ifndef USERFAULTFD_IOC_NEW
#define USERFAULTFD_IOC_NEW _IO(0xaa, 0)
#endif
#ifndef UFFDIO_CONTINUE
struct uffdio_continue {
  uffdio_range range;
  __u64 mode;
  __s64 mapped;
};
#define UFFDIO_CONTINUE _IOWR(UFFDIO, 7, uffdio_continue)
#define UFFDIO_CONTINUE_MODE_DONTWAKE 1
#endif

#if !__GLIBC_PREREQ(2, 30)
inline pid_t gettid() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }
inline ssize_t getdents64(int fd, void* entries, size_t bytes) noexcept {
  return syscall(SYS_getdents64, fd, entries, bytes);
}
#endif
