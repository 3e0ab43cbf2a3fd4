// The side that asks: resolution, request, and retries.
#include <algorithm>

#include "base/error.h"
#include "base/os/cancel_state.h"
#include "base/os/system.h"
#include "link/verbs/connect/connector.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint64_t first_attempt_ns = 2500 * millisecond_ns;
constexpr uint64_t first_backoff_ns = 20 * millisecond_ns;
// An application that polls rarely must not spend its whole deadline on one or two attempts.
constexpr uint32_t min_attempts = 3;

uint64_t doubled(uint64_t first_ns, uint32_t attempts, uint32_t max_doublings) noexcept {
  return first_ns << std::min(attempts - 1, max_doublings);
}

// So that the ranks of a job, which start together, do not retry together.
uint64_t jittered(uint64_t period_ns) noexcept { return period_ns + random_u64() % (period_ns / 2); }

}  // namespace

Connection& Connector::dial(const Address& peer) { return begin_dial(Purpose::messages, peer, 0); }

Connection& Connector::dial_rma(const Connection& messages) {
  return begin_dial(Purpose::rma, messages.peer, messages.serial);
}

Connection& Connector::begin_dial(Purpose purpose, const Address& peer, uint32_t related) {
  const UncancellableLock lock(mutex_);
  Connection& dial = table_.create(purpose, peer, true);
  dial.related = related;
  table_.set_phase(dial, Phase::queued);
  start_queued();
  return dial;
}

void Connector::abandon(Connection& dial) noexcept {
  const UncancellableLock lock(mutex_);
  if (dial.was_established) return;
  table_.erase(dial);
  start_queued();
}

void Connector::start_queued() noexcept {
  while (Connection* dial = table_.next_dial()) attempt(*dial);
}

// A dial waits while another connection to that peer exists: that one will serve, or must end first. An
// unconfirmed one may be a late copy of an abandoned request, so it is waited for only briefly.
bool Connector::must_yield(const Connection& dial, uint64_t now) noexcept {
  return dial.purpose == Purpose::messages &&
         std::ranges::any_of(table_.to_peer(dial.peer), [now](const Connection& other) {
           return other.phase > Phase::accepted ||
                  (other.phase == Phase::accepted && now < other.began_ns + first_attempt_ns);
         });
}

void Connector::attempt(Connection& dial) noexcept {
  const uint64_t now = now_ns();
  if (device_failure_) return end(dial, *device_failure_);
  if (must_yield(dial, now)) return suspend(dial, now + 1);
  if (dial.attempts++ == 0) dial.began_ns = now;
  table_.set_phase(dial, Phase::resolving, now + jittered(doubled(first_attempt_ns, dial.attempts, 2)));
  const Address target = routes_.target_for(dial.peer);
  const std::optional<Address> source = routes_.source_for(target);
  const int error = source ? channel_.resolve_address(*source, target, &dial, dial.id) : EAFNOSUPPORT;
  if (error != 0) on_unresolved(dial, error);
}

void Connector::handle_dial(Connection& dial, const CmEvent& event) noexcept {
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      if (const int error = resolve_route(*dial.id)) on_unresolved(dial, error);
      break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return request(dial);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      return on_reply(dial, event);
    case RDMA_CM_EVENT_REJECTED:
      return on_rejection(dial, event);
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return on_unresolved(dial, -event.status);
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DISCONNECTED:
      return retry(dial, {FI_ETIMEDOUT, "it did not answer any connection request"}, retry_limit_ns());
    default:
      break;
  }
}

void Connector::request(Connection& dial) noexcept {
  if (make_queue_pair(dial) != 0) {
    return retry(dial, {FI_ENOMEM, "the adapter cannot make another queue pair: check ulimit -l"},
                 peer_timeout_ns_);
  }
  if (dial.purpose == Purpose::messages) {
    dial.related = 0;
    for (const Connection& other : table_.to_peer(dial.peer)) {
      if (other.phase == Phase::accepted) dial.related = std::max(dial.related, other.remote.serial);
    }
  }
  table_.set_phase(dial, Phase::requested, dial.due_ns);
  const ReadDepths reads{device_.capacity().reads_issued, device_.capacity().reads_served};
  if (const int error = send_request(*dial.id, *dial.qp.handle, reads, make_hello(dial))) {
    retry(dial, {error, "rdma_cm did not send the connection request"}, peer_timeout_ns_);
  }
}

void Connector::on_reply(Connection& dial, const CmEvent& event) noexcept {
  std::optional<Refusal> fault = decode_hello(event.private_data(), dial.remote);
  if (!fault && dial.remote.purpose != dial.purpose) fault = Refusal::malformed;
  if (fault) return end(dial, {EPROTO, describe(*fault)});
  if (const int error = send_confirmation(*dial.id, *dial.qp.handle, agree_path(dial, event.offered))) {
    return retry(dial, {error, "the queue pair could not be made ready"}, peer_timeout_ns_);
  }
  if (dial.purpose == Purpose::messages) receives_->post_spares(*dial.qp.handle, dial.receives);
  establish(dial);
}

void Connector::on_rejection(Connection& dial, const CmEvent& event) noexcept {
  if (event.status == reject_no_listener) return end(dial, {FI_ECONNREFUSED, "nothing listens on that port"});
  const std::optional<Refusal> refusal = decode_refusal(event.private_data());
  // A full backlog looks the same as another program's refusal.
  if (!refusal)
    return retry(dial, {FI_ECONNREFUSED, "it rejects every connection request"}, peer_timeout_ns_);
  switch (*refusal) {
    case Refusal::crossed:
      return retry(dial, {FI_ETIMEDOUT, describe(*refusal)}, retry_limit_ns());
    case Refusal::busy:
      return retry(dial, {FI_ENOMEM, describe(*refusal)}, retry_limit_ns());
    case Refusal::no_connection:
      return end(dial, {FI_ECONNRESET, describe(*refusal)});
    case Refusal::version:
    case Refusal::malformed:
      return end(dial, {EPROTO, describe(*refusal)});
  }
}

void Connector::on_unresolved(Connection& dial, int error) noexcept {
  PINION_INFO("a path from {} could not be resolved: {}", device_.name(), error_text(error));
  if (error == EMFILE || error == ENFILE || error == ENOMEM) {
    return retry(dial, {error, "rdma_cm ran out of context"}, peer_timeout_ns_);
  }
  const Failure failure{FI_EHOSTUNREACH, "there is no RDMA path to its address"};
  const bool lasting = error == ENETUNREACH || error == ENODEV || error == EAFNOSUPPORT || error == EINVAL;
  if (lasting) return end(dial, failure);
  // Address resolution and the subnet manager both drop queries when a large job starts.
  retry(dial, failure, 2 * peer_timeout_ns_);
}

void Connector::retry(Connection& dial, Failure failure, uint64_t retry_limit_ns) noexcept {
  const uint64_t now = now_ns();
  if (dial.attempts >= min_attempts && now - dial.began_ns >= retry_limit_ns) return end(dial, failure);
  suspend(dial, now + jittered(doubled(first_backoff_ns, dial.attempts, 5)));
}

// Gives up the attempt and waits for the next. The peer never learnt of a usable queue pair, so there is
// nothing to drain.
void Connector::suspend(Connection& dial, uint64_t due_ns) noexcept {
  dial.qp = {};
  dial.id.reset();
  table_.set_phase(dial, Phase::waiting, due_ns);
}

void Connector::suspend_dials_to(const Address& peer) noexcept {
  for (Connection& other : table_.to_peer(peer)) {
    if (other.is_handshaking()) suspend(other, now_ns() + 1);
  }
}

}  // namespace pinion::verbs
