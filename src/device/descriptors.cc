// Keeps descriptors from forked children.
#include "device/descriptors.h"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <mutex>

#include "base/os/file_descriptor.h"
#include "base/os/fork.h"

namespace pinion {
namespace {

constinit std::mutex kept_mutex;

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

}  // namespace pinion
