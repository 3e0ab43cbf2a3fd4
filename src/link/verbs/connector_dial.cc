// The side that asks: resolution, request, and retries.
#include <algorithm>

#include "base/error.h"
#include "base/os/cancel_state.h"
#include "base/os/system.h"
#include "link/verbs/connector.h"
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

Address Connector::target_for(const Address& peer) const noexcept {
  Address target = peer;
  Address neighbour = hello_.name;
  neighbour.port = peer.port;
  if (neighbour.identity() == peer.identity()) target = neighbour;
  // The scope that came with a name is an interface of the peer's node.
  if (const std::optional<Address> source = source_for(target)) target.scope = source->scope;
  return target;
}

std::optional<Address> Connector::source_for(const Address& target) const noexcept {
  const auto suits = [&](const Address& own) {
    return own.family == target.family && own.is_link_local() == target.is_link_local();
  };
  const auto found = std::ranges::find_if(addresses_, suits);
  if (!suits(hello_.name) && found == addresses_.end()) return std::nullopt;
  Address source = suits(hello_.name) ? hello_.name : *found;
  source.port = 0;
  return source;
}

bool Connector::can_reach(const Address& peer) const noexcept {
  const Address target = target_for(peer);
  return peer.identity() != hello_.name.identity() && !target.is_loopback() && !target.is_wildcard() &&
         source_for(target);
}

Connection& Connector::dial(const Address& peer) { return begin_dial(Purpose::messages, peer, 0); }

Connection& Connector::dial_rma(const Connection& messages) {
  return begin_dial(Purpose::rma, messages.peer, messages.serial);
}

Connection& Connector::begin_dial(Purpose purpose, const Address& peer, uint32_t related) {
  const UncancellableLock lock(mutex_);
  Connection& dial = create(purpose, peer, true);
  dial.related = related;
  set_phase(dial, Phase::queued);
  start_queued();
  return dial;
}

void Connector::abandon(Connection& dial) noexcept {
  const UncancellableLock lock(mutex_);
  dial.dialler = nullptr;
  if (dial.was_established) return;
  erase(dial);
  start_queued();
}

void Connector::start_queued() noexcept {
  while (handshakes_ < max_handshakes && !queued_.empty()) attempt(queued_.front());
}

// The peer's own connection will serve, or must be out of the way first. One that stays unconfirmed may be
// the ghost of an abandoned request, and holds us up only briefly.
bool Connector::must_yield(const Connection& dial, uint64_t now) noexcept {
  return dial.purpose == Purpose::messages &&
         std::ranges::any_of(*connections_to(dial.peer), [now](const Connection& other) {
           return other.phase > Phase::accepted ||
                  (other.phase == Phase::accepted && now < other.began_ns + first_attempt_ns);
         });
}

void Connector::attempt(Connection& dial) noexcept {
  const uint64_t now = now_ns();
  if (breakdown_) return end(dial, *breakdown_);
  if (must_yield(dial, now)) return suspend(dial, now + 1);
  if (dial.attempts++ == 0) dial.began_ns = now;
  set_phase(dial, Phase::resolving, now + jittered(doubled(first_attempt_ns, dial.attempts, 2)));
  const Address target = target_for(dial.peer);
  const std::optional<Address> source = source_for(target);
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
      return retry(dial, {FI_ETIMEDOUT, "it did not answer any connection request"}, patience_ns());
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
    for (const Connection& other : *connections_to(dial.peer)) {
      if (other.phase == Phase::accepted) dial.related = std::max(dial.related, other.remote.serial);
    }
  }
  set_phase(dial, Phase::requested, dial.due_ns);
  const ReadDepths reads{device_.capacity().reads_issued, device_.capacity().reads_served};
  if (const int error = send_request(*dial.id, *dial.qp.handle, reads, introduce(dial))) {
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
  post_spare_receives(dial);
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
      return retry(dial, {FI_ETIMEDOUT, describe(*refusal)}, patience_ns());
    case Refusal::busy:
      return retry(dial, {FI_ENOMEM, describe(*refusal)}, patience_ns());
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
    return retry(dial, {error, "rdma_cm ran out of resources"}, peer_timeout_ns_);
  }
  const Failure failure{FI_EHOSTUNREACH, "there is no RDMA path to its address"};
  const bool lasting = error == ENETUNREACH || error == ENODEV || error == EAFNOSUPPORT || error == EINVAL;
  if (lasting) return end(dial, failure);
  // Address resolution and the subnet manager both drop queries when a large job starts.
  retry(dial, failure, 2 * peer_timeout_ns_);
}

void Connector::retry(Connection& dial, Failure failure, uint64_t patience_ns) noexcept {
  const uint64_t now = now_ns();
  if (dial.attempts >= min_attempts && now - dial.began_ns >= patience_ns) return end(dial, failure);
  suspend(dial, now + jittered(doubled(first_backoff_ns, dial.attempts, 5)));
}

// The peer never learnt of a usable queue pair, so there is nothing to drain.
void Connector::suspend(Connection& dial, uint64_t due_ns) noexcept {
  dial.qp = {};
  dial.id.reset();
  set_phase(dial, Phase::waiting, due_ns);
}

void Connector::suspend_dials_to(const Address& peer) noexcept {
  for (Connection& other : *connections_to(peer)) {
    if (other.phase == Phase::resolving || other.phase == Phase::requested) suspend(other, now_ns() + 1);
  }
}

}  // namespace pinion::verbs
