// Keeps descriptors from forked children, and combines them for waiting.
#include "device/descriptors.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <mutex>

#include "base/error.h"
#include "base/os/fork.h"
#include "base/os/system.h"

namespace pinion {
namespace {

constinit std::mutex kept_mutex;

bool add_to(int epoll_fd, int fd) noexcept {
  epoll_event event{.events = EPOLLIN};
  return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

}  // namespace

void set_nonblocking(int fd) noexcept {
  const int flags = fcntl(fd, F_GETFL);
  if (flags >= 0) fcntl(fd, F_SETFL, flags | O_NONBLOCK);
}

void silence(int fd) noexcept {
  const FileDescriptor silent(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (silent) dup3(silent.get(), fd, O_CLOEXEC);
}

KeptFromChildren::KeptFromChildren(int fd) noexcept : fd_(fd) {
  [[maybe_unused]] static const int registered =
      at_fork([] { kept_mutex.lock(); }, [] { kept_mutex.unlock(); }, [] { leave_parent(); });
  const std::lock_guard lock(kept_mutex);
  all().push_back(*this);
}

KeptFromChildren::~KeptFromChildren() {
  const std::lock_guard lock(kept_mutex);
  hook_.unlink();
}

KeptFromChildren::All& KeptFromChildren::all() noexcept {
  // Never destroyed: libfabric calls into the provider after static destructors have run.
  alignas(All) static std::byte storage[sizeof(All)];
  static All* const list = new (storage) All;
  return *list;
}

void KeptFromChildren::leave_parent() noexcept {
  for (const KeptFromChildren& kept : all()) silence(kept.fd_);
  kept_mutex.unlock();
}

WaitSet::WaitSet(int other_fd) : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  add(bell_.fd());
  add(other_fd);
}

void WaitSet::add(int other_fd) const {
  if (epoll_ && add_to(fd(), other_fd)) return;
  const int error = errno;
  throw Error(error, std::string("cannot make a descriptor to wait on: ") + error_text(error));
}

void WaitSet::remove(int other_fd) const noexcept { epoll_ctl(fd(), EPOLL_CTL_DEL, other_fd, nullptr); }

}  // namespace pinion
