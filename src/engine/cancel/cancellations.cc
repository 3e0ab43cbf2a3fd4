#include "engine/cancel/cancellations.h"

#include <rdma/fi_errno.h>

namespace pinion {

bool Cancellations::cancel(const void* context, const Completions& poster) noexcept {
  Transmit* transmit = transmits_.begin_cancel(context, &poster);
  if (transmit != nullptr) cancel(*transmit);
  return transmit != nullptr;
}

void Cancellations::cancel(Transmit& transmit) noexcept {
  transmits_.mark_cancelled(transmit);
  scheduler_.schedule(*transmit.peer);
  if (!transmit.has_started()) {
    transmits_.finish(transmit, cancelled);
    return;
  }
  if (transmit.kind == RequestKind::send && transmit.state == RequestState::transferring) {
    const uint8_t flags = (transmit.flags & FI_TAGGED) != 0 ? wire::flag::tagged : 0;
    outbox_.send_control(*transmit.peer, wire::Amount{{wire::Kind::recall, flags}, transmit.transfer});
  }
  const uint64_t token = token_of(transmit);
  if (!try_allocating([&] { waiting_.push_back({token, now_ns()}); })) give_up(token, true);
}

void Cancellations::tick() noexcept {
  const uint64_t now = scheduler_.clock_ns();
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    if (now < waiting.since_ns + patience_ns) return transmits_.find(waiting.token) == nullptr;
    return give_up(waiting.token, now >= waiting.since_ns + abort_ns);
  });
  if (waiting_.empty()) waiting_ = std::vector<Waiting>();
}

// Returns whether the application has heard of the operation's end.
bool Cancellations::give_up(uint64_t token, bool may_abort) noexcept {
  Transmit* transmit = transmits_.find(token);
  if (transmit == nullptr) return true;
  const bool released = release_buffers(*transmit);
  transmit = transmits_.find(token);
  if (transmit == nullptr) return true;
  if (released) {
    transmits_.report_cancelled(*transmit);
  } else if (may_abort) {
    connections_.abort_started(
        *transmit->peer, {FI_ECONNABORTED, "its connection was broken off to cancel another operation"});
  }
  return released || may_abort;
}

// Returns whether nothing will touch them any more. The operation may end meanwhile.
bool Cancellations::release_buffers(Transmit& transmit) noexcept {
  if (transmit.state == RequestState::transferring) {
    return transmit.kind == RequestKind::read ? sinks_.abandon(transmit.transfer)
                                              : sources_.abandon(transmit.transfer);
  }
  if (transmit.kind != RequestKind::send) return initiator_.abandon(transmit);
  // No other message can start until the last segment has gone.
  return transmit.state != RequestState::sending || transmits_.keep_copy(transmit);
}

}  // namespace pinion
