#include "engine/protocol.h"

namespace pinion {
namespace {

// Nobody may ever poll for such an operation, so it must not wait in a queue.
bool is_unattended(uint64_t flags) noexcept {
  return (flags & (FI_INJECT | FI_COMPLETION | FI_READ)) == FI_INJECT;
}

}  // namespace

// Finds the peer of a new operation and starts to connect to it.
Peer* Protocol::admit(fi_addr_t index, uint64_t flags, int& error) noexcept {
  Peer* peer = resolve(index, error);
  if (peer == nullptr) return nullptr;
  const CompletionQueue* queue = bindings_.transmit_queue;
  if (peer->operations >= max_operations_per_peer || (queue != nullptr && queue->backlogged())) [[unlikely]] {
    progress();
    error = FI_EAGAIN;
  } else if (peer->connection == Connection::none) [[unlikely]] {
    error = std::exchange(peer->unreported_error, 0);
    if (error == 0 || !is_unattended(flags)) error = connect(*peer);
    // The channel to ourselves opens at its first poll, so even a first inject can leave.
    if (error == 0 && peer->channel->kind == LinkKind::self) links_[peer->link]->poll();
  }
  return error == 0 ? peer : nullptr;
}

// Frees the application's buffers, as FI_INJECT promises.
bool Protocol::keep_copy(Operation& operation) noexcept {
  const size_t length = operation.length;
  auto* copy = static_cast<std::byte*>(heap_.allocate(2 * length));
  if (copy == nullptr) return false;
  operation.copy = copy;
  operation.descriptor = 0;
  const auto move_to = [length](Buffers& buffers, std::byte* place) {
    if (buffers.pieces().empty()) return;
    gather(buffers.pieces(), 0, place, length);
    buffers.assign(place, length);
  };
  move_to(operation.buffers, copy);
  if (operation.kind == RequestKind::atomic) move_to(static_cast<Atomic&>(operation).compares, copy + length);
  return true;
}

ssize_t Protocol::submit(Operation& operation) noexcept {
  Peer& peer = *operation.peer;
  const uint64_t flags = operation.flags;
  const bool unattended = is_unattended(flags);
  const bool outlives_call = !unattended || (flags & FI_MATCH_COMPLETE) != 0;
  if ((flags & FI_INJECT) != 0 && operation.kind != RequestKind::read && outlives_call &&
      !keep_copy(operation)) {
    release(operation);
    return -FI_ENOMEM;
  }
  if (operation.state == RequestState::fenced) {
    operation.behind_fence = true;
    ++peer.fenced_operations;
    peer.fenced.push_back(operation);
  } else {
    enqueue(operation);
  }
  watch(peer);
  const uint64_t token = token_of(operation);
  const bool served = serve(peer);

  if (Operation* left = unattended ? find_operation(token) : nullptr;
      left != nullptr && !has_started(*left)) {
    step(*left, RequestState::failed);
    release(*left);
    peer.inject_waiting = !peer.connected;
    // Whatever is in the way clears through polling, which a program that only retries never does.
    progress();
    serve_now();
    return -FI_EAGAIN;
  }
  if (!served) block(peer);
  serve_now();
  return 0;
}

Operation* Protocol::find_operation(uint64_t token) const noexcept {
  const PoolId id = token_id(token);
  switch (token_kind(token)) {
    case RequestKind::send:
      return sends_.find(id);
    case RequestKind::write:
      return writes_.find(id);
    case RequestKind::read:
      return reads_.find(id);
    case RequestKind::atomic:
      return atomics_.find(id);
    default:
      return nullptr;
  }
}

void Protocol::enqueue(Operation& operation) noexcept {
  Peer& peer = *operation.peer;
  (operation.kind == RequestKind::send ? peer.sends : peer.one_sided).push_back(operation);
}

void Protocol::lift_fence(Peer& peer) noexcept {
  while (!peer.fenced.empty()) {
    auto& operation = static_cast<Operation&>(peer.fenced.front());
    if ((operation.flags & FI_FENCE) != 0 && peer.operations != peer.fenced_operations) return;
    peer.fenced.pop_front();
    operation.behind_fence = false;
    --peer.fenced_operations;
    step(operation, RequestState::queued);
    enqueue(operation);
  }
}

bool Protocol::pump_one_sided(Peer& peer) noexcept {
  while (!peer.one_sided.empty() && peer.unanswered < wire::max_unanswered) {
    Request& next = peer.one_sided.front();
    const bool started = next.kind == RequestKind::atomic ? start_atomic(static_cast<Atomic&>(next))
                                                          : start_rma(static_cast<Rma&>(next));
    if (!started) return false;
  }
  return true;
}

void Protocol::finish(Operation& operation, Failure failure) noexcept {
  Peer& peer = *operation.peer;
  uint64_t flags = operation.flags & (FI_READ | FI_WRITE);
  Counter* counter = flags == FI_READ ? bindings_.reads : bindings_.writes;
  if (operation.kind == RequestKind::send) {
    flags = FI_SEND | (operation.flags & (FI_MSG | FI_TAGGED));
    counter = bindings_.sends;
  } else {
    flags |= operation.kind == RequestKind::atomic ? FI_ATOMIC : FI_RMA;
  }
  const Completion completion{operation.context, flags, operation.length, nullptr, 0, 0, FI_ADDR_NOTAVAIL};

  if (failure.error == 0) [[likely]] {
    step(operation, RequestState::done);
    if ((operation.flags & FI_COMPLETION) != 0 && bindings_.transmit_queue != nullptr) {
      bindings_.transmit_queue->push(completion);
    }
    if (counter != nullptr) counter->add(1);
  } else {
    step(operation, RequestState::failed);
    report_error(bindings_.transmit_queue, completion, &peer, failure);
    if (counter != nullptr) counter->add_errors(1);
  }
  release(operation);
  if (!peer.fenced.empty()) [[unlikely]]
    attend(peer);
}

void Protocol::release(Operation& operation) noexcept {
  Peer& peer = *operation.peer;
  --peer.operations;
  if (operation.behind_fence) --peer.fenced_operations;
  if (operation.copy != nullptr) heap_.release(operation.copy);
  switch (operation.kind) {
    case RequestKind::send:
      return sends_.release(static_cast<Send&>(operation));
    case RequestKind::write:
      return writes_.release(static_cast<Rma&>(operation));
    case RequestKind::read:
      return reads_.release(static_cast<Rma&>(operation));
    default:
      return atomics_.release(static_cast<Atomic&>(operation));
  }
}

void Protocol::report_error(CompletionQueue* queue, const Completion& completion, const Peer* peer,
                            Failure failure, size_t overflow_bytes) noexcept {
  if (queue == nullptr) return;
  std::string text;
  try {
    if (peer != nullptr && !failure.reason.empty())
      text = describe(*peer) + ": " + std::string(failure.reason);
  } catch (const std::bad_alloc&) {
    text.clear();
  }
  queue->push_error(completion, failure.error, overflow_bytes, text.empty() ? failure.reason : text);
}

Protocol::Failure Protocol::failure_of(wire::Outcome outcome) noexcept {
  if (outcome == wire::Outcome::success) return {};
  if (outcome != wire::Outcome::denied) return {FI_EREMOTEIO, "it could not complete the transfer"};
  return {FI_EACCES,
          "it refused the access: the key is wrong or closed, or the region lacks the range or the right"};
}

}  // namespace pinion
