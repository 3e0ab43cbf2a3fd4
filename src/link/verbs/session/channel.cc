// The life of a channel, and which queue pair carries what.
#include "link/verbs/session/channel.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"

namespace pinion::verbs {
namespace {

constexpr uint32_t min_rendezvous_bytes = 16384;
constexpr uint32_t segments_before_rendezvous = 4;
constexpr uint64_t probes_per_timeout = 8;
constexpr uint64_t linger_ns = 200 * millisecond_ns;
// For each of the two waits in abort().
constexpr uint64_t abort_wait_ns = 100 * millisecond_ns;

ChannelLimits limits_for(const Connection& connection, const Sizing& sizing) noexcept {
  const uint32_t packet_bytes = std::min<uint32_t>(sizing.packet_bytes, connection.remote.packet_bytes);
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

VerbsChannel::~VerbsChannel() { abandon_dial(); }

std::byte* VerbsChannel::reserve(size_t bytes) noexcept {
  return sends_ != nullptr ? sends_->reserve(bytes) : nullptr;
}

void VerbsChannel::commit(size_t bytes, CommitOptions options) noexcept { sends_->commit(bytes, options); }

bool VerbsChannel::expose(const void* address, size_t length, bool speculative, const Pin* hint,
                          Exposure& exposure) noexcept {
  if (sends_ == nullptr || messages_->connection().reads.served == 0) return false;
  RegistrationCache& cache = context_.cache;
  Pin pin;
  if (covers(hint, address, length, Access::remote_read)) {
    pin = *hint;
  } else if (speculative ? !cache.acquire_if_cheap(address, length, Access::remote_read, pin)
                         : cache.acquire_prefix(address, length, Access::remote_read, pin) != 0) {
    return false;
  }
  exposure.length = std::min(length, pin.covered_from(address, Access::remote_read));
  exposure.key = pin.keys().rkey;
  try {
    exposure.handle = context_.exposures.add(std::move(pin));
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

void VerbsChannel::withdraw(const Exposure& exposure) noexcept { context_.exposures.remove(exposure.handle); }

ssize_t VerbsChannel::read(void* into, size_t length, RemoteBuffer from, const Pin* hint,
                           uint64_t token) noexcept {
  if (sends_ == nullptr) return -FI_EAGAIN;
  if (messages_->connection().reads.issued == 0) return -FI_EOPNOTSUPP;
  const iovec local{into, length};
  return messages_->transfers().start_pinned({{&local, 1}, Access::local_write, from, false, hint, token});
}

int VerbsChannel::prepare_rma() noexcept {
  if (sends_ == nullptr || dial_ != nullptr) return -FI_EAGAIN;
  if (rma_) return 0;
  if (!limits.direct_rma) return -FI_EOPNOTSUPP;
  if (rma_error_ != 0) {
    // The first caller gets the error however late it comes, or its operation would dial for ever.
    if (rma_retry_ns_ == 0) rma_retry_ns_ = now_ns() + second_ns;
    if (now_ns() < rma_retry_ns_) return -rma_error_;
    rma_error_ = 0;
  }
  try {
    dial_ = &context_.connector.dial_rma(messages_->connection());
  } catch (const std::bad_alloc&) {
    return -FI_ENOMEM;
  }
  context_.tasks.wake_sleeper();
  return -FI_EAGAIN;
}

ssize_t VerbsChannel::start_rma(const Transfer& transfer) noexcept {
  const int status = prepare_rma();
  return status != 0 ? status : rma_->transfers().start(transfer);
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
  if (sends_ != nullptr) sends_->wake_peer();
}

void VerbsChannel::probe() noexcept {
  const uint64_t now = now_ns();
  if (sends_ == nullptr || now < next_probe_ns_) return;
  next_probe_ns_ = now + context_.peer_timeout_ns / probes_per_timeout;
  sends_->probe();
}

void VerbsChannel::close() noexcept {
  if (std::exchange(closed_by_owner_, true)) return;
  failure_ = {};
  if (messages_ != nullptr) messages_->mute();
  if (rma_) rma_->mute();
  if (state_ != State::open) return end({});
  state_ = State::flushing;
  sends_ = nullptr;
  abandon_dial();
  flush_due_ns_ = now_ns() + (has_unsent() ? context_.connector.retry_limit_ns() : linger_ns);
  if (rma_) rma_->sends().signal_tail();
  messages_->sends().signal_tail();
  // One round trip lets our adapter's acknowledgements leave before the disconnection can overtake them.
  messages_->sends().probe();
  context_.tasks.schedule(task_);
}

// A registration may outlive its exposure in the cache, so only breaking the queue pairs shuts the peer out.
void VerbsChannel::abort() noexcept {
  close();
  if (state_ == State::flushing && messages_->is_live()) messages_->wait_until_idle(now_ns() + abort_wait_ns);
  end({});
  if (messages_ != nullptr) context_.connector.stop_serving_rma(messages_->connection());
  // Until a request has been flushed, the adapter may still be using its buffer.
  const uint64_t deadline_ns = now_ns() + abort_wait_ns;
  for (ConnectedQp* qp : {messages_, rma_.get()}) {
    if (qp != nullptr && qp->sends().transfers_in_flight() != 0) qp->wait_until_idle(deadline_ns);
  }
}

void VerbsChannel::dial() {
  dial_ = &context_.connector.dial(peer_address);
  context_.tasks.wake_sleeper();
}

void VerbsChannel::abandon_dial() noexcept {
  if (dial_ != nullptr) context_.connector.abandon(*std::exchange(dial_, nullptr));
}

void VerbsChannel::open(ConnectedQp& messages) noexcept {
  abandon_dial();
  state_ = State::open;
  messages_ = &messages;
  sends_ = &messages.sends();
  messages.open(*this);
  peer_context = messages.connection().remote.context;
  limits = limits_for(messages.connection(), context_.sizing);
  context_.listener->on_opened(*this);
}

void VerbsChannel::on_dialled() {
  if (dial_->purpose == Purpose::rma) {
    rma_ = std::make_unique<ConnectedQp>(context_, *dial_, task_);
    rma_->open(*this);
  }
  dial_ = nullptr;
}

void VerbsChannel::on_dial_failed(Failure failure) noexcept {
  if (std::exchange(dial_, nullptr)->purpose == Purpose::messages) return end(failure);
  // Messages go on if they can; the probe decides whether the peer has gone.
  rma_error_ = failure.error == FI_ECONNREFUSED ? FI_ECONNRESET : failure.error;
  rma_retry_ns_ = 0;
  probe();
}

void VerbsChannel::end(Failure failure) noexcept {
  if (state_ == State::ending) return;
  state_ = State::ending;
  if (!closed_by_owner_) failure_ = failure;
  sends_ = nullptr;
  abandon_dial();
  if (rma_) rma_->disconnect(failure);
  if (messages_ != nullptr) messages_->disconnect(failure);
  context_.tasks.schedule(task_);
}

void VerbsChannel::detach() noexcept {
  end(messages_->failure());
  messages_ = nullptr;
}

bool VerbsChannel::has_unsent() const noexcept {
  return (messages_ != nullptr && messages_->has_unsent()) || (rma_ && rma_->has_unsent());
}

// The outcomes wait for the drain, since until then the adapter may still touch the buffers.
void VerbsChannel::advance_rma(uint64_t now) noexcept {
  if (!rma_->advance(now)) return;
  const int error = rma_->failure().error;
  rma_->report_remaining();
  rma_.reset();
  if (error == FI_ECONNRESET) probe();
}

bool VerbsChannel::advance(uint64_t now) noexcept {
  if (messages_ != nullptr && !messages_->is_live()) end(messages_->failure());
  if (rma_) advance_rma(now);
  if (state_ == State::flushing && (!has_unsent() || now >= flush_due_ns_)) end({});
  return state_ == State::ending && messages_ == nullptr && !rma_;
}

}  // namespace pinion::verbs
