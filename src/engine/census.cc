#include <algorithm>

#include "base/os/system.h"
#include "engine/protocol.h"
#include "observe/log.h"

namespace pinion {
namespace {

// With more request slots than this, the survey skips ticks, so that its share of the time stays flat.
constexpr size_t slots_per_tick = 4096;

WaitReason wait_reason(const Request& request) noexcept {
  const Peer* peer = request.peer;
  switch (request.state) {
    case RequestState::posted:
      return WaitReason::message;
    case RequestState::fenced:
      return WaitReason::fence;
    case RequestState::queued:
    case RequestState::sending:
      if (peer->connection != Connection::open) return WaitReason::connection;
      if (request.kind == RequestKind::send)
        return peer->plea == CreditPlea::starved ? WaitReason::credit : WaitReason::room;
      return peer->unanswered >= wire::max_unanswered ? WaitReason::peer : WaitReason::room;
    case RequestState::awaiting_adapter:
      return WaitReason::adapter;
    case RequestState::copying:
      return request.kind == RequestKind::source ? WaitReason::room : WaitReason::peer;
    case RequestState::done:
    case RequestState::failed:
      return WaitReason::nothing;
    default:
      return WaitReason::peer;
  }
}

}  // namespace

WaitReason Protocol::waiting_for(const Request& request) const noexcept {
  const Source* source = nullptr;
  if (request.kind == RequestKind::source) source = static_cast<const Source*>(&request);
  if (request.kind == RequestKind::send) source = sources_.find(static_cast<const Send&>(request).transfer);
  const bool unmatched = source != nullptr && source->state == RequestState::announced &&
                         source->owner != nullptr && source->owner->kind == RequestKind::send;
  return unmatched ? WaitReason::match : wait_reason(request);
}

// Every live request has something that will move it on: a queue, a transfer, or an answer that is due.
bool Protocol::is_orphaned(const Request& request) const noexcept {
  if (request.state == RequestState::done || request.state == RequestState::failed) return true;
  if (request.queue.is_linked()) return false;
  if (request.kind == RequestKind::receive) {
    const auto& receive = static_cast<const Receive&>(request);
    if (request.state == RequestState::posted)
      return (receive.flags & FI_MULTI_RECV) == 0 || receive.live_parts == 0;
    if (request.state == RequestState::assembling) return request.peer->assembly.receive != &receive;
    return sinks_.find(receive.transfer) == nullptr;
  }
  if (request.peer->channel == nullptr) return true;
  if (request.kind == RequestKind::source || request.kind == RequestKind::sink) return false;
  const auto& operation = static_cast<const Operation&>(request);
  switch (request.state) {
    case RequestState::transferring:
      return request.kind == RequestKind::read ? sinks_.find(operation.transfer) == nullptr
                                               : sources_.find(operation.transfer) == nullptr;
    case RequestState::awaiting_reply:
      return request.peer->unanswered == 0;
    default:
      return operation.in_flight == 0;
  }
}

// `visit` gets each live request, and whether it is orphaned. A parked receive has a stand-in for the call.
template <class Visit>
void Protocol::for_each_request(Visit visit) const {
  for_each_pool(*this, [&](const auto& pool) {
    pool.for_each([&](const Request& request) { visit(request, is_orphaned(request)); });
  });
  for (const Matcher& queue : matchers_) {
    queue.parked.for_each([&](const ParkedReceive& parked) {
      visit(Request{.peer = parked.peer,
                    .length = parked.length,
                    .born_ns = parked.born_ns,
                    .kind = RequestKind::receive,
                    .state = RequestState::posted},
            false);
    });
  }
}

std::vector<CensusEntry> Protocol::census() const {
  std::vector<CensusEntry> entries;
  const uint64_t now = now_ns();
  for_each_request([&](const Request& request, bool orphaned) {
    entries.push_back({request.kind, request.state, waiting_for(request),
                       request.peer != nullptr ? std::optional(request.peer->address) : std::nullopt,
                       request.length, now - request.born_ns, orphaned});
  });
  return entries;
}

void Protocol::report_leaks() const noexcept {
  for_each_request([](const Request& request, bool orphaned) {
    const std::string peer = request.peer != nullptr ? request.peer->address.text() : "any";
    const uint64_t age_ms = (now_ns() - request.born_ns) / millisecond_ns;
    if (orphaned) {
      PINION_WARN("internal error, please report it: leaked a {} request ({}, {} bytes, peer {}, {} ms old)",
                  name_of(request.kind), name_of(request.state), request.length, peer, age_ms);
    } else {
      PINION_INFO("closing drops a pending {} request ({}, {} bytes, peer {}, {} ms old)",
                  name_of(request.kind), name_of(request.state), request.length, peer, age_ms);
    }
  });
}

const EndpointStats& Protocol::stats() const noexcept {
  publish_totals();
  return *stats_;
}

void Protocol::publish_totals() const noexcept {
  size_t in_use_bytes = 0;
  for_each_pool(*this, [&in_use_bytes](const auto& pool) { in_use_bytes += pool.live_bytes(); });
  for (const Matcher& queue : matchers_) in_use_bytes += queue.parked.size() * sizeof(ParkedReceive);
  stats_->request_pool.in_use_bytes.set(in_use_bytes);
  stats_->loaned_bytes.set(ledger_.loaned());
}

// Lists the peers that hold the most, and then those that have kept a request waiting longest.
void Protocol::publish_peers() noexcept {
  if (ticks_until_survey_ != 0) {
    --ticks_until_survey_;
    return;
  }
  for (Peer& peer : watched_) peer.oldest_wait.reset();
  size_t orphans = 0;
  for_each_request([&](const Request& request, bool orphaned) {
    orphans += orphaned ? 1 : 0;
    Peer* peer = request.peer;
    if (peer == nullptr || !peer->watched.is_linked()) return;
    if (peer->oldest_wait && peer->oldest_born_ns <= request.born_ns) return;
    peer->oldest_wait = waiting_for(request);
    peer->oldest_born_ns = request.born_ns;
  });
  size_t slots = 0;
  for_each_pool(*this, [&slots](const auto& pool) { slots += pool.live() != 0 ? pool.capacity() : 0; });
  for (const Matcher& queue : matchers_) slots += queue.parked.capacity();
  ticks_until_survey_ = slots / slots_per_tick;
  stats_->orphaned_requests.set(orphans);

  const auto rank = [](const Peer* peer) {
    return std::pair(peer->held, peer->oldest_wait ? ~peer->oldest_born_ns : 0);
  };
  constexpr size_t capacity = std::extent_v<decltype(EndpointStats::peer)>;
  std::array<const Peer*, capacity + 1> listed{};
  size_t count = 0;
  for (const Peer& peer : watched_) {
    size_t place = count;
    for (; place > 0 && rank(listed[place - 1]) < rank(&peer); --place) listed[place] = listed[place - 1];
    listed[place] = &peer;
    count = std::min(count + 1, capacity);
  }
  for (size_t place = 0; place < count; ++place) {
    const Peer& peer = *listed[place];
    PeerStats& row = stats_->peer[place];
    row.address = peer.address;
    row.unexpected_bytes.set(peer.held);
    row.unexpected_peak_bytes.set(peer.peak_held);
    row.granted_bytes.set(peer.window);
    row.live_requests.set(peer.receives + peer.matched_receives + peer.operations + peer.served);
    const WaitReason reason = peer.oldest_wait.value_or(
        peer.plea == CreditPlea::starved ? WaitReason::credit : WaitReason::nothing);
    row.waiting_for.set(static_cast<uint64_t>(reason));
    row.waiting_since_ns.set(peer.oldest_wait ? peer.oldest_born_ns : now_ns_);
    row.starved.set(peer.starved.is_linked() ? 1 : 0);
  }
  stats_->listed_peers.set(count);
}

}  // namespace pinion
