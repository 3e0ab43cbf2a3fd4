// How one thread wakes others that sleep in poll.
#pragma once

#include "base/containers/list.h"
#include "base/os/file_descriptor.h"

namespace pinion {

// A descriptor that is readable from ring() until clear(). Safe on any thread.
class Bell {
 public:
  // Throws Error.
  Bell();

  void ring() const noexcept;
  void clear() const noexcept;
  [[nodiscard]] int fd() const noexcept { return fd_.get(); }

 private:
  FileDescriptor fd_;
};

// A sleeper's place on one wake list. It belongs to the lock of that list.
struct WakeRequest {
  const Bell* bell = nullptr;
  ListHook hook;
};

class WakeList {
 public:
  void add(WakeRequest& request) noexcept {
    if (!request.hook.is_linked()) requests_.push_back(request);
  }
  // Each request is served once, so only the first event of a burst costs a system call.
  void wake_all() noexcept {
    if (!requests_.empty()) [[unlikely]]
      ring_all();
  }

 private:
  [[gnu::cold]] void ring_all() noexcept;

  List<WakeRequest, &WakeRequest::hook> requests_;
};

}  // namespace pinion
