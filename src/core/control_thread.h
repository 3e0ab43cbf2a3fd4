// The one thread of the process that sleeps on connection events, so that a peer that is computing still
// accepts connections. It starts with the first watch, ends with the last, and blocks all signals.
#pragma once

#include <cstdint>
#include <functional>

namespace pinion {

// Calls `handler` on the control thread for as long as `fd` is readable or hung up. Handlers run one at
// a time, must not block, and may create and destroy watches, their own included.
class ControlWatch {
 public:
  ControlWatch() = default;
  // Throws Error. `fd` must stay open for the life of the watch.
  ControlWatch(int fd, std::function<void()> handler);
  ControlWatch(ControlWatch&& other) noexcept;
  ControlWatch& operator=(ControlWatch&& other) noexcept;
  // Waits for a handler that is running on another thread: never hold a lock that the handler takes.
  ~ControlWatch();

  // Stop and restart the calls, though one that is due may still follow pause(). Neither takes a lock or
  // waits. resume() is false if the kernel is out of memory.
  void pause() const noexcept;
  [[nodiscard]] bool resume() const noexcept;

  explicit operator bool() const noexcept { return id_ != 0; }

 private:
  uint64_t id_ = 0;
  int fd_ = -1, epoll_fd_ = -1;
};

}  // namespace pinion
