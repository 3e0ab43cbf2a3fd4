#include "core/wakeup.h"

#include <sys/eventfd.h>

#include <cerrno>

#include "base/error.h"
#include "base/os/cancel_state.h"

namespace pinion {

Bell::Bell() : fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!fd_) throw Error(errno, "cannot create an eventfd to sleep on (see ulimit -n)");
}

void Bell::ring() const noexcept {
  const Uncancellable uncancellable;
  eventfd_write(fd_.get(), 1);
}

void Bell::clear() const noexcept {
  eventfd_t rings = 0;
  const Uncancellable uncancellable;
  eventfd_read(fd_.get(), &rings);
}

void WakeList::ring_all() noexcept {
  requests_.clear_and_dispose([](const WakeRequest* request) { request->bell->ring(); });
}

}  // namespace pinion
