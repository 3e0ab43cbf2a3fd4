// The life of a channel, and which queue pair carries what.
#include "link/verbs/session/channel.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"
#include "link/verbs/session/stripes.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint32_t min_rendezvous_bytes = 16384;
constexpr uint32_t segments_before_rendezvous = 4;
// How long closing waits for acknowledgements when nothing of the application's depends on them.
constexpr uint64_t linger_ns = second_ns;
// For each of the two waits in abort().
constexpr uint64_t abort_wait_ns = 100 * millisecond_ns;

ChannelLimits limits_for(const Connection& connection) noexcept {
  const uint32_t packet_bytes =
      std::min<uint32_t>(connection.rail->sizing.packet_bytes, connection.remote.packet_bytes);
  const uint32_t payload_bytes = packet_bytes - packet_header_bytes;
  return {.packet_bytes = packet_bytes,
          .eager_bytes = payload_bytes,
          .segment_bytes = payload_bytes,
          .rendezvous_bytes = std::max(min_rendezvous_bytes, segments_before_rendezvous * payload_bytes),
          .direct_rma = connection.reads.issued != 0,
          .needs_probes = true,
          .peer_counts_rma = (connection.remote.features & counts_rma) != 0,
          .features = static_cast<uint16_t>(connection.remote.features & offered_features)};
}

}  // namespace

std::byte* VerbsChannel::reserve(size_t bytes) noexcept {
  SendQueue* sends = state_ == State::open ? session_->sends() : nullptr;
  return sends != nullptr ? sends->reserve(bytes) : nullptr;
}

void VerbsChannel::commit(size_t bytes, CommitOptions options) noexcept {
  session_->sends()->commit(bytes, options);
}

bool VerbsChannel::expose(const void* address, size_t length, bool speculative, const Pin* hint,
                          Exposure& exposure) noexcept {
  exposure = {};
  return is_open() && session_->first().reads.served != 0 &&
         expose_on_rails(context_, *session_, {const_cast<void*>(address), length}, speculative, hint,
                         exposure);
}

void VerbsChannel::withdraw(const Exposure& exposure) noexcept { context_.exposures.remove(exposure.handle); }

Lane* VerbsChannel::lane_for(Purpose purpose, uint8_t peer_rail) noexcept {
  for (Lane& lane : lanes_) {
    if (lane.serves(purpose, peer_rail)) return &lane;
  }
  const bool added = try_allocating([&] { lanes_.emplace_back(context_, task_, *this, purpose, peer_rail); });
  return added ? &lanes_.back() : nullptr;
}

ssize_t VerbsChannel::read(void* into, size_t length, RemoteBuffer from, const Pin* hint,
                           uint64_t token) noexcept {
  ConnectedQp* messages = is_open() ? session_->running() : nullptr;
  if (messages == nullptr) return -FI_EAGAIN;
  if (!limits.direct_rma) return -FI_EOPNOTSUPP;
  const OfferedRails offered = offered_rails(from);
  const uint8_t main = messages->connection().remote.rail;
  size_t spare =
      context_.settings.rails.value_or(max_stripes) - std::ranges::count(offered, main, &RailKey::rail);
  boost::container::static_vector<Stripe, max_stripes> stripes;
  bool expects_more = false;
  for (const RailKey& key : offered) {
    if (key.rail == main) {
      stripes.push_back({messages, key.rkey});
    } else if (Lane* lane = spare != 0 ? lane_for(Purpose::stripe, key.rail) : nullptr) {
      --spare;
      if (lane->qp() == nullptr) expects_more |= lane->connect(*session_);
      if (lane->qp() != nullptr && lane->qp()->is_live()) stripes.push_back({lane->qp(), key.rkey});
    }
  }
  if (is_device_memory(hint)) {
    const auto away =
        std::ranges::remove_if(stripes, [](const Stripe& one) { return !one.qp->transfers().takes_hints(); });
    stripes.erase(away.begin(), away.end());
    expects_more = false;
  }
  // The keys are of rails that the session has left since, or that cannot reach the buffer.
  if (stripes.empty()) return -FI_ENETDOWN;
  return read_stripe({stripes.data(), stripes.size()}, stripes.size() > 1 || expects_more, {into, length},
                     from.address, hint, token);
}

// Regions have keys on their owner's home rail only.
ssize_t VerbsChannel::start_rma(const Transfer& transfer) noexcept {
  if (!is_open()) return -FI_EAGAIN;
  if (!limits.direct_rma) return -FI_EOPNOTSUPP;
  Lane* lane = lane_for(Purpose::rma, 0);
  if (lane == nullptr) return -FI_ENOMEM;
  if (ConnectedQp* qp = lane->qp()) [[likely]]
    return qp->transfers().start(transfer);
  return lane->connect(*session_) ? -FI_EAGAIN : -FI_ENETDOWN;
}

ssize_t VerbsChannel::rma_write(std::span<const iovec> from, RemoteBuffer to, bool whole, const Pin* hint,
                                uint64_t token) noexcept {
  return start_rma({from, Access::local_read, to, whole, hint, token});
}

ssize_t VerbsChannel::rma_read(std::span<const iovec> into, RemoteBuffer from, const Pin* hint,
                               uint64_t token) noexcept {
  return start_rma({into, Access::local_write, from, false, hint, token});
}

void VerbsChannel::wake_peer() noexcept {
  if (ConnectedQp* qp = is_open() ? session_->running() : nullptr) qp->sends().wake_peer();
}

void VerbsChannel::probe() noexcept {
  if (is_open()) session_->probe(now_ns());
}

uint32_t VerbsChannel::activity() const noexcept {
  const auto of = [](const ConnectedQp* qp) {
    return qp != nullptr ? qp->received() + qp->sends().last_request() : 0;
  };
  uint32_t sum = session_ != nullptr ? of(session_->current()) : 0;
  for (const Lane& lane : lanes_) sum += of(lane.qp());
  return sum;
}

// Only the session knows the other rails, which a new one could not begin on.
bool VerbsChannel::is_replaceable() const noexcept {
  return is_open() && session_->sends() != nullptr &&
         session_->last_path() == session_->paths().all().front();
}

void VerbsChannel::close() noexcept {
  if (std::exchange(closed_by_owner_, true)) return;
  failure_ = {};
  if (session_ != nullptr) session_->mute();
  for (Lane& lane : lanes_) lane.mute();
  if (state_ != State::open) return end({});
  state_ = State::flushing;
  closed_ns_ = now_ns();
  for (const Lane& lane : lanes_) {
    if (lane.qp() != nullptr) lane.qp()->sends().signal_tail();
  }
  if (ConnectedQp* messages = session_->running()) {
    messages->sends().signal_tail();
    // One round trip lets our adapter's acknowledgements leave before the disconnection can overtake them.
    messages->sends().probe();
  }
  context_.tasks.schedule(task_);
}

// A registration may outlive its exposure in the cache, so only breaking the queue pairs shuts the peer out.
void VerbsChannel::abort() noexcept {
  close();
  if (ConnectedQp* messages = state_ == State::flushing ? session_->running() : nullptr)
    messages->wait_until_idle(now_ns() + abort_wait_ns);
  end({});
  // Until a request has been flushed, the adapter may still be using its buffer.
  const auto flush = [deadline_ns = now_ns() + abort_wait_ns](ConnectedQp* qp) {
    if (qp != nullptr && qp->sends().transfers_in_flight() != 0) qp->wait_until_idle(deadline_ns);
  };
  if (session_ != nullptr) flush(session_->current());
  for (const Lane& lane : lanes_) flush(lane.qp());
}

void VerbsChannel::dial() {
  dial_.reset(&context_.connector.dial(peer_address));
  context_.tasks.wake_sleeper();
}

void VerbsChannel::open(Session& session) noexcept {
  dial_.reset();
  state_ = State::open;
  session_ = &session;
  session.open(*this);
  peer_context = session.first().remote.context;
  limits = limits_for(session.first());
  context_.listener->on_opened(*this);
}

bool VerbsChannel::is_dialling(const Connection& connection) const noexcept {
  return dial_.get() == &connection ||
         std::ranges::any_of(lanes_, [&](const Lane& lane) { return lane.is_dialling(connection); });
}

void VerbsChannel::on_dialled(const Connection& connection) {
  if (dial_.get() == &connection) std::ignore = dial_.release();
  for (Lane& lane : lanes_) {
    if (lane.is_dialling(connection)) lane.on_dialled();
  }
}

void VerbsChannel::on_dial_failed(const Connection& connection, Failure failure) noexcept {
  if (dial_.get() == &connection) {
    std::ignore = dial_.release();
    return end(failure);
  }
  for (Lane& lane : lanes_) {
    if (lane.is_dialling(connection)) lane.on_dial_failed();
  }
  probe();  // which decides whether the peer has gone
}

void VerbsChannel::end(Failure failure) noexcept {
  if (state_ == State::ending) return;
  state_ = State::ending;
  if (!closed_by_owner_) failure_ = failure;
  dial_.reset();
  for (Lane& lane : lanes_) lane.end(failure);
  if (session_ != nullptr) session_->end(failure);
  context_.tasks.schedule(task_);
}

void VerbsChannel::detach() noexcept {
  end(session_->failure());
  session_ = nullptr;
}

bool VerbsChannel::has_unsent() const noexcept {
  const auto is_busy = [](const Lane& lane) { return lane.qp() != nullptr && lane.qp()->has_unsent(); };
  return (session_ != nullptr && !peer_has_left &&
          session_->unacknowledged_packets() > (ends_in_farewell ? 1 : 0)) ||
         std::ranges::any_of(lanes_, is_busy);
}

bool VerbsChannel::has_flushed(uint64_t now) const noexcept {
  if (has_unsent()) return now >= closed_ns_ + context_.settings.peer_timeout_ns;
  // With nothing to lose, the end of a queue pair is not worth a redial.
  const ConnectedQp* messages = session_->running();
  return messages == nullptr || (session_->sends() != nullptr && !messages->has_unsent()) ||
         now >= closed_ns_ + linger_ns;
}

bool VerbsChannel::advance(uint64_t now) noexcept {
  if (session_ != nullptr && session_->has_ended()) end(session_->failure());
  for (Lane& lane : lanes_) lane.advance(state_ == State::ending ? nullptr : session_, now);
  if (state_ == State::flushing && has_flushed(now)) {
    if (has_unsent()) {
      PINION_WARN("an endpoint closed with packets that {} did not take within FI_PINION_PEER_TIMEOUT",
                  peer_address.text());
    }
    end({});
  }
  return state_ == State::ending && session_ == nullptr && std::ranges::none_of(lanes_, &Lane::qp);
}

bool VerbsChannel::needs_tick() const noexcept {
  return state_ >= State::flushing || std::ranges::any_of(lanes_, &Lane::needs_tick);
}

}  // namespace pinion::verbs
