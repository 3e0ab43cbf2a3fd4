// The queues, counters and connection observer that an engine reports to.
#pragma once

#include <span>
#include <string_view>

#include "base/address.h"
#include "core/completion_queue.h"
#include "core/counter.h"

namespace pinion {

// Hears what connection management needs. Called from inside progress: it must not call the engine.
class PeerObserver {
 public:
  virtual void on_notice(const Address& from, std::span<const std::byte> notice) noexcept = 0;
  // A connection ended or could not be made. `error` is 0 if the peer left in good order.
  virtual void on_peer_gone(const Address& peer, int error, std::string_view reason) noexcept = 0;

 protected:
  ~PeerObserver() = default;
};

// Any of them may be null; all outlive the engine.
struct Bindings {
  CompletionQueue* transmit_queue = nullptr;
  CompletionQueue* receive_queue = nullptr;
  Counter* sends = nullptr;
  Counter* receives = nullptr;
  Counter* writes = nullptr;  // and atomics that do not fetch
  Counter* reads = nullptr;   // and atomics that fetch
  Counter* remote_writes = nullptr;
  Counter* remote_reads = nullptr;
  PeerObserver* observer = nullptr;
  bool source_errors = false;  // FI_SOURCE_ERR
  // Added to each receive's flags: one of a shared context cannot know whether its queue is selective.
  uint64_t receive_flags = 0;
};

}  // namespace pinion
