// Work that waits for the end of a poll, where the listener may be called and objects destroyed.
#pragma once

#include <optional>
#include <utility>

#include "base/containers/list.h"
#include "device/descriptors.h"

namespace pinion::verbs {

// A base class. It leaves the queue when it is destroyed.
struct Task {
  ListHook due_hook, timed_hook;
};

class TaskQueue {
 public:
  // For the next poll.
  void schedule(Task& task) noexcept {
    if (!task.due_hook.is_linked()) due_.push_back(task);
    wake_sleeper();
  }
  // Whether every tick schedules the task.
  void set_timed(Task& task, bool timed) noexcept {
    task.timed_hook.unlink();
    if (timed) timed_.push_back(task);
  }
  void tick() noexcept {
    for (Task& task : timed_) schedule(task);
  }
  [[nodiscard]] bool has_due() const noexcept { return !due_.empty(); }
  [[nodiscard]] bool needs_tick() const noexcept { return !timed_.empty(); }

  // What these tasks schedule waits for the next poll, so a listener that reconnects cannot keep us here.
  void run_due(auto run) noexcept { due_.drain(run); }

  // Called once, and only by an endpoint that sleeps. Throws Error.
  const WaitSet& make_wait_set(int completion_fd) { return wait_set_.emplace(completion_fd); }
  void stop_waiting_on(int completion_fd) noexcept {
    if (wait_set_) wait_set_->remove(completion_fd);
  }
  void begin_sleep() noexcept {
    if (wait_set_) wait_set_->bell().clear();
    asleep_ = true;
  }
  // For when one thread makes work, or starts a timer, while another sleeps.
  void wake_sleeper() noexcept {
    if (std::exchange(asleep_, false) && wait_set_) wait_set_->bell().ring();
  }

 private:
  List<Task, &Task::due_hook> due_;
  List<Task, &Task::timed_hook> timed_;
  bool asleep_ = false;
  std::optional<WaitSet> wait_set_;
};

}  // namespace pinion::verbs
