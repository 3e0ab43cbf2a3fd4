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
constexpr uint32_t max_backoff_doublings = 5;
// For a session's dial to a node that answers.
constexpr uint64_t patient_attempt_ns = 10 * second_ns;
// Firmware is slow to refuse a queue pair too, so thousands of dials do not each ask.
constexpr uint64_t shortage_pause_ns = 100 * millisecond_ns;
// An application that polls rarely must not spend its whole deadline on one or two attempts.
constexpr uint32_t min_attempts = 3;
// A user who wants a lost node reported soon does not want a large job's start to fail.
constexpr uint64_t overload_ns = 120 * second_ns;

constexpr Failure no_listener{FI_ECONNREFUSED, "nothing listens on that port"};
constexpr Failure no_listener_or_wrong_port{FI_ECONNREFUSED,
                                            "nothing listens on that port, or another port of its node "
                                            "answered ARP for it: ports that share a subnet "
                                            "need arp_ignore (run `pinion doctor` there)"};

// So that the ranks of a job, which start together, do not retry together.
uint64_t jittered(uint64_t period_ns) noexcept { return period_ns + random_u64() % (period_ns / 2); }

}  // namespace

Connection& Connector::dial(const Address& peer) {
  const UncancellableLock lock(mutex_);
  Connection& dial = table_.create(Purpose::messages, peer, true);
  dial.target = routes_.target_for(peer);
  enqueue(dial);
  start_queued();
  return dial;
}

Connection& Connector::dial_for(const Connection& first, Purpose purpose, uint8_t rail, const Address& target,
                                bool patient) {
  const UncancellableLock lock(mutex_);
  Connection& dial = table_.create(purpose, first.peer, true);
  dial.first_key = first.key;
  dial.related = first.serial;
  dial.rail = routes_.rails()[rail];
  dial.target = target == first.peer ? routes_.target_for(target) : target;
  if (purpose == Purpose::knock) dial.target.port = 0;
  dial.patient = patient;
  enqueue(dial);
  start_queued();
  return dial;
}

void Connector::enqueue(Connection& dial) noexcept {
  dial.wait_hook.unlink();
  if (dial.purpose == Purpose::messages) dial.rail = routes_.rail_for(dial.target, dial.detours);
  if (dial.rail == nullptr || dial.rail->failure() != nullptr)
    return end(dial, {FI_EIO, "every RDMA device that reaches it has failed or been removed"});
  table_.set_phase(dial, Phase::queued);
}

void Connector::abandon(Connection& dial) noexcept {
  const UncancellableLock lock(mutex_);
  if (dial.was_established) return;
  table_.erase(dial);
  start_queued();
}

void Connector::start_queued() noexcept {
  find_routes();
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
  if (must_yield(dial, now)) return suspend(dial, now + 1);
  if (dial.clocks.since_ns() == 0) dial.clocks.restart(now);
  if (refused_ns_ != 0 && now < refused_ns_ + shortage_pause_ns && !dial.makes_one_attempt())
    return starve(dial);
  table_.set_phase(dial, Phase::resolving, now + jittered(first_attempt_ns));
  const int error = resolve_address(dial, dial.target, dial.id);
  if (error == 0) return;
  ++dial.detours;
  on_unresolved(dial, error);
}

int Connector::resolve_address(Connection& dial, Address target, CmIdHandle& id) noexcept {
  const std::optional<Address> source = Routes::source_for(*dial.rail, target);
  if (!source) return EAFNOSUPPORT;
  target.scope = source->scope;
  return channel_.resolve_address(*source, target, &dial, id);
}

void Connector::handle_dial(Connection& dial, const CmEvent& event) noexcept {
  switch (event.type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
      return await_route(dial);
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
      return on_route(dial);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
      return on_reply(dial, event);
    case RDMA_CM_EVENT_REJECTED:
      return on_rejection(dial, event);
    case RDMA_CM_EVENT_ADDR_ERROR:
      ++dial.detours;
      return on_unresolved(dial, -event.status);
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return on_route_error(dial, -event.status);
    case RDMA_CM_EVENT_UNREACHABLE:
      // The kernel has run out of retries, and the process may only be stopped.
      if (dial.node_answers) return suspend(dial, now_ns() + 1);
      return on_silence(dial);
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DISCONNECTED:
      return on_silence(dial);
    default:
      break;
  }
}

void Connector::request(Connection& dial) noexcept {
  const uint64_t answer_ns = jittered(dial.patient ? patient_attempt_ns : first_attempt_ns);
  if (dial.purpose == Purpose::knock) {
    table_.set_phase(dial, Phase::requested, now_ns() + answer_ns);
    if (const int error = send_knock(*dial.id)) end(dial, {error, "rdma_cm did not send the request"});
    return;
  }
  if (make_queue_pair(dial) != 0) {
    refused_ns_ = now_ns();
    return starve(dial);
  }
  if (dial.purpose == Purpose::messages) {
    dial.related = 0;
    for (const Connection& other : table_.to_peer(dial.peer)) {
      if (other.phase == Phase::accepted) dial.related = std::max(dial.related, other.remote.serial);
    }
  }
  table_.set_phase(dial, Phase::requested, now_ns() + answer_ns);
  const DeviceLimits& limits = dial.rail->port.device.capacity();
  const ReadDepths reads{limits.reads_issued, limits.reads_served};
  if (const int error = send_request(*dial.id, *dial.qp.handle, reads, make_hello(dial))) {
    retry(dial, Obstacle::shortage, {error, "rdma_cm did not send the connection request"});
  }
}

// While queue pairs keep coming back, its turn will come, however many wait before it.
void Connector::starve(Connection& dial) noexcept {
  if (freed_ns_ >= dial.clocks.since_ns()) dial.clocks.restart(now_ns());
  retry(dial, Obstacle::shortage,
        {FI_ENOMEM, "the adapter cannot make another queue pair: all are in use, or ulimit -l is too low"});
  if (dial.phase == Phase::waiting) starved_.push_back(dial);
}

void Connector::on_queue_pair_freed() noexcept {
  refused_ns_ = 0;
  freed_ns_ = now_ns();
  if (starved_.empty()) return;
  enqueue(starved_.front());
  start_queued();
}

void Connector::on_reply(Connection& dial, const CmEvent& event) noexcept {
  std::optional<Refusal> fault = decode_hello(event.private_data(), dial.remote);
  if (!fault && (dial.remote.purpose != dial.purpose || !dial.qp.handle)) fault = Refusal::malformed;
  if (fault) return end(dial, {EPROTO, describe(*fault)});
  if (const int error = send_confirmation(*dial.id, *dial.qp.handle, agree_path(dial, event.offered))) {
    return retry(dial, Obstacle::shortage, {error, "the queue pair could not be made ready"});
  }
  if (dial.carries_packets()) dial.rail->receives.post_spares(*dial.qp.handle, dial.receives);
  establish(dial);
}

void Connector::on_rejection(Connection& dial, const CmEvent& event) noexcept {
  if (event.status == reject_no_listener || dial.purpose == Purpose::knock)
    return end(dial, routes_.share_subnet_of(dial.target) ? no_listener_or_wrong_port : no_listener);
  const std::optional<Refusal> refusal = decode_refusal(event.private_data());
  // A full backlog, as a stopped process has, looks the same as another program's refusal. But a peer whose
  // old connection still stands has not died.
  if (!refusal && dial.purpose == Purpose::replace) return end(dial, {FI_EAGAIN, "its backlog is full"});
  if (!refusal) {
    return retry(
        dial, Obstacle::backlog,
        {dial.purpose == Purpose::messages ? FI_ECONNREFUSED : FI_ETIMEDOUT,
         "it rejects every connection request: its backlog is full, or another program has that port"});
  }
  switch (*refusal) {
    case Refusal::crossed:
      return retry(dial, Obstacle::busy_peer, {FI_ETIMEDOUT, describe(*refusal)});
    case Refusal::busy:
      return retry(dial, Obstacle::busy_peer, {FI_ENOMEM, describe(*refusal)});
    case Refusal::no_connection:
      return end(dial,
                 {dial.purpose == Purpose::messages ? FI_ECONNREFUSED : FI_ECONNRESET, describe(*refusal)});
    case Refusal::not_polling:
      return end(dial, {FI_EAGAIN, describe(*refusal)});
    case Refusal::version:
    case Refusal::malformed:
      return end(dial, {EPROTO, describe(*refusal)});
  }
}

void Connector::on_silence(Connection& dial) noexcept {
  ++dial.detours;
  if (dial.phase == Phase::requested) paths_.forget(*dial.id);
  retry(dial, Obstacle::unreachable, {FI_ETIMEDOUT, "it did not answer any connection request"});
}

void Connector::on_unresolved(Connection& dial, int error) noexcept {
  PINION_INFO("a path from {} could not be resolved: {}", dial.rail->port.label, error_text(error));
  if (error == EMFILE || error == ENFILE || error == ENOMEM) {
    return retry(dial, Obstacle::shortage, {error, "rdma_cm ran out of context"});
  }
  const Failure failure{FI_EHOSTUNREACH, "there is no RDMA path to its address"};
  const bool lasting = error == ENETUNREACH || error == ENODEV || error == EAFNOSUPPORT || error == EINVAL;
  if (lasting && (dial.detours == 0 || dial.detours >= routes_.rails().size())) return end(dial, failure);
  // Address resolution drops queries when a large job starts.
  retry(dial, Obstacle::unreachable, failure);
}

void Connector::retry(Connection& dial, Obstacle obstacle, Failure failure) noexcept {
  const uint64_t now = now_ns();
  const DialClocks::Delay delay = dial.clocks.charge(obstacle, now);
  const uint64_t limit_ns =
      obstacle == Obstacle::unreachable ? peer_timeout_ns_ : std::max(peer_timeout_ns_, overload_ns);
  if (dial.makes_one_attempt() ||
      (delay.attempts >= min_attempts && delay.milliseconds * millisecond_ns >= limit_ns))
    return end(dial, failure);
  suspend(dial, now + jittered(first_backoff_ns << std::min(delay.attempts - 1, max_backoff_doublings)));
}

// Gives up the attempt and waits for the next. The peer never learnt of a usable queue pair, so there is
// nothing to drain.
void Connector::suspend(Connection& dial, uint64_t due_ns) noexcept {
  dial.qp = {};
  table_.release_id(dial);
  dial.knock.reset();
  dial.wait_hook.unlink();
  dial.node_answers = false;
  table_.set_phase(dial, Phase::waiting, due_ns);
}

void Connector::suspend_dials_to(const Address& peer) noexcept {
  for (Connection& other : table_.to_peer(peer)) {
    if (other.is_handshaking()) suspend(other, now_ns() + 1);
  }
}

}  // namespace pinion::verbs
