// The packets of a session that a broken queue pair may not have delivered, until they have been sent again.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "link/verbs/queue/send_queue.h"

namespace pinion::verbs {

// Packets are numbered from the start of the session, modulo 2^32.
class Replay {
 public:
  // Copies what a drained queue pair has kept. Throws bad_alloc.
  void take_from(const SendQueue& sends);
  // Drops the first `received` packets of the session, and returns how many of them still wanted a
  // confirmation. Empty if the peer lacks a packet that is no longer kept, or claims one that was never sent.
  [[nodiscard]] std::optional<uint32_t> skip_to(uint32_t received) noexcept;
  // Sends as many as the queue takes. True once none is left.
  [[nodiscard]] bool resend(SendQueue& sends) noexcept;
  [[nodiscard]] size_t unacknowledged() const noexcept;

 private:
  struct Packet {
    std::vector<std::byte> bytes;
    bool wants_confirmation;
    bool acknowledged;
  };

  std::list<Packet> packets_;
  uint32_t first_ = 0;  // the number of the current queue pair's first packet; without one, of `packets_`'s
};

}  // namespace pinion::verbs
