// Writes packets to a peer's channel. Each header carries the credit and the acks that the peer is owed.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/peer/peer.h"
#include "engine/peer/scheduler.h"

namespace pinion {

// The key to a peer's FlowState. FlowControl decides what the peer is owed, and a header takes that along.
class FlowAccess {
  friend class FlowControl;
  friend class Outbox;

  static FlowState& state_of(Peer& peer) noexcept { return peer.flow.edit(); }

  template <class Header>
  [[gnu::always_inline]] static std::byte* put_header(Peer& peer, std::byte* packet,
                                                      const Header& header) noexcept {
    FlowState& flow = state_of(peer);
    const auto credit =
        static_cast<uint32_t>(std::min<size_t>(flow.account.owed, std::numeric_limits<uint32_t>::max()));
    flow.account.owed -= credit;
    return wire::put_header(packet, header, std::exchange(flow.acks_owed, 0), credit);
  }
};

class Outbox {
 public:
  explicit Outbox(Scheduler& scheduler) noexcept : scheduler_(scheduler) {}

  // The life of a channel: nothing is written after stop, and after detach the channel is gone.
  static void open(Peer& peer, Channel& channel, TrafficStats& traffic) noexcept;
  static void count_in(Peer& peer, TrafficStats& traffic) noexcept { peer.outbox.edit().traffic = &traffic; }
  static void stop(Peer& peer) noexcept { peer.outbox.edit().writable = false; }
  static void detach(Peer& peer) noexcept;
  static void drop_backlog(Peer& peer) noexcept { peer.outbox.edit().backlog.clear(); }
  // For a component that cannot go on with this peer. The connection is closed when the peer is next served.
  // The reason is a literal.
  void fail(Peer& peer, Failure failure) noexcept;

  // Sends a header, and `bytes` that fill(payload) writes, if the channel has room. It must be writable.
  template <class Header, class Fill>
  [[nodiscard, gnu::always_inline]] static bool try_fill(Peer& peer, const Header& header, size_t bytes,
                                                         CommitOptions options, Fill fill) noexcept {
    std::byte* packet = peer.outbox->channel->room_for(sizeof header + bytes);
    if (packet == nullptr) [[unlikely]]
      return false;
    fill(FlowAccess::put_header(peer, packet, header));
    peer.outbox->channel->commit(sizeof header + bytes, options);
    return true;
  }
  // The same, with a range of the application's memory as payload.
  template <class Header>
  [[nodiscard, gnu::always_inline]] static bool try_send(Peer& peer, const Header& header,
                                                         BufferView from = {}, size_t offset = 0,
                                                         size_t bytes = 0,
                                                         CommitOptions options = {}) noexcept {
    return try_fill(
        peer, header, bytes, options, [&](std::byte * payload) __attribute__((always_inline)) {
          write_payload(peer, payload, from, offset, bytes);
        });
  }

  // The same for `data` from memory that may fault. The packet then goes empty, to no sink.
  [[nodiscard]] static bool try_send_guarded(Peer& peer, wire::Data header, BufferView from, size_t bytes,
                                             bool& faulted) noexcept;

  // Sends now or from the backlog, in order with other control packets. Does nothing unless writable.
  template <class Header>
  void send_control(Peer& peer, const Header& header, BufferView from = {}, size_t bytes = 0) noexcept {
    if (!peer.outbox->writable || (peer.outbox->backlog.empty() && try_send(peer, header, from, 0, bytes)))
      return;
    if (!defer(peer, std::as_bytes(std::span(&header, 1)), from, bytes))
      fail(peer, {ENOMEM, "too many replies to it are waiting"});
  }
  void send_status(Peer& peer, wire::Kind kind, uint64_t request, wire::Outcome outcome) noexcept {
    send_control(peer, wire::Status{{kind}, request, outcome});
  }
  // Adds to the backlog, even before there is a channel. False if there is no room.
  [[nodiscard]] bool defer(Peer& peer, wire::Bytes header, BufferView from, size_t bytes) noexcept;
  // Sends the backlog. False if the channel had no room for all of it.
  [[nodiscard]] static bool serve(Peer& peer) noexcept {
    return peer.outbox->backlog.empty() || send_backlog(peer);
  }

 private:
  [[gnu::always_inline]] static void write_payload(const Peer& peer, std::byte* payload, BufferView from,
                                                   size_t offset, size_t bytes) noexcept {
    if (bytes > max_inject_bytes && peer.outbox->channel->wants_nontemporal) [[unlikely]]
      return copy_in_nontemporal(payload, from, offset, bytes);
    copy_in(payload, from, offset, bytes);
  }
  static bool send_backlog(Peer& peer) noexcept;

  Scheduler& scheduler_;
};

}  // namespace pinion
