// The Engine's calls for endpoints that share it, or that share a receive context.
#include <rdma/fi_errno.h>

#include "base/os/system.h"
#include "engine/engine.h"

namespace pinion {
namespace {

constexpr Failure shut{FI_ECANCELED, "the connection was shut down"};
constexpr Failure context_closed{FI_ECANCELED,
                                 "the receive context with the same index closed in mid-transfer"};

}  // namespace

void Engine::share_receives_of(Engine& context) noexcept {
  members_.own().inbox = &context.inbox();
  peers_.take_sources_from(context.peers_);
}

int Engine::attach(Member& member, const Address& address) noexcept {
  Peer* peer = peers_.find_or_add(address);
  if (peer == nullptr) return FI_ENOMEM;
  connections_.attach(*peer, member);
  end_call(0);
  return 0;
}

void Engine::send_rma_notices(Member& member) noexcept {
  if (Channel* channel = member.peer->outbox->channel)
    channel->limits.peer_counts_rma = channel->limits.direct_rma;
}

ssize_t Engine::send_notice(const Address& address, std::span<const std::byte> notice) noexcept {
  if (notice.size() > max_notice_bytes) return -FI_EMSGSIZE;
  Peer* peer = peers_.find_or_add(address);
  if (peer == nullptr) return -FI_ENOMEM;
  const int error = connections_.send_notice(*peer, notice);
  if (peer->identity->index == FI_ADDR_NOTAVAIL) connections_.dismiss(*peer);
  return end_call(-error);
}

void Engine::hang_up(const Address& address) noexcept {
  if (Peer* peer = peers_.find(address)) connections_.abort(*peer, shut);
  end_call(0);
}

void Engine::shut_down(Member& member) noexcept {
  if (member.peer != nullptr) connections_.abort(*member.peer, shut);
  if (!has_shared_inbox(member)) Receiver::cancel_all(*member.inbox, shut);
  end_call(0);
}

template <class Done>
void Engine::poll_until(uint64_t limit_ns, Done done) noexcept {
  for (const uint64_t deadline_ns = now_ns() + limit_ns; !done() && now_ns() < deadline_ns;) {
    if (!progress()) pause_briefly();
  }
}

void Engine::remove(Member& member) noexcept {
  census_.report_at_close(&member);
  if (&member == &members_.own()) return drop_receives();
  if (member.stats == &*stats_) {
    drop_transmits(member);
  } else {
    drop_connection(member);
  }
  members_.remove(member);
  end_call(0);
}

// The receives of a shared context are not the closing endpoint's, so their ends are still reported.
void Engine::silence(Member& member) noexcept {
  has_shared_inbox(member) ? member.completions.unbind_all_but_receives() : member.completions.unbind();
}

void Engine::drop_connection(Member& member) noexcept {
  silence(member);
  if (Peer* peer = member.peer) {
    const auto has_unsent = [peer] {
      return peer->connection->channel != nullptr && peer->connection->channel->has_unsent();
    };
    const bool must_flush = has_unsent();
    poll_until(goodbye_ns, [peer] { return Connections::part(*peer); });
    if (peer->connection->channel != nullptr) connections_.close(*peer);
    // The program may end without polling again, and sends that have completed must arrive all the same.
    if (must_flush) poll_until(peer_timeout_ns_, [&] { return !has_unsent(); });
  }
  shut_down(member);
  receiver_.drop_messages(member);
  connections_.detach(member);
  progress();  // so that the link lets go of the connection
}

// The connections also carry other endpoints' operations, so its own are cancelled one by one.
void Engine::drop_transmits(Member& member) noexcept {
  member.completions.unbind();
  const auto for_each_live = [&](auto visit) {
    pools_.transmits.for_each_request([&](Transmit& transmit) {
      if (transmit.completions == &member.completions) visit(transmit);
    });
  };
  for_each_live([this](Transmit& transmit) {
    if (!is_unattended(transmit.flags) && transmit.cancel == Transmit::Cancel::no)
      cancellations_.cancel(transmit);
  });
  // No limit is needed, since a cancellation takes bounded time.
  poll_until(UINT64_MAX / 2, [&] {
    bool released = true;
    for_each_live([&](Transmit& transmit) { released &= transmit.cancel != Transmit::Cancel::requested; });
    return released;
  });
  // What is left uses none of its buffers.
  for_each_live([this](Transmit& transmit) { transmit.completions = &members_.own().completions; });
}

void Engine::drop_receives() noexcept {
  member().completions.unbind();
  Receiver::cancel_all(inbox(), context_closed);
  const auto for_each_arriving = [this](auto visit) {
    peers_.for_each([&visit](Peer& peer) {
      if (peer.receiver->matched != 0 || peer.receiver->assembly.receive != nullptr) visit(peer);
    });
  };
  poll_until(goodbye_ns, [&] {
    bool none = true;
    for_each_arriving([&none](Peer& /*peer*/) { none = false; });
    return none;
  });
  for_each_arriving([this](Peer& peer) { connections_.abort(peer, context_closed); });
  end_call(0);
}

const EndpointStats& Engine::stats(const Member& member) const noexcept {
  if (const EndpointStats& shared = stats(); member.stats == &shared) return shared;
  members_.complete_stats(member);
  census_.count(member);
  return *member.stats;
}

}  // namespace pinion
