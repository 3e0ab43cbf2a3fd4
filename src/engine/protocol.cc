#include "engine/protocol.h"

#include <algorithm>

#include "base/os/system.h"

namespace pinion {
namespace {

constexpr uint64_t tick_ns = 100 * millisecond_ns;
// now_ns() lags the timer by a kernel tick.
constexpr uint64_t clock_slack_ns = 10 * millisecond_ns;
constexpr unsigned polls_per_clock_read = 16;
constexpr size_t retries_per_poll = 16;

Stat& live(EndpointStats& stats, RequestKind kind) noexcept {
  return stats.live_requests[static_cast<size_t>(kind)];
}

// Senders must be held back before the heap is full. The rest is for loans and partly filled slabs.
size_t budget_of(const Settings& settings) noexcept {
  return std::min(settings.unexpected_max_bytes, SlabHeap::max_bytes / 2);
}

}  // namespace

std::unique_ptr<Engine> Engine::create(LinkSet links, const Settings& settings, const AddressTable& addresses,
                                       const RegionTable& regions, const Bindings& bindings) {
  return std::make_unique<Protocol>(std::move(links), settings, addresses, regions, bindings);
}

Protocol::Protocol(LinkSet links, const Settings& settings, const AddressTable& addresses,
                   const RegionTable& regions, const Bindings& bindings)
    : now_ns_(now_ns()),
      last_tick_ns_(now_ns_),
      bindings_(bindings),
      addresses_(addresses),
      regions_(regions),
      heap_(stats_->unexpected_pool),
      receives_(live(*stats_, RequestKind::receive), stats_->request_pool),
      sends_(live(*stats_, RequestKind::send), stats_->request_pool),
      writes_(live(*stats_, RequestKind::write), stats_->request_pool),
      reads_(live(*stats_, RequestKind::read), stats_->request_pool),
      atomics_(live(*stats_, RequestKind::atomic), stats_->request_pool),
      sources_(live(*stats_, RequestKind::source), stats_->request_pool),
      sinks_(live(*stats_, RequestKind::sink), stats_->request_pool),
      matchers_{Matcher(stats_->request_pool, heap_), Matcher(stats_->request_pool, heap_)},
      ledger_(budget_of(settings), settings.unexpected_strict, *this),
      links_(std::move(links.links)) {
  stats_->address = links.name;
  stats_->unexpected_budget_bytes.set(budget_of(settings));
  stats_->strict.set(ledger_.is_strict() ? 1 : 0);
  stats_->polled_ns.set(now_ns_);
  for (const auto& link : links_) {
    link->start(*this, stats_->traffic[static_cast<size_t>(link->kind())]);
    if (link->kind() != LinkKind::self) polled_links_.at(polled_link_count_++) = link.get();
  }
}

Protocol::~Protocol() {
  report_leaks();
  take_leave();
}

bool Protocol::progress() noexcept {
  if (--polls_until_clock_ == 0) [[unlikely]]
    check_clock();
  bool links_moved = false;
  for (size_t link = 0; link < polled_link_count_; ++link) links_moved |= polled_links_[link]->poll();
  bool worked = links_moved;
  if (!attention_.empty()) {
    serve_peers();
    worked = true;
  }
  // Serving makes no room. If it counted, the retries owed before a sleep would be owed again for ever.
  if (!blocked_.empty()) retry_blocked(links_moved);
  active_since_tick_ |= worked;
  return worked;
}

void Protocol::attend(Peer& peer) noexcept {
  if (std::exchange(peer.blocked, false)) peer.attention.unlink();
  if (!peer.attention.is_linked()) attention_.push_back(peer);
}

void Protocol::block(Peer& peer) noexcept {
  if (peer.attention.is_linked()) return;
  peer.blocked = true;
  blocked_.push_back(peer);
}

// It may free a peer that has no address, so no caller may hold on to one.
void Protocol::serve_peers() noexcept {
  decltype(attention_) round;
  round.splice(round.end(), attention_);
  while (!round.empty()) {
    Peer& peer = round.front();
    round.pop_front();
    if (!serve(peer)) {
      block(peer);
    } else if (peer.connection == Connection::none) {
      dispose_if_unused(peer);
    }
  }
}

// A few at each poll, in turn, so that a crowd of slow peers does not slow the others.
void Protocol::retry_blocked(bool room_may_have_come) noexcept {
  for (size_t count = 0; count < retries_per_poll && !blocked_.empty(); ++count) attend(blocked_.front());
  retries_are_owed_ = !blocked_.empty() && (retries_are_owed_ || room_may_have_come);
  serve_peers();
}

// Ends a call from the application that may have left something to send, or to wait for.
void Protocol::serve_now() noexcept {
  if (!attention_.empty()) serve_peers();
  active_since_tick_ = true;
  alarm_.ring();
}

// Returns false if the peer must be tried again because the channel had no room.
bool Protocol::serve(Peer& peer) noexcept {
  if (!peer.can_transmit()) return true;
  if (!flush_backlog(peer)) return false;
  bool finished = true;
  if (peer.connection == Connection::open) {
    if (!peer.fenced.empty()) lift_fence(peer);
    if (!peer.one_sided.empty()) finished &= pump_one_sided(peer);
    if (!peer.sends.empty()) finished &= pump_sends(peer);
  }
  if (!peer.copying.empty() || !peer.stalled_sinks.empty()) finished &= pump_transfers(peer);
  finished &= flush_credit(peer);
  return finished;
}

void Protocol::start_watching(Peer& peer) noexcept {
  watched_.push_back(peer);
  active_since_tick_ = true;
  alarm_.ring();
}

void Protocol::check_clock() noexcept {
  polls_until_clock_ = polls_per_clock_read;
  now_ns_ = now_ns();
  const uint64_t elapsed_ns = now_ns_ - last_tick_ns_;
  if (elapsed_ns < tick_ns) return;
  last_tick_ns_ = now_ns_;
  // A long gap is time in which the program computed, which earns a starved peer no loan.
  tick(std::min(elapsed_ns, 2 * tick_ns));
}

void Protocol::tick(uint64_t elapsed_ns) noexcept {
  active_since_tick_ = false;
  awaits_remote_node_ = false;
  for (const auto& link : links_) link->tick(now_ns_);
  ledger_.tick(elapsed_ns);
  for (auto next = watched_.begin(); next != watched_.end();) {
    Peer& peer = *next++;
    const bool awaited = peer.is_awaited() || peer.plea == CreditPlea::starved;
    if (awaited && peer.can_transmit() && peer.channel->kind == LinkKind::verbs) {
      awaits_remote_node_ = true;
      peer.channel->probe();
    }
    if (peer.removed && peer.channel != nullptr) {
      retire_if_idle(peer);
    } else if (!awaited && peer.held == 0) {
      peer.watched.unlink();
      if (peer.connection == Connection::none) dispose_if_unused(peer);
    }
  }
  for_each_pool(*this, [](auto& pool) { pool.trim(); });
  for (Matcher& each : matchers_) each.trim();
  publish_totals();
  publish_peers();
  stats_->polled_ns.set(now_ns_);
}

bool Protocol::needs_tick() const noexcept {
  bool trimming = false;
  for_each_pool(*this, [&trimming](const auto& pool) { trimming |= pool.wants_trim(); });
  return active_since_tick_ || awaits_remote_node_ || trimming || ledger_.needs_tick() ||
         std::ranges::any_of(links_, &Link::needs_tick);
}

int Protocol::wait_fd() { return alarm_.descriptor(links_); }

bool Protocol::prepare_sleep() noexcept {
  polls_until_clock_ = 1;
  if (std::exchange(retries_are_owed_, false)) {
    while (!blocked_.empty()) attend(blocked_.front());
  }
  if (!attention_.empty()) return false;
  const bool ticking = needs_tick();
  const uint64_t since_tick_ns = now_ns() - last_tick_ns_;
  if (ticking && since_tick_ns >= tick_ns) return false;
  for (const auto& link : links_) {
    if (link->prepare_sleep()) continue;
    // Its work may be new room, of which it tells only once.
    retries_are_owed_ = !blocked_.empty();
    return false;
  }
  alarm_.arm(ticking ? tick_ns - since_tick_ns + clock_slack_ns : 0);
  return true;
}

}  // namespace pinion
