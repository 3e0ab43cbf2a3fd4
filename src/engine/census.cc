#include "engine/census.h"

#include <algorithm>

#include "base/os/system.h"
#include "observe/log.h"

namespace pinion {
namespace {

// With more request slots than this, the survey skips ticks, so that its share of the time stays flat.
constexpr size_t slots_per_tick = 4096;

bool lacks_credit(const Peer& peer) noexcept { return peer.flow->asked == FlowState::Asked::and_waiting; }

WaitReason wait_reason(const Request& request) noexcept {
  const Peer* peer = request.peer;
  switch (request.state) {
    case RequestState::posted:
      return WaitReason::message;
    case RequestState::fenced:
    case RequestState::queued:
    case RequestState::sending:
      if (peer->connection->phase != ConnectionState::Phase::open) return WaitReason::connection;
      if (request.state == RequestState::fenced) return WaitReason::fence;
      if (request.kind == RequestKind::send)
        return lacks_credit(*peer) ? WaitReason::credit : WaitReason::room;
      return peer->initiator->unanswered >= wire::max_unanswered ? WaitReason::peer : WaitReason::room;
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

bool belongs_to(const Request& request, const Member* member) noexcept {
  if (member == nullptr) return true;
  if (request.kind == RequestKind::receive)
    return &static_cast<const Receive&>(request).inbox->owner == member;
  if (request.kind != RequestKind::source && request.kind != RequestKind::sink)
    return static_cast<const Transmit&>(request).completions == &member->completions;
  const Posted* owner = static_cast<const Transfer&>(request).owner;
  return owner != nullptr && owner->kind != RequestKind::receive ? belongs_to(*owner, member)
                                                                 : &member_of(*request.peer) == member;
}

// A transfer has the tag of the operation that it serves.
void publish_tag(const Request* request, PeerStats& row) noexcept {
  if (request != nullptr && (request->kind == RequestKind::source || request->kind == RequestKind::sink))
    request = static_cast<const Transfer*>(request)->owner;
  const bool is_receive = request != nullptr && request->kind == RequestKind::receive;
  const bool is_message = is_receive || (request != nullptr && request->kind == RequestKind::send);
  const bool tagged = is_message && (static_cast<const Posted*>(request)->flags & FI_TAGGED) != 0;
  row.waiting_tagged.set(tagged ? 1 : 0);
  if (!tagged) return;
  const auto* receive = is_receive ? static_cast<const Receive*>(request) : nullptr;
  row.waiting_tag.set(is_receive ? receive->tag : static_cast<const Send*>(request)->tag);
  row.waiting_ignore.set(is_receive ? receive->ignore : 0);
}

bool is_older(const Request& request, const Request* other) noexcept {
  return other == nullptr || request.born_ns < other->born_ns;
}

bool awaits_any_source(const Request& request) noexcept {
  return request.peer == nullptr && request.kind == RequestKind::receive &&
         request.state == RequestState::posted &&
         (static_cast<const Receive&>(request).flags & FI_TAGGED) != 0;
}

void publish_any_source(const Request* oldest, PeerStats& row) noexcept {
  row.waiting_for.set(static_cast<uint64_t>(oldest != nullptr ? WaitReason::message : WaitReason::nothing));
  row.waiting_since_ns.set(oldest != nullptr ? oldest->born_ns : 0);
  publish_tag(oldest, row);
}

}  // namespace

WaitReason Census::waiting_for(const Request& request) const noexcept {
  const Source* source = nullptr;
  if (request.kind == RequestKind::source) source = static_cast<const Source*>(&request);
  if (request.kind == RequestKind::send)
    source = pools_.sources.find(static_cast<const Send&>(request).transfer);
  const bool unmatched = source != nullptr && source->state == RequestState::announced &&
                         source->owner != nullptr && source->owner->kind == RequestKind::send;
  return unmatched ? WaitReason::match : wait_reason(request);
}

// Every live request has something that will move it on: a queue, a transfer, or an answer that is due.
bool Census::is_orphaned(const Request& request) const noexcept {
  if (request.state == RequestState::done || request.state == RequestState::failed) return true;
  if (request.kind == RequestKind::receive) {
    const auto& receive = static_cast<const Receive&>(request);
    if (request.state == RequestState::posted)
      return !receive.is_queued() && ((receive.flags & FI_MULTI_RECV) == 0 || receive.live_parts == 0);
    if (request.state == RequestState::assembling)
      return request.peer->receiver->assembly.receive != &receive;
    // The sink of a shared context's receive is in another engine.
    return !has_shared_inbox(member_of(*request.peer)) && pools_.sinks.find(receive.sink) == nullptr;
  }
  const bool connected = request.peer->outbox->channel != nullptr;
  if (request.kind == RequestKind::source || request.kind == RequestKind::sink) return !connected;
  const auto& transmit = static_cast<const Transmit&>(request);
  if (transmit.queue.is_linked()) return false;
  if (!connected) return true;
  if (request.state == RequestState::awaiting_reply) return request.peer->initiator->unanswered == 0;
  if (request.state != RequestState::transferring) return transmit.in_flight == 0;
  return request.kind == RequestKind::read ? pools_.sinks.find(transmit.transfer) == nullptr
                                           : pools_.sources.find(transmit.transfer) == nullptr;
}

std::vector<CensusEntry> Census::list(const Member* member) const {
  std::vector<CensusEntry> entries;
  const uint64_t now = now_ns();
  for_each_request([&](const Request& request) {
    if (!belongs_to(request, member)) return;
    entries.push_back(
        {request.kind, request.state, waiting_for(request),
         request.peer != nullptr ? std::optional(request.peer->identity->address) : std::nullopt,
         request.length, now - request.born_ns, is_orphaned(request)});
  });
  return entries;
}

void Census::report_at_close(const Member* member) const noexcept {
  for_each_request([&](const Request& request) {
    if (!belongs_to(request, member)) return;
    const std::string peer = request.peer != nullptr ? request.peer->identity->address.text() : "any";
    const uint64_t age_ms = (now_ns() - request.born_ns) / millisecond_ns;
    if (is_orphaned(request)) {
      PINION_WARN("internal error, please report it: leaked a {} request ({}, {} bytes, peer {}, {} ms old)",
                  name_of(request.kind), name_of(request.state), request.length, peer, age_ms);
    } else {
      PINION_INFO("closing drops a pending {} request ({}, {} bytes, peer {}, {} ms old)",
                  name_of(request.kind), name_of(request.state), request.length, peer, age_ms);
    }
  });
}

void Census::count(const Member& member) const noexcept {
  auto& live = member.stats->live_requests;
  for (Stat& count : live) count.set(0);
  for_each_request([&](const Request& request) {
    if (belongs_to(request, &member)) live[static_cast<size_t>(request.kind)].add();
  });
}

void Census::publish_totals() const noexcept {
  size_t in_use_bytes = 0;
  pools_.for_each([&in_use_bytes](const auto& pool) { in_use_bytes += pool.live_bytes(); });
  stats_.request_pool.in_use_bytes.set(in_use_bytes);
}

// Lists the peers that hold the most, and then those that have kept a request waiting longest.
void Census::survey_peers() noexcept {
  if (ticks_until_survey_ != 0) {
    --ticks_until_survey_;
    return;
  }
  size_t orphans = 0;
  const Request* any_source = nullptr;
  for_each_request([&](const Request& request) {
    orphans += is_orphaned(request) ? 1 : 0;
    if (awaits_any_source(request) && is_older(request, any_source)) any_source = &request;
    Peer* peer = request.peer;
    if (peer != nullptr && is_older(request, peer->survey->oldest)) peer->survey.edit().oldest = &request;
  });
  publish_any_source(any_source, stats_.any_source);
  size_t slots = 0;
  pools_.for_each([&slots](const auto& pool) { slots += pool.live() != 0 ? pool.capacity() : 0; });
  ticks_until_survey_ = slots / slots_per_tick;
  stats_.orphaned_requests.set(orphans);

  const auto rank = [](const Peer* peer) {
    return std::pair(peer->flow->account.held,
                     peer->survey->oldest != nullptr ? ~peer->survey->oldest->born_ns : 0);
  };
  constexpr size_t capacity = std::extent_v<decltype(EndpointStats::peer)>;
  std::array<const Peer*, capacity + 1> listed{};
  size_t count = 0;
  scheduler_.for_each_watched([&](const Peer& peer) {
    size_t place = count;
    for (; place > 0 && rank(listed[place - 1]) < rank(&peer); --place) listed[place] = listed[place - 1];
    listed[place] = &peer;
    count = std::min(count + 1, capacity);
  });
  for (size_t place = 0; place < count; ++place) publish(*listed[place], stats_.peer[place]);
  stats_.listed_peers.set(count);
  for_each_request([](const Request& request) {
    if (request.peer != nullptr) request.peer->survey.edit() = {};
  });
}

void Census::publish(const Peer& peer, PeerStats& row) const noexcept {
  const CreditAccount& account = peer.flow->account;
  const Request* oldest = peer.survey->oldest;
  row.address = peer.identity->address;
  row.unexpected_bytes.set(account.held);
  row.unexpected_peak_bytes.set(peer.flow->peak_held);
  row.granted_bytes.set(account.window);
  row.live_requests.set(peer.receiver->posted + peer.receiver->matched + peer.transmits->live +
                        peer.target->transfers);
  const WaitReason otherwise = lacks_credit(peer) ? WaitReason::credit : WaitReason::nothing;
  row.waiting_for.set(static_cast<uint64_t>(oldest != nullptr ? waiting_for(*oldest) : otherwise));
  row.waiting_since_ns.set(oldest != nullptr ? oldest->born_ns : scheduler_.clock_ns());
  publish_tag(oldest, row);
  row.starved.set(account.starved.is_linked() ? 1 : 0);
}

}  // namespace pinion
