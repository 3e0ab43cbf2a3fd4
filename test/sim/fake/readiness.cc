#include "test/sim/fake/readiness.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <cstdarg>
#include <unordered_map>

#include "test/sim/fake/world.h"

namespace pinion::sim {
namespace {

struct Descriptors {
  std::unordered_map<int, Readiness*> all;
  std::set<int> readable;
  int last = 1 << 30;  // far above any real one
};

Descriptors& descriptors() {
  static Descriptors instance;
  return instance;
}

}  // namespace

Readiness::Readiness() : fd_(++descriptors().last) { descriptors().all[fd_] = this; }

Readiness::~Readiness() {
  descriptors().all.erase(fd_);
  descriptors().readable.erase(fd_);
}

Readiness* Readiness::find(int fd) {
  const auto found = descriptors().all.find(fd);
  return found == descriptors().all.end() ? nullptr : found->second;
}

const std::set<int>& Readiness::readable_descriptors() { return descriptors().readable; }

int Readiness::real_fd() {
  if (!real_fd_) real_fd_.reset(eventfd(readable_ ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK));
  return real_fd_.get();
}

void Readiness::hang_up() {
  hung_up_ = true;
  set(true);
}

void Readiness::replace() {
  replaced_ = true;
  set(false);
}

void Readiness::set(bool readable) {
  readable = (readable || hung_up_) && !replaced_;
  if (std::exchange(readable_, readable) == readable) return;
  eventfd_t value = 1;
  if (readable) {
    descriptors().readable.insert(fd_);
    if (real_fd_) eventfd_write(real_fd_.get(), value);
  } else {
    descriptors().readable.erase(fd_);
    if (real_fd_) eventfd_read(real_fd_.get(), &value);
  }
}

int Readiness::nothing_to_read(const char* call) const {
  if (hung_up_ && !replaced_) {
    errno = EIO;
    return -1;
  }
  if ((status_flags & O_NONBLOCK) == 0) world().violation(std::string(call) + " would block");
  errno = EAGAIN;
  return -1;
}

}  // namespace pinion::sim

using pinion::sim::Readiness;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {

int __real_fcntl(int fd, int command, ...);
int __real_epoll_ctl(int epoll, int operation, int fd, epoll_event* event);
int __real_dup3(int from, int to, int flags);

int __wrap_dup3(int from, int to, int flags) {
  const pinion::sim::Exclusive exclusive;
  const pinion::sim::RunAs simulator(nullptr);
  Readiness* fake = Readiness::find(to);
  if (fake == nullptr) return __real_dup3(from, to, flags);
  fake->replace();
  return to;
}

int __wrap_fcntl(int fd, int command, ...) {
  va_list arguments;
  va_start(arguments, command);
  const auto argument = va_arg(arguments, uintptr_t);
  va_end(arguments);
  const pinion::sim::Exclusive exclusive;
  Readiness* fake = Readiness::find(fd);
  if (fake == nullptr) return __real_fcntl(fd, command, argument);
  if (command == F_SETFL) fake->status_flags = static_cast<int>(argument);
  return command == F_GETFL ? fake->status_flags : 0;
}

int __wrap_epoll_ctl(int epoll, int operation, int fd, epoll_event* event) {
  {
    const pinion::sim::Exclusive exclusive;
    if (Readiness* fake = Readiness::find(fd)) fd = fake->real_fd();
  }
  return __real_epoll_ctl(epoll, operation, fd, event);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
