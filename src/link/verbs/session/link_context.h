// What the sessions, channels and queue pairs of one link share.
#pragma once

#include <unordered_map>
#include <vector>

#include "link/link.h"
#include "link/verbs/connect/connector.h"
#include "link/verbs/queue/cq_poller.h"
#include "link/verbs/queue/receive_pool.h"
#include "link/verbs/queue/send_queue.h"

namespace pinion::verbs {

class ConnectedQp;

// Pins of buffers that peers may read, named by slot.
class Exposures {
 public:
  // Throws bad_alloc.
  uint64_t add(Pin pin);
  void remove(uint64_t handle) noexcept;

 private:
  std::vector<Pin> pins_;
  std::vector<uint32_t> free_;  // has room for every slot
};

// Finds the queue pair of a completion. It remembers the last one, since completions come in runs.
class QpTable {
 public:
  [[nodiscard]] ConnectedQp* find(uint32_t number) noexcept {
    return number == recent_number_ ? recent_ : look_up(number);
  }
  // Throws bad_alloc.
  void add(uint32_t number, ConnectedQp& qp) { by_number_[number] = &qp; }
  void remove(uint32_t number) noexcept;

 private:
  ConnectedQp* look_up(uint32_t number) noexcept;

  std::unordered_map<uint32_t, ConnectedQp*> by_number_;
  uint32_t recent_number_ = 0;
  ConnectedQp* recent_ = nullptr;
};

// The queues are made from `sizing`, and their constructors throw Error.
struct LinkContext {
  // The link is being destroyed, and calls upward no more.
  [[nodiscard]] bool is_closing() const noexcept { return listener == nullptr; }

  Device& device;
  RegistrationCache& cache;
  Connector& connector;
  const Sizing sizing;
  const uint64_t peer_timeout_ns;
  CqPoller cq{device, sizing.cq_entries(), connector};
  ReceivePool receives{device, cache, sizing, connector};
  SendPool sends{cache, sizing};
  TaskQueue tasks{};
  Exposures exposures{};
  QpTable qps{};
  LinkListener* listener = nullptr;
};

}  // namespace pinion::verbs
