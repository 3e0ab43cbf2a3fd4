// The orders between reads, writes and messages that an endpoint has asked for: which operation must wait for
// which. Neither waits if their paths (packets, a bulk transfer or the adapter) keep them in order already.
#pragma once

#include "engine/peer/peer.h"

namespace pinion {

// These cost nothing, so every endpoint has them.
inline constexpr uint64_t free_orders =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
inline constexpr uint64_t costly_orders =
    FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW |
    FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW | FI_ORDER_SAR | FI_ORDER_SAW | FI_ORDER_RAS | FI_ORDER_WAS;

class Ordering {
 public:
  // How an access reaches the target's memory: as its packet is handled, by a bulk transfer some time after
  // that, or on the adapter's own queue.
  using Way = uint8_t;
  static constexpr Way packet = 0x03, transfer = 0x0c, adapter = 0x30;
  // An access is the bits that its way and its directions share.
  static constexpr uint8_t reads = 0x15, writes = 0x2a;

  void require(uint64_t orders) noexcept { orders_ |= orders & costly_orders; }
  [[nodiscard]] bool is_wanted() const noexcept { return orders_ != 0; }

  static uint8_t directions_of(const Transmit& access) noexcept {
    if ((access.flags & FI_READ) == 0) return writes;
    const bool modifies =
        access.kind == RequestKind::atomic && static_cast<const Atomic&>(access).op != FI_ATOMIC_READ;
    return modifies ? reads | writes : reads;
  }

  // Whether a read, write or atomic could pass one that is under way, and must not.
  [[nodiscard]] bool would_pass(const Transmit& access, Way way) const noexcept {
    const uint64_t rma = access.kind != RequestKind::atomic ? UINT64_MAX : 0;
    const uint8_t directions = directions_of(access);
    unsigned passed = 0;
    if ((directions & reads) != 0) {
      const unsigned ways = way == adapter ? packet | transfer : adapter | (transfer & writes);
      passed |=
          ways & follows(FI_ORDER_RAR | (rma & FI_ORDER_RMA_RAR), FI_ORDER_RAW | (rma & FI_ORDER_RMA_RAW));
    }
    if ((directions & writes) != 0) {
      const unsigned ways = way == adapter ? packet | transfer | (adapter & reads) : adapter | transfer;
      passed |=
          ways & follows(FI_ORDER_WAR | (rma & FI_ORDER_RMA_WAR), FI_ORDER_WAW | (rma & FI_ORDER_RMA_WAW));
    }
    return (access.peer->initiator->under_way & passed) != 0;
  }

  // The same for a message. Whatever was asked for, it does not leave ahead of an injected access that is
  // still queued: the program has no completion to wait for, and takes that one to be on its way.
  [[nodiscard]] bool message_would_pass(const Peer& peer) const noexcept {
    if (peer.transmits->queued_inject_bytes != 0 && !peer.initiator->queue.empty()) return true;
    const unsigned earlier = follows(FI_ORDER_SAR, FI_ORDER_SAW);
    if (earlier == 0) return false;
    const bool in_flight = peer.initiator->unanswered != 0 || peer.initiator->pieces != 0;
    return !peer.initiator->queue.empty() ||
           (in_flight && (peer.initiator->under_way & earlier & ~packet) != 0);
  }

  // Whether an access must come after earlier messages.
  [[nodiscard]] bool follows_messages(const Transmit& access) const noexcept {
    return (directions_of(access) & follows(FI_ORDER_RAS, FI_ORDER_WAS)) != 0;
  }

 private:
  [[nodiscard]] unsigned follows(uint64_t of_reads, uint64_t of_writes) const noexcept {
    return ((orders_ & of_reads) != 0 ? unsigned{reads} : 0) |
           ((orders_ & of_writes) != 0 ? unsigned{writes} : 0);
  }

  uint64_t orders_ = 0;
};

}  // namespace pinion
