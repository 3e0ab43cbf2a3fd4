#include <algorithm>

#include "base/os/system.h"
#include "engine/protocol.h"
#include "observe/log.h"

namespace pinion {
namespace {

// How long a closing endpoint waits for room for its last replies.
constexpr uint64_t farewell_ns = second_ns;

}  // namespace

int Protocol::connect(Peer& peer, size_t first_link) noexcept {
  for (size_t index = first_link; index < links_.size(); ++index) {
    Link* link = links_[index].get();
    try {
      peer.channel = link->connect(peer.address);
    } catch (const std::bad_alloc&) {
      return FI_ENOMEM;
    }
    if (peer.channel == nullptr) continue;
    if (std::ranges::find(polled_links_, link) == polled_links_.end())
      polled_links_[polled_link_count_++] = link;
    peer.channel->owner = &peer;
    peer.link = static_cast<uint8_t>(index);
    peer.connection = Connection::connecting;
    return 0;
  }
  if (first_link == 0) {
    const bool has_verbs =
        std::ranges::any_of(links_, [](const auto& link) { return link->kind() == LinkKind::verbs; });
    PINION_WARN("cannot reach {}: {}", peer.address.text(),
                has_verbs
                    ? "the endpoint's RDMA device has no route to it"
                    : "it is on another node, and this endpoint has no RDMA device (see `pinion doctor`)");
  }
  return FI_EHOSTUNREACH;
}

void Protocol::on_opened(Channel& channel) noexcept {
  auto* found = static_cast<Peer*>(channel.owner);
  try {
    if (found == nullptr) found = &find_or_add_peer(channel.peer_address);
  } catch (const std::bad_alloc&) {
    return channel.close();
  }
  Peer& peer = *found;
  if (peer.channel != nullptr && peer.channel != &channel) {
    // The two sides chose different links. One that carries traffic wins over one that is still connecting.
    if (peer.connection != Connection::connecting) return channel.close();
    peer.channel->owner = nullptr;
    peer.channel->close();
  }
  channel.owner = &peer;
  peer.channel = &channel;
  peer.connection = Connection::open;
  peer.traffic = &stats_->traffic[static_cast<size_t>(channel.kind)];
  peer.credit = wire::credit_floor;
  peer.eager_bytes =
      std::min({channel.limits.eager_bytes, channel.limits.packet_bytes - uint32_t{wire::header_room},
                uint32_t{wire::max_segmented_bytes}});
  peer.unreported_error = 0;
  peer.dead = peer.inject_waiting = peer.left_in_order = false;
  ledger_.open(peer);
  peer.traffic->connections.add();
  stats_->connected_peers.add();
  PINION_INFO("connected to {} over the {} link", peer.address.text(), name_of(channel.kind));
  attend(peer);
}

void Protocol::on_closed(Channel& channel, int error, std::string_view reason) noexcept {
  auto* owner = static_cast<Peer*>(channel.owner);
  if (owner == nullptr) return;
  Peer& peer = *owner;
  if (peer.connection == Connection::connecting && error == FI_ECONNREFUSED) {
    if (connect(peer, peer.link + 1U) == 0) return;
    peer.channel = &channel;
  }
  Failure failure{error, reason};
  if (peer.failure != 0) {
    failure = {peer.failure, peer.failure_reason};
  } else if (peer.connection == Connection::closing) {
    failure = {};
  } else if (error == 0) {
    failure.error = FI_ECONNRESET;
  }
  end_connection(peer, failure);
}

// With no failure, the two sides agreed to part: whatever has not started moves to a new connection.
void Protocol::end_connection(Peer& peer, Failure failure) noexcept {
  const bool was_open = peer.connected;
  const bool mattered = peer.is_awaited() || peer.inject_waiting;
  const bool reported = peer.failure != 0;
  peer.connection = Connection::closing;
  fail_started_requests(peer,
                        failure.error != 0 ? failure : Failure{FI_ECONNRESET, "it closed its endpoint"});

  peer.channel = nullptr;
  peer.connection = Connection::none;
  peer.credit = peer.confirmed_sent = peer.confirming_received = 0;
  peer.acks_owed = 0;
  peer.unanswered = 0;
  peer.failure = 0;
  peer.plea = CreditPlea::none;
  ++peer.connections;
  ledger_.reset(peer);
  if (was_open) stats_->connected_peers.sub();

  if (bindings_.observer != nullptr)
    bindings_.observer->on_peer_gone(peer.address, failure.error, failure.reason);
  if (failure.error == 0) {
    peer.left_in_order = true;
    if (peer.operations != 0 || !peer.backlog.empty())
      failure = {connect(peer), "it cannot be reached any more"};
  }
  if (failure.error != 0) {
    peer.backlog.clear();
    peer.dead = !peer.left_in_order;
    if (std::exchange(peer.inject_waiting, false) && !was_open) peer.unreported_error = failure.error;
    if (was_open) stats_->failed_peers.add();
    if (!reported) report_loss(peer, failure, mattered);
    fail_waiting_requests(peer, failure);
  }
  attend(peer);
}

void Protocol::fail_started_requests(Peer& peer, Failure failure) noexcept {
  const Assembly assembly = std::exchange(peer.assembly, {});
  if (assembly.arrival != nullptr) assembly.arrival->form = Arrival::Form::cut_off;
  if (assembly.receive != nullptr) finish(*assembly.receive, failure);
  if (!peer.has_traffic()) return;
  const auto fail_in = [&](auto& pool) {
    pool.for_each([&](auto& request) {
      if (request.peer == &peer && has_started(request)) finish(request, failure);
    });
  };
  // Transfers first: each fails its owner too.
  fail_in(sources_);
  fail_in(sinks_);
  fail_in(sends_);
  fail_in(writes_);
  fail_in(reads_);
  fail_in(atomics_);
}

void Protocol::fail_waiting_requests(Peer& peer, Failure failure) noexcept {
  for (RequestQueue* queue : {&peer.sends, &peer.one_sided, &peer.fenced}) {
    while (!queue->empty()) finish(static_cast<Operation&>(queue->front()), failure);
  }
  // Programs leave receives posted for a peer that is done, and cancel them later.
  if (peer.receives == 0 || peer.left_in_order) return;
  receives_.for_each([&](Receive& receive) {
    if (receive.peer == &peer && receive.queue.is_linked()) withdraw(receive, failure);
  });
  for (Matcher& queue : matchers_) {
    queue.parked.for_each([&](ParkedReceive& parked) {
      if (parked.peer == &peer) withdraw(queue, parked, failure);
    });
  }
}

void Protocol::report_loss(const Peer& peer, Failure failure, bool mattered) const noexcept {
  const bool ordinary = failure.error == FI_ECONNRESET || failure.error == FI_ECONNREFUSED;
  const std::string name = peer.address.text();
  if (ordinary && (!mattered || bindings_.observer != nullptr)) {
    PINION_INFO("the connection to {} ended: {} ({})", name, failure.reason, error_text(failure.error));
  } else if (failure.error == FI_ECONNREFUSED) {
    PINION_WARN("cannot connect to peer {}: {} ({})", name, failure.reason, error_text(failure.error));
  } else if (failure.error == EPROTO) {
    PINION_WARN("closed the connection to {}: {}", name, failure.reason);
  } else {
    PINION_WARN("lost peer {}: {} ({})", name, failure.reason, error_text(failure.error));
  }
}

void Protocol::condemn(Peer& peer, int error, const char* reason) noexcept {
  if (!peer.can_transmit()) return;
  peer.failure = error;
  peer.failure_reason = reason;
  // Now, as the endpoint may close before the link has ended the connection.
  report_loss(peer, {error, reason}, true);
  close_connection(peer);
}

void Protocol::close_connection(Peer& peer) noexcept {
  peer.connection = Connection::closing;
  peer.backlog.clear();
  peer.channel->close();
  attend(peer);
}

// Parting and meeting again must not be a way round the budget.
bool Protocol::may_part(const Peer& peer) const noexcept {
  return !peer.has_traffic() && !ledger_.would_overdraw(peer);
}

void Protocol::retire_if_idle(Peer& peer) noexcept {
  if (peer.connection != Connection::open || !may_part(peer)) return;
  peer.connection = Connection::retiring;
  send_control(peer, wire::Prefix{wire::Kind::retire});
}

// Everything that the peer sent before asking has arrived, and it sends no more, so nothing can be lost.
bool Protocol::on_retire(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  if (may_part(peer) && say_goodbye(peer)) {
    close_connection(peer);
  } else {
    send_control(peer, wire::Prefix{wire::Kind::keep});
  }
  return true;
}

bool Protocol::on_keep(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  if (peer.connection != Connection::retiring) return false;
  peer.connection = Connection::open;
  attend(peer);
  return true;
}

bool Protocol::say_goodbye(Peer& peer) noexcept {
  return flush_backlog(peer) && try_send(peer, wire::Amount{{wire::Kind::goodbye}, peer.confirming_received});
}

bool Protocol::on_goodbye(Peer& peer, const wire::Amount& header) noexcept {
  // The peer may have taken a message and left before our adapter reported it sent.
  take_confirms(peer, header.value - std::min(header.value, peer.confirmed_sent));
  close_connection(peer);
  return true;
}

void Protocol::take_leave() noexcept {
  // Pending operations are dropped silently, and polling below must not touch their buffers again.
  bindings_ = {};
  leaving_ = true;
  const uint64_t deadline_ns = now_ns() + farewell_ns;
  for (bool owing = true; owing;) {
    owing = false;
    for (auto& [identity, peer] : peers_) {
      if (!peer.can_transmit()) continue;
      if (say_goodbye(peer)) {
        peer.connection = Connection::closing;
      } else {
        // Without the goodbye alone, the peer merely takes our close for a death.
        owing |= !peer.backlog.empty() || peer.acks_owed != 0 || peer.channel->kind == LinkKind::verbs;
      }
    }
    if (!owing || now_ns() >= deadline_ns) break;
    pause_briefly();
    for (const auto& link : links_) link->poll();
  }
  links_.clear();
}

ssize_t Protocol::send_notice(fi_addr_t index, std::span<const std::byte> notice) noexcept {
  if (notice.size() > max_notice_bytes) return -FI_EMSGSIZE;
  int error = 0;
  Peer* peer = resolve(index, error);
  if (peer != nullptr && peer->connection == Connection::none) error = connect(*peer);
  if (peer == nullptr || error != 0) return -error;
  const wire::Prefix header{wire::Kind::notice};
  if (!peer->backlog.push(std::as_bytes(std::span(&header, 1)), notice)) return -FI_ENOMEM;
  attend(*peer);
  serve_now();
  return 0;
}

bool Protocol::on_notice(Peer& peer, const wire::Prefix& /*header*/, Bytes payload) noexcept {
  if (payload.size() > max_notice_bytes) return false;
  if (bindings_.observer == nullptr) {
    condemn(peer, EPROTO, "it wants a connected endpoint, and this is a connectionless one");
    return true;
  }
  std::array<std::byte, max_notice_bytes> stable{};
  std::ranges::copy(payload, stable.begin());
  bindings_.observer->on_notice(peer.address, {stable.data(), payload.size()});
  return true;
}

}  // namespace pinion
