#include "engine/engine.h"

#include <rdma/fi_errno.h>

#include "base/os/system.h"

namespace pinion {
namespace {

void enqueue(Transmit& transmit) noexcept {
  transmit.kind == RequestKind::send ? Sender::enqueue(transmit) : RmaInitiator::enqueue(transmit);
}

}  // namespace

Engine::Engine(LinkSet links, const Settings& settings, const AddressTable& addresses,
               const RegionTable& regions, const Bindings& bindings)
    : peer_timeout_ns_(settings.peer_timeout_ns),
      links_(std::move(links.links)),
      waker_(scheduler_),
      heap_(stats_->unexpected_pool),
      pools_(*stats_, scheduler_.clock_ns()),
      members_(bindings, *stats_, receiver_, pools_.receives, heap_),
      peers_(addresses, stats_->peers, &member()),
      outbox_(scheduler_),
      flow_(settings, *stats_, scheduler_, outbox_),
      sources_(pools_.sources, regions, scheduler_, outbox_),
      sinks_(pools_.sinks, regions, scheduler_, outbox_),
      transmits_(pools_.transmits, heap_, scheduler_, outbox_, member().completions, summons_),
      sender_(scheduler_, flow_, transmits_, sources_),
      initiator_(regions, scheduler_, outbox_, transmits_, sources_, sinks_, settings.repeat_writes),
      target_(regions, outbox_, sources_, sinks_),
      receiver_(heap_, scheduler_, outbox_, flow_, sinks_),
      // Transfers come first, since the end of each ends its owner too.
      connections_(links_, {&sources_, &sinks_, &sender_, &initiator_, &transmits_, &receiver_}, *stats_,
                   peers_, scheduler_, outbox_, flow_, member().completions),
      idle_peers_(peers_, connections_),
      cancellations_(scheduler_, outbox_, transmits_, sources_, sinks_, initiator_, connections_),
      census_(pools_, *stats_, scheduler_) {
  stats_->address = links.name;
  stats_->polled_ns.set(scheduler_.clock_ns());
  for (const auto& link : links_) {
    link->count_rails_in(stats_->rail);
    link->start(*this, stats_->traffic[static_cast<size_t>(link->kind())]);
  }
}

Engine::~Engine() {
  census_.report_at_close();
  // Pending operations are dropped silently, and the polling below must not touch their buffers again.
  silence(member());
  closing_ = true;
  const bool shares_receives = has_shared_inbox(member());
  if (shares_receives) receiver_.drop_messages(member());
  const uint64_t deadline_ns = now_ns() + goodbye_ns;
  while (!connections_.say_goodbye_to_all() && now_ns() < deadline_ns) {
    pause_briefly();
    for (const auto& link : links_) link->poll();
  }
  links_.clear();
  if (shares_receives)
    Receiver::fail_matched(member(), {FI_ECANCELED, "the endpoint that got its message has closed"});
}

template <class Operation>
[[gnu::always_inline]] inline ssize_t Engine::try_transmit(const Member& member, const Operation& operation,
                                                           bool after_poll) noexcept {
  int error = 0;
  Peer* peer = member.peer != nullptr ? member.peer : peers_.resolve(operation.peer, error);
  if (peer != nullptr) error = admit(member, *peer, operation.flags);
  if (error != 0) {
    if (peer != nullptr) scheduler_.watch(*peer);  // so that a tick can free it
    return end_call(-error);
  }
  Transmit* transmit = transmits_.accept(*peer, operation);
  if (transmit == nullptr) return -FI_ENOMEM;
  transmit->completions = &member.completions;
  if (transmit->state == RequestState::queued) enqueue(*transmit);
  const uint64_t token = token_of(*transmit);
  serve(*peer);
  note_batch(operation.flags);

  transmit = is_unattended(operation.flags) ? transmits_.find(token) : nullptr;
  if (transmit == nullptr || transmit->has_started()) return end_call(0);
  const bool queued = after_poll && transmits_.queue_inject(*transmit);
  Connections::note_inject(*peer, !queued);
  if (queued) return end_call(0);
  transmits_.take_back(*transmit);
  return end_call(-FI_EAGAIN);
}

// A refusal has polled. That usually makes room, and is cheaper than a copy and a thread.
template <class Operation>
ssize_t Engine::transmit(const Member& member, const Operation& operation) noexcept {
  for (bool after_poll = false;; after_poll = true) {
    const ssize_t result = try_transmit(member, operation, after_poll);
    if (result != -FI_EAGAIN || after_poll || !summons_.has_helper()) [[likely]]
      return result;
  }
}

[[gnu::noinline]] ssize_t Engine::queue_send(const Member& member, const SendOperation& operation) noexcept {
  // Looked for only now, so that other sends pay nothing for named contexts.
  Peer* named = peers_.known_context(operation.peer);
  if (named == nullptr || named->connection->phase != Phase::open ||
      !sender_.try_send(*named, operation, member.completions)) {
    return transmit(member, operation);
  }
  note_batch(operation.flags);
  return 0;
}
ssize_t Engine::rma(const Member& member, const RmaOperation& operation) noexcept {
  return transmit(member, operation);
}
ssize_t Engine::atomic(const Member& member, const AtomicOperation& operation) noexcept {
  return transmit(member, operation);
}

// Returns 0 if the peer can take another transmit, and starts to connect to it.
int Engine::admit(const Member& member, Peer& peer, uint64_t flags) noexcept {
  if (peer.transmits->live >= max_operations_per_peer || member.completions.is_backlogged()) [[unlikely]]
    return FI_EAGAIN;
  if (peer.connection->phase != Phase::none) [[likely]]
    return 0;
  if (const int error = connections_.connect_to_transmit(peer, is_unattended(flags))) return error;
  // A link that has no other end opens its channel at the first poll, so even a first inject can leave.
  if (Link& link = *links_[peer.connection->link]; !link.accepts_connections()) link.poll();
  return 0;
}

[[gnu::noinline]] ssize_t Engine::receive_unusually(Inbox& inbox,
                                                    const ReceiveOperation& operation) noexcept {
  if ((operation.flags & (FI_PEEK | FI_CLAIM)) == FI_CLAIM)
    return end_call(Receiver::receive_claimed(inbox, operation));
  int error = 0;
  Peer* peer = operation.peer != FI_ADDR_UNSPEC ? peers_.resolve_source(operation.peer, error) : nullptr;
  if (error != 0) return -error;
  if ((operation.flags & FI_PEEK) != 0) {
    // A loop of peeks always finds an entry to read, so its reads of the queue may never poll.
    if (!Receiver::has_message(inbox, operation, peer)) progress();
    return end_call(Receiver::peek(inbox, operation, peer));
  }
  const Receiver::Posting posting = (operation.flags & FI_MULTI_RECV) != 0
                                        ? receiver_.post_multi_receive(inbox, operation, peer)
                                        : receiver_.post(inbox, operation, peer);
  if (peer != nullptr && peer->connection->dead && peer->receiver->posted != 0)
    connections_.connect_to_receive(*peer);
  return end_call(posting == Receiver::Posting::refused ? Receiver::refusal(inbox) : 0);
}

// Ends a call that may have left something to send, or to wait for. It may free a peer that has no index.
ssize_t Engine::end_call(ssize_t result) noexcept {
  // Whatever is in the way clears through polling, which a program that only retries never does.
  if (result == -FI_EAGAIN) [[unlikely]]
    progress();
  if (scheduler_.has_scheduled()) serve_scheduled();
  scheduler_.wake();
  return result;
}

void Engine::flush_links() noexcept {
  in_batch_ = false;
  for (const auto& link : links_) link->flush();
}

bool Engine::cancel(Member& member, void* context) noexcept {
  const bool receives = !has_shared_inbox(member);
  if (receives && Receiver::cancel(*member.inbox, context)) return true;
  const bool found = cancellations_.cancel(context, member.completions);
  // It goes on, so it does not count as found.
  if (!found && receives) Receiver::cancel_matched(*member.inbox, context);
  end_call(0);
  return found;
}

void Engine::address_inserted(fi_addr_t index) noexcept {
  if (Peer* peer = peers_.address_inserted(index)) Connections::forget_death(*peer);
}

void Engine::address_removed(fi_addr_t index) noexcept {
  Peer* peer = peers_.address_removed(index);
  if (peer == nullptr) return;
  connections_.dismiss(*peer);
  end_call(0);
}

void Engine::region_closing(const Region& region) noexcept {
  sinks_.region_closing(region);
  sources_.region_closing(region);
  if (scheduler_.has_scheduled()) end_call(0);
}

bool Engine::progress() noexcept {
  if (scheduler_.clock_is_due()) [[unlikely]]
    read_clock();
  bool links_moved = false;
  const Connections::LinkList& links = connections_.active_links();
  // By position, since a link may join meanwhile.
  for (size_t link = 0; link < links.size(); ++link) links_moved |= links[link]->poll();
  if (scheduler_.has_scheduled() || scheduler_.has_blocked()) [[unlikely]]
    return serve_after_poll(links_moved);
  scheduler_.note_work(links_moved);
  return links_moved;
}

// Apart from progress(), whose usual path then needs few registers.
[[gnu::noinline]] bool Engine::serve_after_poll(bool links_moved) noexcept {
  const bool worked = links_moved || scheduler_.has_scheduled();
  if (scheduler_.has_scheduled()) serve_scheduled();
  if (scheduler_.has_blocked()) {
    // Serving makes no room. If it counted, the retries owed before a sleep would be owed again for ever.
    scheduler_.retry_blocked(links_moved);
    serve_scheduled();
  }
  scheduler_.note_work(worked);
  return worked;
}

bool Engine::progress_as_helper(ProgressSource& driver) noexcept {
  helper_sees_ = &driver.attendance();
  scheduler_.read_clock_next();
  const bool worked = driver.progress();
  helper_sees_ = nullptr;
  return worked;
}

bool Engine::has_many_unread() noexcept {
  bool many = false;
  members_.for_each([&many](const Member& each) { many |= each.completions.has_many_unread(); });
  return many;
}

void Engine::end_sleep() noexcept {
  for (const auto& link : links_) link->end_sleep();
}

void Engine::abandon_buffers() noexcept {
  constexpr Failure exiting{FI_ECANCELED, "the process exits"};
  members_.for_each([&](Member& each) {
    each.completions.unbind();
    Receiver::cancel_all(*each.inbox, exiting);
  });
  target_.deny_all();
  // A transfer cannot be left out of a connection, so the injects to such a peer are lost with it.
  peers_.for_each([&](Peer& peer) {
    if (peer.receiver->matched != 0 || peer.target->transfers != 0 || !transmits_.are_all_copies(peer))
      connections_.abort(peer, exiting);
  });
}

bool Engine::injects_have_left() noexcept {
  flush_links();
  return queued_inject_bytes() == 0 && std::ranges::none_of(links_, &Link::has_unsent);
}

void Engine::serve_scheduled() noexcept {
  scheduler_.run([this](Peer& peer) {
    serve(peer);
    if (peer.connection->phase == Phase::none) peers_.free_if_unused(peer);
  });
}

// Lets each component send what it has for the peer. If one found no room, the peer is tried again.
void Engine::serve(Peer& peer) noexcept {
  if (!peer.outbox->writable) [[unlikely]] {
    if (peer.outbox->fault.error != 0) connections_.fail_connection(peer, peer.outbox->fault);
    return;
  }
  scheduler_.note_waiting(peer);
  if (!Outbox::serve(peer)) return scheduler_.block(peer);
  bool finished = true;
  if (peer.connection->phase == Phase::open) {
    do {
      if (!peer.initiator->queue.empty()) finished &= initiator_.serve(peer);
      if (!peer.sender->queue.empty()) finished &= sender_.serve(peer);
    } while (peer.transmits->fenced_count != 0 && release_fenced(peer));
  }
  if (!peer.deferred_sinks->empty()) finished &= sinks_.serve(peer);
  if (!peer.copying->empty()) finished &= sources_.serve(peer);
  if (!FlowControl::serve(peer) || !finished) scheduler_.block(peer);
}

[[gnu::noinline]] void Engine::read_clock() noexcept {
  if (const uint64_t elapsed_ns = scheduler_.take_tick()) tick(elapsed_ns);
  if (scheduler_.has_waiting()) waker_.poll(precise_now_ns());
}

// Returns whether there was any that no longer has to wait.
bool Engine::release_fenced(Peer& peer) noexcept {
  const uint32_t before = peer.transmits->fenced_count;
  while (Transmit* transmit = transmits_.take_unfenced(peer)) enqueue(*transmit);
  return peer.transmits->fenced_count != before && peer.outbox->writable;
}

void Engine::tick(uint64_t elapsed_ns) noexcept {
  for (const auto& link : links_) link->tick(scheduler_.clock_ns());
  const bool attended =
      helper_sees_ == nullptr || helper_sees_->take_poll(Attendance::timers) || helper_sees_->is_asleep();
  // A program that is computing is not stuck, so its peers need no loan.
  flow_.tick(attended ? elapsed_ns : 0);
  cancellations_.tick();
  idle_peers_.tick(scheduler_.clock_ns());
  awaits_remote_node_ = false;
  scheduler_.for_each_watched([this](Peer& peer) {
    const Peer& first = *peer.identity->first_context;
    const bool awaited = peer.is_awaited() || peer.identity->source->receiver->posted != 0 ||
                         peer.flow->asked == FlowState::Asked::and_waiting;
    if (awaited && peer.outbox->writable && peer.outbox->channel->limits.needs_probes) {
      awaits_remote_node_ = true;
      peer.outbox->channel->probe();
    } else if (awaited && peer.connection->given_up && peer.connection->phase == Phase::none) {
      awaits_remote_node_ = true;
      idle_peers_.await(peer, scheduler_.clock_ns());
    }
    if (first.identity->removed && peer.connection->channel != nullptr) {
      connections_.retire_if_idle(peer);
    } else if (!awaited && !peer.is_referenced()) {
      // Receives and removals name the first context, so the others must keep looking at it.
      if (&first == &peer) Scheduler::unwatch(peer);
      peers_.free_if_unused(peer);
    }
  });
  pools_.for_each([](auto& pool) { pool.trim(); });
  members_.trim();
  census_.survey_peers();
  std::ignore = stats();
  if (attended) stats_->polled_ns.set(scheduler_.clock_ns());
}

bool Engine::prepare_sleep() noexcept {
  bool needs_tick =
      awaits_remote_node_ || flow_.needs_tick() || cancellations_.needs_tick() || idle_peers_.needs_tick();
  pools_.for_each([&needs_tick](const auto& pool) { needs_tick |= pool.wants_trim(); });
  return scheduler_.prepare_sleep(links_, needs_tick,
                                  scheduler_.has_waiting() ? waker_.scan(precise_now_ns()) : 0);
}

const EndpointStats& Engine::stats() const noexcept {
  census_.publish_totals();
  members_.publish();
  stats_->loaned_bytes.set(flow_.loaned());
  return *stats_;
}

}  // namespace pinion
