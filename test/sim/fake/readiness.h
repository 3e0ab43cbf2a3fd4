// The descriptor of an event channel. It is only a number, so that ten thousand links fit in any limit on
// open files; a real eventfd stands in for it once the code under test adds it to an epoll set.
#pragma once

#include <set>

#include "base/os/file_descriptor.h"

namespace pinion::sim {

class Readiness {
 public:
  Readiness();
  Readiness(const Readiness&) = delete;
  Readiness& operator=(const Readiness&) = delete;
  ~Readiness();

  // Null unless `fd` belongs to a live one.
  static Readiness* find(int fd);
  static const std::set<int>& readable_descriptors();

  [[nodiscard]] int fd() const { return fd_; }
  int real_fd();
  void set(bool readable);
  // Its device has gone: it is readable from now on, and reads that find nothing give EIO.
  void hang_up();
  // Another file has taken its number.
  void replace();
  // For a read that finds nothing: sets errno and returns -1.
  [[nodiscard]] int nothing_to_read(const char* call) const;

  int status_flags = 0;

 private:
  int fd_;
  FileDescriptor real_fd_;
  bool readable_ = false, hung_up_ = false, replaced_ = false;
};

}  // namespace pinion::sim
