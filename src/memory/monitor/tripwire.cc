// The thread that reads the unmap log for the tripwires.
#include "memory/monitor/tripwire.h"

#include <sched.h>
#include <semaphore.h>

#include <memory>
#include <mutex>

#include "base/os/thread.h"
#include "memory/monitor/monitor.h"

namespace pinion {

// One for the process, from the first wire on. The child of a fork leaves its parent's behind.
class Tripwire::Keeper {
 public:
  static Keeper* if_busy() noexcept {
    Keeper* keeper = current_.load();
    return keeper != nullptr && keeper->armed_.load() != 0 && keeper->process_ == getpid() ? keeper : nullptr;
  }

  static Keeper& start() {
    const std::lock_guard lock(monitor_setup_mutex);
    if (Keeper* keeper = current_.load(); keeper != nullptr && keeper->process_ == getpid()) return *keeper;
    auto keeper = std::make_unique<Keeper>();
    sem_init(&keeper->work_, 0, 0);
    keeper->thread_ = start_thread<&Keeper::run>("pinion-revoke", *keeper);
    pthread_detach(keeper->thread_);
    current_.store(keeper.get());
    return *keeper.release();
  }

  void add(Tripwire& wire) noexcept {
    const std::lock_guard lock(mutex_);
    if (wires_.empty()) unmaps_ = {};
    ++armed_;
    wire.armed_at_ = published_unmaps();
    wires_.push_back(wire);
  }

  void remove(Tripwire& wire) noexcept {
    if (process_ != getpid()) return;
    std::unique_lock lock(mutex_);
    for (; tripping_ == &wire; lock.lock()) {
      lock.unlock();
      pause_briefly();
    }
    if (wire.hook_.is_linked()) --armed_;
    wire.hook_.unlink();
  }

  void await() noexcept {
    constexpr int yields = 200;
    if (pthread_equal(pthread_self(), thread_) != 0) return;
    const uint64_t head = published_unmaps();
    const uint64_t deadline_ns = now_ns() + second_ns;
    sem_post(&work_);
    for (int round = 0; handled_.load() < head && now_ns() < deadline_ns; ++round) {
      round < yields ? static_cast<void>(sched_yield()) : pause_briefly();
    }
  }

 private:
  using Wires = List<Tripwire, &Tripwire::hook_>;

  [[noreturn]] void run() noexcept {
    for (;;) {
      if (sem_wait(&work_) == 0) trip_wires();
    }
  }

  void trip_wires() noexcept {
    Wires hit;
    std::unique_lock lock(mutex_);
    unmaps_.drain([&](UnmapEvent event) {
      const Range pages = event.range.whole_pages();
      wires_.remove_and_dispose_if(
          [&](const Tripwire& wire) {
            return wire.armed_at_ < unmaps_.position() && wire.pages_.overlaps(pages);
          },
          [&](Tripwire* wire) { hit.push_back(*wire); });
    });
    const uint64_t position = unmaps_.position();
    while (!hit.empty()) {
      Tripwire& wire = hit.front();
      hit.pop_front();
      tripping_ = &wire;
      lock.unlock();
      wire.trip();
      lock.lock();
      tripping_ = nullptr;
      --armed_;
    }
    handled_.store(position);
  }

  static inline std::atomic<Keeper*> current_{nullptr};

  const pid_t process_ = getpid();
  pthread_t thread_{};
  sem_t work_{};
  std::atomic<size_t> armed_{0};
  std::atomic<uint64_t> handled_{0};  // a position in the log

  std::mutex mutex_;  // nothing allocates or frees under it, so its holder never waits for a monitor
  Wires wires_;
  Tripwire* tripping_ = nullptr;
  UnmapReader unmaps_;
};

void Tripwire::arm(Range pages) {
  pages_ = pages;
  keeper_ = &Keeper::start();
  keeper_->add(*this);
}

void Tripwire::disarm() noexcept {
  if (keeper_ != nullptr) keeper_->remove(*this);
}

bool Tripwire::any_is_armed() noexcept { return Keeper::if_busy() != nullptr; }

void Tripwire::await_trips() noexcept {
  if (Keeper* keeper = Keeper::if_busy()) keeper->await();
}

}  // namespace pinion
