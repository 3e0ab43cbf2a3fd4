#include "core/control_thread.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "base/os/cannot.h"
#include "base/os/file_descriptor.h"
#include "base/os/fork.h"
#include "base/os/system.h"
#include "base/os/thread.h"
#include "observe/log.h"

namespace pinion {
namespace {

constexpr uint64_t stop_id = 0;

struct Watch {
  int fd;
  std::shared_ptr<std::function<void()>> handler;  // shared, so that it may destroy its own watch
};

// One life of the thread.
struct Loop {
  FileDescriptor epoll, stop;
  pthread_t thread{};
  std::unordered_map<uint64_t, Watch> watches;
  uint64_t running_id = 0;
  std::condition_variable handler_returned;
};

constinit std::mutex mutex;  // guards everything here; trivially destructible
constinit Loop* current_loop = nullptr;
constinit uint64_t last_id = 0;

bool try_add_to_epoll(int epoll_fd, int fd, uint64_t id) noexcept {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = id}};
  return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

void add_to_epoll(const Loop& loop, int fd, uint64_t id) {
  if (!try_add_to_epoll(loop.epoll.get(), fd, id)) cannot("watch a descriptor for connection events");
}

void run_handler(Loop& loop, uint64_t id) {
  std::unique_lock lock(mutex);
  const auto found = loop.watches.find(id);
  if (found == loop.watches.end() || !found->second.handler) return;
  auto handler = found->second.handler;
  loop.running_id = id;
  lock.unlock();
  try {
    (*handler)();
  } catch (const std::exception& error) {
    PINION_WARN("a connection event could not be handled: {}", error.what());
    pause_briefly();  // the descriptor is probably still readable
  }
  handler.reset();
  lock.lock();
  loop.running_id = 0;
  loop.handler_returned.notify_all();
}

bool was_retired(const Loop& loop) {
  const std::lock_guard lock(mutex);
  return current_loop != &loop;
}

void run_loop(Loop& owned) {
  const std::unique_ptr<Loop> loop(&owned);
  std::array<epoll_event, 32> events{};
  while (!was_retired(*loop)) {
    const int count = epoll_wait(loop->epoll.get(), events.data(), events.size(), -1);
    if (count < 0 && errno != EINTR) pause_briefly();
    for (int i = 0; i < count; ++i) run_handler(*loop, events[i].data.u64);
  }
}

// A child has no control thread. It must leave the epoll set alone, which it shares with its parent.
void forget_loop_in_child() {
  if (Loop* loop = std::exchange(current_loop, nullptr)) {
    loop->epoll.reset();
    loop->stop.reset();
  }
  mutex.unlock();
}

std::unique_ptr<Loop> make_loop() {
  auto loop = std::make_unique<Loop>();
  loop->epoll.reset(epoll_create1(EPOLL_CLOEXEC));
  if (!loop->epoll) cannot("create an epoll set for connection events");
  loop->stop.reset(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!loop->stop) cannot("create an eventfd for connection events");
  add_to_epoll(*loop, loop->stop.get(), stop_id);
  return loop;
}

void remove_watch(uint64_t id) noexcept {
  std::shared_ptr<std::function<void()>> handler;  // its captures are destroyed outside the lock
  std::unique_lock lock(mutex);
  Loop* loop = current_loop;
  if (loop == nullptr || !loop->watches.contains(id)) return;  // inherited through fork
  const pthread_t thread = loop->thread;
  Watch& watch = loop->watches.find(id)->second;
  epoll_ctl(loop->epoll.get(), EPOLL_CTL_DEL, watch.fd, nullptr);
  // The entry stays during the wait and keeps the loop alive.
  handler = std::exchange(watch.handler, nullptr);
  if (pthread_equal(thread, pthread_self()) == 0) {
    loop->handler_returned.wait(lock, [&] { return loop->running_id != id; });
  }
  loop->watches.erase(id);
  if (!loop->watches.empty()) return;

  current_loop = nullptr;
  eventfd_write(loop->stop.get(), 1);
  const bool in_handler = loop->running_id != 0;
  lock.unlock();
  // Joined where that cannot deadlock, because the plugin may be unloaded next.
  if (in_handler) {
    pthread_detach(thread);
  } else {
    pthread_join(thread, nullptr);
  }
}

}  // namespace

ControlWatch::ControlWatch(int fd, std::function<void()> handler) {
  [[maybe_unused]] static const int fork_handlers =
      at_fork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { forget_loop_in_child(); });
  const Watch watch{fd, std::make_shared<std::function<void()>>(std::move(handler))};

  const std::lock_guard lock(mutex);
  std::unique_ptr<Loop> fresh = current_loop == nullptr ? make_loop() : nullptr;
  Loop& loop = fresh ? *fresh : *current_loop;
  const uint64_t id = ++last_id;
  loop.watches.emplace(id, watch);
  try {
    add_to_epoll(loop, fd, id);
  } catch (...) {
    loop.watches.erase(id);
    throw;
  }
  fd_ = fd;
  epoll_fd_ = loop.epoll.get();
  if (fresh) {
    fresh->thread = start_thread<run_loop>("pinion-control", *fresh);
    current_loop = fresh.release();  // the thread owns it
  }
  id_ = id;
}

ControlWatch::ControlWatch(ControlWatch&& other) noexcept
    : id_(std::exchange(other.id_, 0)), fd_(other.fd_), epoll_fd_(other.epoll_fd_) {}

ControlWatch& ControlWatch::operator=(ControlWatch&& other) noexcept {
  const uint64_t previous = std::exchange(id_, std::exchange(other.id_, 0));
  fd_ = other.fd_;
  epoll_fd_ = other.epoll_fd_;
  if (previous != 0) remove_watch(previous);
  return *this;
}

// Taken out of the set, since even an empty mask of events reports errors.
void ControlWatch::pause() const noexcept { epoll_ctl(epoll_fd_, EPOLL_CTL_DEL, fd_, nullptr); }

bool ControlWatch::resume() const noexcept { return try_add_to_epoll(epoll_fd_, fd_, id_); }

ControlWatch::~ControlWatch() {
  if (id_ != 0) remove_watch(id_);
}

}  // namespace pinion
