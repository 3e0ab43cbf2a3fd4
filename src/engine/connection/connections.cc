#include "engine/connection/connections.h"

#include <rdma/fi_errno.h>

#include <algorithm>

#include "base/os/system.h"
#include "observe/log.h"

namespace pinion {
namespace {

bool say_goodbye(Peer& peer) noexcept {
  const wire::Amount goodbye{{wire::Kind::goodbye}, peer.flow->confirming_received};
  if (!Outbox::serve(peer) || !Outbox::try_send(peer, goodbye)) return false;
  peer.outbox->channel->ends_in_farewell = true;
  return true;
}

// Its connection is made once, by its handshake.
bool is_connected_endpoint(const Peer& peer) noexcept { return peer.identity->address.connection != 0; }

}  // namespace

Connections::Connections(std::span<const std::unique_ptr<Link>> links, std::vector<RequestHolder*> holders,
                         EndpointStats& stats, PeerTable& peers, Scheduler& scheduler, Outbox& outbox,
                         FlowControl& flow, const Completions& completions)
    : links_(links),
      holders_(std::move(holders)),
      stats_(stats),
      peers_(peers),
      scheduler_(scheduler),
      outbox_(outbox),
      flow_(flow),
      completions_(completions) {
  for (const auto& link : links) {
    if (link->accepts_connections()) active_links_.push_back(link.get());
  }
}

int Connections::connect(Peer& peer, size_t first_link) noexcept {
  for (size_t index = first_link; index < links_.size(); ++index) {
    Link* link = links_[index].get();
    Channel* channel = nullptr;
    if (!try_allocating([&] { channel = link->connect(peer.identity->address); })) return FI_ENOMEM;
    if (channel == nullptr) continue;
    if (std::ranges::count(active_links_, link) == 0) active_links_.push_back(link);
    channel->owner = &peer;
    ConnectionState& state = peer.connection.edit();
    state.channel = channel;
    state.link = static_cast<uint8_t>(index);
    state.phase = Phase::connecting;
    return 0;
  }
  if (first_link == 0) {
    PINION_WARN("cannot reach {}: {}", peer.identity->address.text(),
                std::ranges::any_of(links_, &Link::reaches_other_nodes)
                    ? "the endpoint's RDMA device has no route to it"
                    : "it is on another node, and this endpoint has no RDMA device (see `pinion doctor`)");
  }
  return FI_EHOSTUNREACH;
}

int Connections::connect_to_transmit(Peer& peer, bool unattended) noexcept {
  if (is_connected_endpoint(peer)) return FI_ENOTCONN;
  const int error = std::exchange(peer.connection.edit().unreported_error, 0);
  return error != 0 && unattended ? error : connect(peer);
}

void Connections::connect_to_receive(Peer& peer) noexcept {
  if (peer.connection->phase != Phase::none) return;
  if (const int error = connect(peer)) fail_waiting(peer, {error, "it cannot be reached"});
}

int Connections::send_notice(Peer& peer, wire::Bytes notice) noexcept {
  if (const int error = peer.connection->phase == Phase::none ? connect(peer) : 0) return error;
  const wire::Prefix header{wire::Kind::notice};
  const Buffers payload(const_cast<std::byte*>(notice.data()), notice.size());
  return outbox_.defer(peer, std::as_bytes(std::span(&header, 1)), payload.view(), notice.size()) ? 0
                                                                                                  : FI_ENOMEM;
}

void Connections::on_opened(Channel& channel) noexcept {
  Peer* peer = channel.owner != nullptr ? static_cast<Peer*>(channel.owner)
                                        : peers_.find_or_add(channel.peer_address, channel.peer_context);
  if (peer == nullptr) return channel.close();
  ConnectionState& state = peer->connection.edit();
  if (channel.peer_context != peer->context()) {
    // Another endpoint has the port that the context would have.
    state.failure = {FI_ECONNREFUSED, "its endpoint has no such context"};
    report_loss(*peer, state.failure, true);
    return close(*peer);
  }
  if (channel.peer_context != 0) {
    scheduler_.watch(*peer);
    scheduler_.watch(*peer->identity->first_context);
  }
  if (state.channel != nullptr && state.channel != &channel) {
    // The two sides chose different links. One that carries traffic wins over one that is still connecting.
    if (state.phase != Phase::connecting) return channel.close();
    state.channel->owner = nullptr;
    state.channel->close();
  }
  channel.owner = peer;
  state = {.phase = Phase::open, .channel = &channel};
  TrafficStats& traffic = stats_.traffic[static_cast<size_t>(channel.kind)];
  Outbox::open(*peer, channel, traffic);
  count_traffic(*peer);
  flow_.open(*peer);
  traffic.connections.add();
  stats_.connected_peers.add();
  PINION_INFO("connected to {} over the {} link", peer->identity->address.text(), name_of(channel.kind));
  scheduler_.schedule(*peer);
}

void Connections::count_traffic(Peer& peer) noexcept {
  const Channel* channel = peer.outbox->channel;
  if (channel == nullptr) return;
  EndpointStats& own = *member_of(peer).stats;
  TrafficStats& traffic = own.traffic[static_cast<size_t>(channel->kind)];
  Outbox::count_in(peer, traffic);
  if (&own != &stats_) traffic.connections.add();
}

void Connections::attach(Peer& peer, Member& member) noexcept {
  if (member.peer == &peer) return;
  detach(member);
  member.peer = &peer;
  PeerTable::attach(peer, member);
  count_traffic(peer);
}

void Connections::detach(Member& member) noexcept {
  if (Peer* peer = std::exchange(member.peer, nullptr)) dismiss(*peer);
}

void Connections::dismiss(Peer& peer) noexcept {
  peers_.detach(peer);
  count_traffic(peer);
  scheduler_.watch(peer);
  retire_if_idle(peer);
  scheduler_.schedule(peer);
}

void Connections::on_closed(Channel& channel, int error, std::string_view reason) noexcept {
  auto* peer = static_cast<Peer*>(channel.owner);
  if (peer == nullptr) return;
  const ConnectionState& state = peer->connection.edit();
  if (state.phase == Phase::closing) return end(*peer, state.failure);
  if (state.phase == Phase::connecting && error == FI_ECONNREFUSED && connect(*peer, state.link + 1U) == 0)
    return;
  end(*peer, {error != 0 ? error : FI_ECONNRESET, reason});
}

// With no failure, the two sides agreed to part: whatever has not started moves to a new connection.
void Connections::end(Peer& peer, Failure failure) noexcept {
  ConnectionState& state = peer.connection.edit();
  const bool was_open = peer.outbox->channel != nullptr;
  const bool mattered = peer.is_awaited() || state.inject_waiting;
  const bool reported = std::exchange(state.failure, {}).error != 0;
  Outbox::stop(peer);
  for (RequestHolder* holder : holders_) {
    holder->fail_started(peer,
                         failure.error != 0 ? failure : Failure{FI_ECONNRESET, "it closed its endpoint"});
  }
  state.channel = nullptr;
  state.phase = Phase::none;
  Outbox::detach(peer);
  flow_.reset(peer);
  if (was_open) stats_.connected_peers.sub();

  if (PeerObserver* observer = completions_.observer())
    observer->on_peer_gone(peer.identity->address, failure.error, failure.reason);
  if (failure.error == 0) {
    state.left_in_order = !state.given_up;
    if (is_connected_endpoint(peer)) {
      Outbox::drop_backlog(peer);
    } else if (peer.transmits->live != 0 || !peer.outbox->backlog.empty()) {
      failure = {connect(peer), "it cannot be reached any more"};
    }
  }
  if (failure.error != 0) {
    Outbox::drop_backlog(peer);
    state.given_up = false;
    state.dead = !state.left_in_order;
    if (std::exchange(state.inject_waiting, false) && !was_open) state.unreported_error = failure.error;
    if (was_open) stats_.failed_peers.add();
    if (!reported) report_loss(peer, failure, mattered);
    fail_waiting(peer, failure);
    if (state.dead && peer.context() != 0) suspect(*peer.identity->first_context);
  }
  scheduler_.schedule(peer);
}

// Receives name a scalable endpoint by its first context, to which there may be no connection that could
// fail.
void Connections::suspect(Peer& first_context) noexcept {
  ConnectionState& state = first_context.connection.edit();
  if (state.phase != Phase::none || state.left_in_order) return;
  state.dead = true;
  if (first_context.receiver->posted != 0) connect_to_receive(first_context);
}

void Connections::fail_waiting(Peer& peer, Failure failure) noexcept {
  for (RequestHolder* holder : holders_) holder->fail_waiting(peer, failure);
}

void Connections::report_loss(const Peer& peer, Failure failure, bool mattered) const noexcept {
  const bool ordinary = failure.error == FI_ECONNRESET || failure.error == FI_ECONNREFUSED;
  const std::string name = peer.identity->address.text();
  if (ordinary && (!mattered || completions_.observer() != nullptr)) {
    PINION_INFO("the connection to {} ended: {} ({})", name, failure.reason, error_text(failure.error));
  } else if (failure.error == FI_ECONNREFUSED) {
    PINION_WARN("cannot connect to peer {}: {} ({})", name, failure.reason, error_text(failure.error));
  } else if (failure.error == EPROTO) {
    PINION_WARN("closed the connection to {}: {}", name, failure.reason);
  } else {
    PINION_WARN("lost peer {}: {} ({})", name, failure.reason, error_text(failure.error));
  }
}

void Connections::fail_connection(Peer& peer, Failure failure) noexcept {
  if (peer.connection->phase != Phase::open && peer.connection->phase != Phase::retiring) return;
  peer.connection.edit().failure = failure;
  // Now, as the endpoint may close before the link has ended the connection.
  report_loss(peer, failure, true);
  close(peer);
}

void Connections::close(Peer& peer) noexcept {
  peer.connection.edit().phase = Phase::closing;
  Outbox::stop(peer);
  Outbox::drop_backlog(peer);
  peer.connection->channel->close();
  scheduler_.schedule(peer);
}

void Connections::abort(Peer& peer, Failure failure) noexcept {
  abort_started(peer, failure);
  fail_waiting(peer, failure);
}

void Connections::abort_started(Peer& peer, Failure failure) noexcept {
  if (Channel* channel = peer.connection->channel) {
    if (peer.outbox->writable) say_goodbye(peer);
    // With nothing under way, the link can take its time over the packets of sends that have completed.
    if (peer.has_traffic()) channel->abort();
    close(peer);
    for (RequestHolder* holder : holders_) holder->fail_started(peer, failure);
  }
}

// Parting and meeting again must not be a way round the budget.
bool Connections::may_part(const Peer& peer) const noexcept {
  return !peer.has_traffic() && !flow_.would_overdraw(peer);
}

void Connections::retire_if_idle(Peer& peer) noexcept {
  if (peer.connection->phase != Phase::open || !may_part(peer)) return;
  peer.connection.edit().phase = Phase::retiring;
  outbox_.send_control(peer, wire::Prefix{wire::Kind::retire});
}

bool Connections::give_up(Peer& peer) noexcept {
  if (peer.connection->phase != Phase::open || !may_part(peer) || is_connected_endpoint(peer) ||
      !peer.connection->channel->is_replaceable() || peer.identity->source->receiver->posted != 0) {
    return false;
  }
  peer.connection.edit().phase = Phase::retiring;
  peer.connection.edit().given_up = true;
  outbox_.send_control(peer, wire::Prefix{wire::Kind::retire, wire::flag::idle});
  return true;
}

// Everything that the peer sent before asking has arrived, and it sends no more, so nothing can be lost.
bool Connections::on_retire(Peer& peer, const wire::Prefix& header) noexcept {
  Channel& channel = *peer.connection->channel;
  const bool is_idle = (header.flags & wire::flag::idle) != 0 && !is_connected_endpoint(peer);
  // The request itself may have found the first rail down, and come by another.
  const bool could_meet_again = !is_idle || channel.is_replaceable();
  // A receive that names the peer is no reason to decline: a root may answer only once all have reached it.
  if (could_meet_again && may_part(peer) && say_goodbye(peer)) {
    peer.connection.edit().given_up = is_idle;
    // The peer stays, and would take an end without this goodbye for our death. If both have asked, it has
    // our own request instead.
    if (is_idle && peer.connection->phase == Phase::open) channel.ends_in_farewell = false;
    close(peer);
  } else {
    outbox_.send_control(peer, wire::Prefix{wire::Kind::keep});
  }
  return true;
}

bool Connections::on_keep(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  if (peer.connection->phase != Phase::retiring) return false;
  peer.connection.edit().phase = Phase::open;
  peer.connection.edit().given_up = false;
  scheduler_.schedule(peer);
  return true;
}

bool Connections::part(Peer& peer) noexcept {
  if (!peer.outbox->writable) return true;
  if (say_goodbye(peer)) {
    peer.connection.edit().phase = Phase::closing;
    Outbox::stop(peer);
    return true;
  }
  // Without the goodbye alone, the peer merely takes our close for a death. But it also counts the
  // messages whose senders wait for their adapter.
  return peer.outbox->backlog.empty() && peer.flow->acks_owed == 0 &&
         peer.outbox->channel->limits.commit_reaches_peer;
}

bool Connections::say_goodbye_to_all() noexcept {
  bool done = true;
  peers_.for_each([&](Peer& peer) { done &= part(peer); });
  return done;
}

bool Connections::on_notice(Peer& peer, const wire::Prefix& /*header*/, wire::Bytes payload) noexcept {
  if (payload.size() > max_notice_bytes) return false;
  PeerObserver* observer = completions_.observer();
  if (observer == nullptr) {
    fail_connection(peer, {EPROTO, "it wants a connected endpoint, and this is a connectionless one"});
    return true;
  }
  std::array<std::byte, max_notice_bytes> stable{};
  std::ranges::copy(payload, stable.begin());
  observer->on_notice(peer.identity->address, {stable.data(), payload.size()});
  return true;
}

}  // namespace pinion
