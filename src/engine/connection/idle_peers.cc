#include "engine/connection/idle_peers.h"

#include <algorithm>

#include "base/os/system.h"

namespace pinion {
namespace {

// Until the adapter has refused a connection, a program must not reconnect in each of its iterations.
constexpr uint64_t long_idle_ns = 10 * second_ns;
constexpr uint64_t look_interval_ns = second_ns;
constexpr uint64_t least_absence_ns = 10 * second_ns;

uint16_t connection_of(const Peer& peer) noexcept {
  return static_cast<uint16_t>(peer.outbox->connection + 1);
}

}  // namespace

void IdlePeers::tick(uint64_t now) noexcept {
  const bool look_is_due = now >= next_look_ns_;
  if (look_is_due) next_look_ns_ = now + look_interval_ns;
  for (const Link* link : connections_.active_links()) {
    const Surplus surplus = link->surplus();
    if (surplus.channels != 0 && (surplus.is_urgent || look_is_due)) retire(*link, surplus, now);
  }
}

bool IdlePeers::needs_tick() const noexcept {
  return std::ranges::any_of(connections_.active_links(),
                             [](const Link* link) { return link->surplus().channels != 0; });
}

// Idleness is found by comparing counts that the link keeps anyway, so messages pay nothing for it.
void IdlePeers::retire(const Link& link, Surplus surplus, uint64_t now) noexcept {
  const uint64_t idle_ns = surplus.is_urgent ? 0 : long_idle_ns;
  peers_.for_each([&](Peer& peer) {
    if (peer.connection->phase != Connections::Phase::open) return;
    const Channel& channel = *peer.connection->channel;
    if (channel.kind != link.kind()) return;
    IdleState& state = peer.idle.edit();
    const uint16_t connection = connection_of(peer);
    const uint32_t activity = channel.activity();
    if (state.is_awaited || state.connection != connection) state = {now, activity, connection};
    if (state.activity != activity) {
      state = {std::max(now, state.since_ns), activity, connection};
    } else if (surplus.channels != 0 && now > state.since_ns + idle_ns && connections_.give_up(peer)) {
      --surplus.channels;
      state.since_ns = now + look_interval_ns;  // if it declines, others are asked first
    }
  });
}

void IdlePeers::await(Peer& peer, uint64_t now) noexcept {
  IdleState& state = peer.idle.edit();
  if (state.connection != connection_of(peer) || !state.is_awaited) {
    // At random, so that the peers of one root do not all come back at once.
    state = {now + random_u64() % (least_absence_ns / 2), 0, connection_of(peer), true};
  } else if (now >= state.since_ns + least_absence_ns) {
    state = {};
    connections_.connect_to_receive(peer);
  }
}

}  // namespace pinion
