// What the peers, channels and lanes of one link have in common.
#pragma once

#include <unordered_map>
#include <vector>

#include "link/link.h"
#include "link/verbs/connector.h"
#include "link/verbs/receive_pool.h"
#include "link/verbs/send_queue.h"

namespace pinion::verbs {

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

// Everything whose size depends on the memlock limit.
struct Queues {
  // Throws Error.
  Queues(Device& device, RegistrationCache& cache, const Sizing& planned, DeviceObserver& observer);

  const Sizing sizing;
  CompChannelHandle comp_channel;
  CqHandle cq;
  ReceivePool receives;
  SendPool sends;
};

struct Resources : Queues, Agenda {
  // Throws Error.
  Resources(Device& adapter, RegistrationCache& registrations, const Sizing& planned, Connector& connections,
            uint64_t timeout_ns)
      : Queues(adapter, registrations, planned, connections),
        device(adapter),
        cache(registrations),
        connector(connections),
        peer_timeout_ns(timeout_ns) {}

  [[nodiscard]] Lane* find_lane(uint32_t qp_number) noexcept {
    return qp_number == recent_number ? recent_lane : look_up_lane(qp_number);
  }
  Lane* look_up_lane(uint32_t qp_number) noexcept;

  Device& device;
  RegistrationCache& cache;
  Connector& connector;
  const uint64_t peer_timeout_ns;
  LinkListener* listener = nullptr;  // null once the link is being destroyed
  TrafficStats* stats = nullptr;
  Exposures exposures;
  std::unordered_map<uint32_t, Lane*> lanes;  // by queue pair number
  uint32_t recent_number = 0;
  Lane* recent_lane = nullptr;
  bool cq_is_empty = false;  // as of this poll
};

}  // namespace pinion::verbs
