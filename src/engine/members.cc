#include "engine/members.h"

#include "observe/stats_fields.h"

namespace pinion {
namespace {

void pass_on(const Stat& count, Stat& published, Stat& sum) noexcept {
  sum.add(count.get() - published.get());
  published.set(count.get());
}

void copy(const PoolStats& from, PoolStats& to) noexcept {
  for (const auto field : {&PoolStats::in_use_bytes, &PoolStats::mapped_bytes, &PoolStats::peak_bytes})
    (to.*field).set((from.*field).get());
}

// The engine and its links count these themselves.
bool is_counted_by_engine(Stat TrafficStats::*field) noexcept {
  return field == &TrafficStats::connections || field == &TrafficStats::work_requests ||
         field == &TrafficStats::work_completions;
}

}  // namespace

Member& Members::add_transmitter(const Bindings& bindings) {
  return transmitters_.emplace_back(Member{Completions(bindings), own_.stats, &inbox_, own_.receiver});
}

Member& Members::add_connected(const Bindings& bindings, Inbox* shared) {
  std::unique_ptr<Connected> added(new Connected{{Completions(bindings), nullptr, shared, own_.receiver}});
  Member& member = added->member;
  member.stats = &added->stats;
  if (shared == nullptr) member.inbox = &added->inbox.emplace(member, inbox_.pool, heap_);
  connected_.emplace(&member, std::move(added));
  return member;
}

void Members::remove(Member& member) noexcept {
  if (const auto entry = connected_.find(&member); entry != connected_.end()) {
    publish(*entry->second);
    connected_.erase(entry);
  } else {
    transmitters_.remove_if([&member](const Member& each) { return &each == &member; });
  }
}

void Members::publish() const noexcept {
  for (const auto& entry : connected_) publish(*entry.second);
}

void Members::publish(const Connected& connected) const noexcept {
  pass_on(connected.stats.received_messages, connected.published_messages, own_.stats->received_messages);
  for (size_t link = 0; link < link_kind_count; ++link) {
    const TrafficStats& traffic = connected.stats.traffic[link];
    if (traffic.connections.get() == 0) continue;
    for (const auto& field : traffic_fields) {
      if (is_counted_by_engine(field.member)) continue;
      pass_on(traffic.*field.member, connected.published_traffic[link].*field.member,
              own_.stats->traffic[link].*field.member);
    }
  }
}

// The budget, the pools and the adapter's queues are shared, so their figures are the engine's.
void Members::complete_stats(const Member& member) const noexcept {
  const EndpointStats& shared = *own_.stats;
  EndpointStats& stats = *member.stats;
  stats.address = shared.address;
  stats.unexpected_budget_bytes.set(shared.unexpected_budget_bytes.get());
  stats.loaned_bytes.set(shared.loaned_bytes.get());
  copy(shared.unexpected_pool, stats.unexpected_pool);
  copy(shared.request_pool, stats.request_pool);
  for (size_t link = 0; link < link_kind_count; ++link) {
    stats.traffic[link].work_requests.set(shared.traffic[link].work_requests.get());
    stats.traffic[link].work_completions.set(shared.traffic[link].work_completions.get());
  }
  const Peer* peer = member.peer;
  if (peer == nullptr) return;
  stats.unexpected_messages.set(peer->receiver->unexpected);
  stats.unexpected_bytes.set(peer->flow->account.held);
  stats.unexpected_peak_bytes.set(peer->flow->peak_held);
  stats.peers.set(1);
  stats.connected_peers.set(peer->outbox->writable ? 1 : 0);
  stats.failed_peers.set(peer->connection->dead && peer->outbox->connection != 0 ? 1 : 0);
}

void Members::trim() noexcept {
  inbox_.trim();
  for (const auto& entry : connected_) {
    if (entry.second->inbox) entry.second->inbox->trim();
  }
}

}  // namespace pinion
