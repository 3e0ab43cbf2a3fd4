// Work that waits for the end of a poll, where the listener may be called and objects destroyed.
#pragma once

#include <optional>
#include <utility>

#include "base/containers/list.h"
#include "core/wakeup.h"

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

  // What wakes a sleeper. Only an endpoint that sleeps makes it. Throws Error.
  const Bell& make_bell() { return bell_.emplace(); }
  void begin_sleep() noexcept {
    if (bell_) bell_->clear();
    asleep_ = true;
  }
  // For when one thread makes work, or starts a timer, while another sleeps.
  void wake_sleeper() noexcept {
    if (std::exchange(asleep_, false) && bell_) bell_->ring();
  }

 private:
  List<Task, &Task::due_hook> due_;
  List<Task, &Task::timed_hook> timed_;
  bool asleep_ = false;
  std::optional<Bell> bell_;
};

}  // namespace pinion::verbs
