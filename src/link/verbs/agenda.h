// Work for the end of a poll, where the listener may be called and objects destroyed.
#pragma once

#include <optional>
#include <utility>

#include "base/containers/list.h"
#include "device/descriptors.h"

namespace pinion::verbs {

struct Chore {
  ListHook due_hook;    // at the next poll
  ListHook timed_hook;  // after every tick
};

struct Agenda {
  void schedule(Chore& chore) noexcept {
    if (!chore.due_hook.is_linked()) due.push_back(chore);
    wake_sleeper();
  }
  // For when one thread makes work, or starts a timer, while another sleeps.
  void wake_sleeper() noexcept {
    if (std::exchange(asleep, false) && wait_set) wait_set->bell().ring();
  }

  List<Chore, &Chore::due_hook> due;
  List<Chore, &Chore::timed_hook> timed;
  bool asleep = false;
  std::optional<WaitSet> wait_set;
};

}  // namespace pinion::verbs
