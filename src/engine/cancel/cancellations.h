// Cancels sends, RMA and atomics in bounded time. One that has begun is first given time to end in agreement
// with its peer. After that its buffers are released without agreement, and the connection is closed if an
// adapter may still use them.
#pragma once

#include <vector>

#include "base/os/system.h"
#include "engine/connection/connections.h"
#include "engine/rma/rma_initiator.h"

namespace pinion {

class Cancellations {
 public:
  // Both count from the call.
  static constexpr uint64_t patience_ns = 500 * millisecond_ns;
  static constexpr uint64_t abort_ns = 2 * second_ns;

  Cancellations(Scheduler& scheduler, Outbox& outbox, Transmits& transmits, Sources& sources, Sinks& sinks,
                RmaInitiator& initiator, Connections& connections) noexcept
      : scheduler_(scheduler),
        outbox_(outbox),
        transmits_(transmits),
        sources_(sources),
        sinks_(sinks),
        initiator_(initiator),
        connections_(connections) {}

  // Returns whether that endpoint had such an operation.
  bool cancel(const void* context, const Completions& poster) noexcept;
  // For one that is not cancelled yet. It may end during the call.
  void cancel(Transmit& transmit) noexcept;
  void tick() noexcept;
  [[nodiscard]] bool needs_tick() const noexcept { return !waiting_.empty(); }

 private:
  struct Waiting {
    uint64_t token;
    uint64_t since_ns;
  };

  bool give_up(uint64_t token, bool may_abort) noexcept;
  bool release_buffers(Transmit& transmit) noexcept;

  Scheduler& scheduler_;
  Outbox& outbox_;
  Transmits& transmits_;
  Sources& sources_;
  Sinks& sinks_;
  RmaInitiator& initiator_;
  Connections& connections_;
  std::vector<Waiting> waiting_;
};

}  // namespace pinion
