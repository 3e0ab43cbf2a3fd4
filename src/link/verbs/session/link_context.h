// What the sessions, channels and queue pairs of one link share.
#pragma once

#include <deque>
#include <vector>

#include "link/link.h"
#include "link/verbs/connect/connector.h"

namespace pinion::verbs {

// Pins of buffers that peers may read, one for each rail that is offered, named by slot.
class Exposures {
 public:
  using Pins = boost::container::static_vector<Pin, max_stripes>;

  // Throws bad_alloc.
  uint64_t add(Pins pins);
  void remove(uint64_t handle) noexcept;

 private:
  std::vector<Pins> pins_;
  std::vector<uint32_t> free_;  // has room for every slot
};

struct LinkContext {
  // The link is being destroyed, and calls upward no more.
  [[nodiscard]] bool is_closing() const noexcept { return listener == nullptr; }

  Connector& connector;
  const Settings& settings;
  std::deque<Rail> rails{};
  TaskQueue tasks{};
  Exposures exposures{};
  LinkListener* listener = nullptr;
};

}  // namespace pinion::verbs
