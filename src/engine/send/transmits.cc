#include "engine/send/transmits.h"

namespace pinion {

template <class Pool, class Operation>
auto* Transmits::make(Pool& pool, Peer& peer, const Operation& operation) noexcept {
  TransmitState& state = peer.transmits.edit();
  const bool fenced = state.fenced_count != 0 || (operation.flags & FI_FENCE) != 0;
  auto* transmit = pool.make(fenced ? RequestState::fenced : RequestState::queued, &peer, operation.length);
  if (transmit == nullptr) [[unlikely]]
    return transmit;
  transmit->completions = &completions_;
  transmit->context = operation.context;
  transmit->flags = operation.flags;
  transmit->data = operation.data;
  ++state.live;
  if (fenced) {
    ++state.fenced_count;
    state.fenced.push_back(*transmit);
  }
  return transmit;
}

Transmit* Transmits::accept(Peer& peer, const SendOperation& operation) noexcept {
  Send* send = make(pools_.sends, peer, operation);
  if (send == nullptr) return nullptr;
  send->buffers.assign(operation.buffers);
  send->descriptor = operation.descriptor;
  send->tag = operation.tag;
  return keep(*send);
}

[[gnu::flatten]] Transmit* Transmits::accept(Peer& peer, const RmaOperation& operation) noexcept {
  Rma* rma = (operation.flags & FI_READ) != 0 ? make(pools_.reads, peer, operation)
                                              : make(pools_.writes, peer, operation);
  if (rma == nullptr) return nullptr;
  rma->buffers.assign(operation.buffers);
  rma->descriptor = operation.descriptor;
  rma->address = operation.address;
  rma->key = operation.key;
  return keep(*rma);
}

Transmit* Transmits::accept(Peer& peer, const AtomicOperation& operation) noexcept {
  Atomic* atomic = make(pools_.atomics, peer, operation);
  if (atomic == nullptr) return nullptr;
  atomic->buffers.assign(operation.operands);
  atomic->compares.assign(operation.compares);
  atomic->results.assign(operation.results);
  atomic->descriptor = 0;
  atomic->address = operation.address;
  atomic->key = operation.key;
  atomic->datatype = operation.datatype;
  atomic->op = operation.op;
  return keep(*atomic);
}

Transmit* Transmits::keep(Transmit& transmit) noexcept {
  const uint64_t flags = transmit.flags;
  if (has_cancelled_ || ordering_.is_wanted() || queued_inject_bytes_ != 0) [[unlikely]]
    keep_unusual(transmit);
  // An unattended request usually leaves during its call, unless it must wait for its match.
  const bool may_wait = !is_unattended(flags) || (flags & FI_MATCH_COMPLETE) != 0;
  if ((flags & FI_INJECT) != 0 && may_wait && !copy_injected_bytes(transmit)) {
    take_back(transmit);
    return nullptr;
  }
  if (!is_unattended(flags)) trace_state(transmit);
  scheduler_.watch(*transmit.peer);
  return &transmit;
}

bool Transmits::queue_inject(Transmit& transmit) noexcept {
  const size_t bytes = transmit.length + queued_inject_overhead;
  if (!summons_.has_helper() || queued_inject_bytes_ + bytes > max_queued_inject_bytes ||
      (transmit.copy == nullptr && !copy_injected_bytes(transmit))) {
    return false;
  }
  transmit.left_to_helper = true;
  transmit.peer->transmits.edit().queued_inject_bytes += bytes;
  if (std::exchange(queued_inject_bytes_, queued_inject_bytes_ + bytes) == 0)
    summons_.set_injects_queued(true);
  return true;
}

bool Transmits::are_all_copies(const Peer& peer) const noexcept {
  bool all = true;
  if (peer.transmits->live == 0) return all;
  pools_.for_each_request([&](const Transmit& transmit) {
    if (transmit.peer == &peer && (transmit.flags & (FI_INJECT | FI_READ)) != FI_INJECT) all = false;
  });
  return all;
}

void Transmits::keep_unusual(Transmit& transmit) noexcept {
  if (has_cancelled_ && transmit.context != nullptr) by_context_.push_back(transmit);
  if (transmit.state == RequestState::fenced || may_start(transmit)) return;
  TransmitState& state = transmit.peer->transmits.edit();
  transmit.state = RequestState::fenced;  // it has not been traced yet
  ++state.fenced_count;
  state.fenced.push_back(transmit);
}

Transmit* Transmits::begin_cancel(const void* context, const Completions* poster) noexcept {
  if (context == nullptr) return nullptr;
  if (!std::exchange(has_cancelled_, true)) {
    pools_.for_each_request([this](Transmit& transmit) {
      if (transmit.context != nullptr) by_context_.push_back(transmit);
    });
  }
  const auto hash_of = [](const Transmit& other) { return reinterpret_cast<uintptr_t>(other.context); };
  const auto is_it = [&](const Transmit& other) {
    return other.context == context && (poster == nullptr || other.completions == poster);
  };
  Transmit* transmit = by_context_.search(0, hash_of, reinterpret_cast<uintptr_t>(context), is_it);
  if (transmit != nullptr) mark_cancelled(*transmit);
  return transmit;
}

void Transmits::mark_cancelled(Transmit& transmit) noexcept {
  if (transmit.is_queued()) by_context_.remove(transmit);
  transmit.cancel = Transmit::Cancel::requested;
}

void Transmits::report_cancelled(Transmit& transmit) noexcept {
  transmit.cancel = Transmit::Cancel::reported;
  transmit.completions->transmit_ended(transmit, cancelled);
}

bool Transmits::copy_injected_bytes(Transmit& transmit) noexcept {
  if (transmit.kind == RequestKind::read) return true;
  const size_t length = transmit.length;
  const bool is_atomic = transmit.kind == RequestKind::atomic;
  auto* copy = static_cast<std::byte*>(heap_.allocate(is_atomic ? 2 * length : length));
  if (copy == nullptr) return false;
  Buffers none;
  Buffers& compares = is_atomic ? static_cast<Atomic&>(transmit).compares : none;
  const bool has_bytes = !transmit.buffers.view().empty();
  const bool has_compares = !compares.view().empty();
  if ((has_bytes && !try_copy_in(copy, transmit.buffers.view(), 0, length)) ||
      (has_compares && !try_copy_in(copy + length, compares.view(), 0, length))) {
    heap_.release(copy);
    return false;
  }
  transmit.copy = copy;
  transmit.descriptor = 0;
  if (has_bytes) transmit.buffers = {copy, length};
  if (has_compares) compares = {copy + length, length};
  return true;
}

// A send may complete long before its target handles it. Packets keep their order, but the adapter's RMA
// would pass it, so there the target is asked.
bool Transmits::is_flushed(Peer& peer) noexcept {
  TransmitState& state = peer.transmits.edit();
  if (state.flushing) return false;
  state.flushing = std::exchange(state.unflushed, false) && peer.outbox->channel->limits.direct_rma;
  if (state.flushing) outbox_.send_control(peer, wire::Prefix{wire::Kind::flush});
  return !state.flushing;
}

// Unlike a fence, an order does not wait for earlier messages to complete, which may need a later one to
// arrive.
bool Transmits::may_start(Transmit& transmit) noexcept {
  Peer& peer = *transmit.peer;
  if ((transmit.flags & FI_FENCE) != 0)
    return peer.transmits->live == peer.transmits->fenced_count && is_flushed(peer);
  if (transmit.kind == RequestKind::send) return !ordering_.message_would_pass(peer);
  return !ordering_.follows_messages(transmit) || (peer.sender->queue.empty() && is_flushed(peer));
}

bool Transmits::on_flushed(Peer& peer, const wire::Prefix& /*header*/) noexcept {
  scheduler_.schedule(peer);
  return std::exchange(peer.transmits.edit().flushing, false);
}

Transmit* Transmits::take_unfenced(Peer& peer) noexcept {
  TransmitState& state = peer.transmits.edit();
  if (state.fenced.empty()) return nullptr;
  Transmit& transmit = state.fenced.front();
  if (!may_start(transmit)) return nullptr;
  state.fenced.pop_front();
  --state.fenced_count;
  if (is_unattended(transmit.flags)) {
    transmit.state = RequestState::queued;  // untraced, since it may still be taken back
  } else {
    step(transmit, RequestState::queued);
  }
  return &transmit;
}

Transmit* Transmits::find(uint64_t token) const noexcept {
  const PoolId id = token_id(token);
  return pools_.with_pool(token_kind(token), [id](auto& pool) -> Transmit* { return pool.find(id); });
}

[[gnu::flatten]] void Transmits::finish(Transmit& transmit, Failure failure) noexcept {
  Peer& peer = *transmit.peer;
  if (transmit.state == RequestState::fenced) --peer.transmits.edit().fenced_count;
  step_to_end(transmit, failure);
  if (transmit.cancel == Transmit::Cancel::no) [[likely]] {
    transmit.completions->transmit_ended(transmit, failure);
  } else if (transmit.cancel == Transmit::Cancel::requested) {
    transmit.completions->transmit_ended(transmit, failure.error != 0 ? cancelled : failure);
  }
  release(transmit);
  if (peer.transmits->fenced_count != 0) [[unlikely]]
    scheduler_.schedule(peer);
}

void Transmits::finish_all(TransmitQueue& queue, Failure failure) noexcept {
  while (!queue.empty()) finish(queue.front(), failure);
}

void Transmits::take_back(Transmit& transmit) noexcept {
  if (transmit.state == RequestState::fenced) --transmit.peer->transmits.edit().fenced_count;
  release(transmit);
}

void Transmits::release(Transmit& transmit) noexcept {
  --transmit.peer->transmits.edit().live;
  if (transmit.is_queued()) [[unlikely]]
    by_context_.remove(transmit);
  if (transmit.copy != nullptr) heap_.release(transmit.copy);
  if (transmit.left_to_helper) [[unlikely]] {
    const size_t bytes = transmit.length + queued_inject_overhead;
    transmit.peer->transmits.edit().queued_inject_bytes -= bytes;
    queued_inject_bytes_ -= bytes;
    if (queued_inject_bytes_ == 0) summons_.set_injects_queued(false);
  }
  pools_.with_pool(transmit.kind, [&]<class T>(Pool<T>& pool) { pool.release(static_cast<T&>(transmit)); });
}

void Transmits::fail_started(Peer& peer, Failure failure) noexcept {
  TransmitState& state = peer.transmits.edit();
  state.unflushed = state.flushing = false;
  if (state.live == 0) return;
  pools_.for_each_request([&](Transmit& transmit) {
    if (transmit.peer == &peer && transmit.has_started()) finish(transmit, failure);
  });
}

void Transmits::fail_waiting(Peer& peer, Failure failure) noexcept {
  finish_all(peer.transmits.edit().fenced, failure);
}

}  // namespace pinion
