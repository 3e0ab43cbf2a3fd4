// Packets, and the life of a channel.
#include "link/verbs/channel.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/os/system.h"

namespace pinion::verbs {
namespace {

constexpr uint32_t min_rendezvous_bytes = 16384;
constexpr uint32_t segments_before_rendezvous = 4;
constexpr uint64_t probes_per_timeout = 8;
constexpr uint64_t farewell_ns = 200 * millisecond_ns;

ChannelLimits limits_for(const Connection& connection, const Sizing& sizing) noexcept {
  const uint32_t packet_bytes = std::min<uint32_t>(sizing.packet_bytes, connection.remote.packet_bytes);
  const uint32_t payload_bytes = packet_bytes - packet_header_bytes;
  return {.packet_bytes = packet_bytes,
          .eager_bytes = payload_bytes,
          .segment_bytes = payload_bytes,
          .rendezvous_bytes = std::max(min_rendezvous_bytes, segments_before_rendezvous * payload_bytes),
          .direct_rma = connection.reads.issued != 0,
          .needs_probes = true,
          .peer_counts_rma = (connection.remote.capabilities & counts_rma) != 0,
          .features = static_cast<uint16_t>(connection.remote.capabilities & offered_features)};
}

void retire_if_refused(Lane& lane) noexcept {
  if (const int error = lane.sends.post_error()) lane.retire({error, "the adapter refused a work request"});
}

}  // namespace

VerbsChannel::~VerbsChannel() { abandon_dial(); }

std::byte* VerbsChannel::reserve(size_t bytes) noexcept {
  return sends_ != nullptr ? sends_->reserve(bytes) : nullptr;
}

void VerbsChannel::commit(size_t bytes, CommitOptions options) noexcept { sends_->commit(bytes, options); }

void VerbsChannel::probe() noexcept {
  const uint64_t now = now_ns();
  if (sends_ == nullptr || now < next_probe_ns_) return;
  next_probe_ns_ = now + resources_.peer_timeout_ns / probes_per_timeout;
  sends_->probe();
}

void VerbsChannel::close() noexcept {
  if (std::exchange(closed_by_owner_, true)) return;
  failure_ = {};
  if (messages_ != nullptr) messages_->reported = nullptr;
  if (rma_) rma_->reported = nullptr;
  if (state_ != State::open) return end({});
  state_ = State::flushing;
  sends_ = nullptr;
  abandon_dial();
  flush_due_ns_ = now_ns() + (has_unsent() ? resources_.connector.patience_ns() : farewell_ns);
  if (rma_) rma_->sends.settle();
  messages_->sends.settle();
  // One round trip lets our adapter's acknowledgements leave before the disconnection can overtake them.
  messages_->sends.probe();
  resources_.schedule(chore_);
}

void VerbsChannel::dial() {
  dial_ = &resources_.connector.dial(peer_address);
  dial_->dialler = this;
  resources_.wake_sleeper();
}

void VerbsChannel::abandon_dial() noexcept {
  if (dial_ != nullptr) resources_.connector.abandon(*std::exchange(dial_, nullptr));
}

void VerbsChannel::open(Lane& messages) noexcept {
  abandon_dial();
  state_ = State::open;
  messages_ = &messages;
  sends_ = &messages.sends;
  messages.channel = messages.reported = this;
  limits = limits_for(messages.connection(), resources_.sizing);
  resources_.listener->on_opened(*this);
}

void VerbsChannel::on_dialled() {
  if (dial_->purpose == Purpose::rma) {
    rma_ = std::make_unique<Lane>(resources_, *dial_, chore_);
    rma_->channel = rma_->reported = this;
  }
  std::exchange(dial_, nullptr)->dialler = nullptr;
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
  if (rma_) rma_->retire(failure);
  if (messages_ != nullptr) messages_->retire(failure);
  resources_.schedule(chore_);
}

void VerbsChannel::finish_work(Lane& lane, Work& work, int error) noexcept {
  const bool wanted = work.is_transfer && lane.reported != nullptr;
  const uint64_t token = work.token;
  if (wanted && error == 0 && !work.scatter.empty()) {
    const std::byte* next = buffer_of(work).data;
    for (const iovec& piece : work.scatter) {
      std::memcpy(piece.iov_base, next, piece.iov_len);
      next += piece.iov_len;
    }
  }
  if (work.is_transfer && awaiting_pins_ == &lane) awaiting_pins_ = nullptr;
  lane.sends.discard(work);
  if (wanted) resources_.listener->on_transfer(*this, token, error);
}

void VerbsChannel::report(Lane& lane, uint32_t confirmed) noexcept {
  while (Work* work = lane.sends.finished_work()) finish_work(lane, *work, 0);
  if (confirmed != 0 && lane.reported != nullptr) resources_.listener->on_confirmed(*this, confirmed);
  if (state_ == State::flushing) resources_.schedule(chore_);
}

void VerbsChannel::detach() noexcept {
  end(messages_->failure());
  messages_ = nullptr;
}

bool VerbsChannel::has_unsent() const noexcept {
  const auto is_busy = [](const Lane* lane) {
    return lane != nullptr && lane->is_live() && lane->sends.in_flight() != 0;
  };
  return is_busy(messages_) || is_busy(rma_.get());
}

// The outcomes wait for the drain, since until then the adapter may still touch the buffers.
void VerbsChannel::advance_rma(uint64_t now) noexcept {
  retire_if_refused(*rma_);
  if (!rma_->advance(now)) return;
  const int error = rma_->failure().error;
  while (Work* work = rma_->sends.remaining_work()) {
    finish_work(*rma_, *work, rma_->sends.outcome_of(*work, error != 0 ? error : FI_ECANCELED));
  }
  rma_.reset();
  if (error == FI_ECONNRESET) probe();
}

bool VerbsChannel::advance(uint64_t now) noexcept {
  if (messages_ != nullptr) {
    retire_if_refused(*messages_);
    if (!messages_->is_live()) end(messages_->failure());
  }
  if (rma_) advance_rma(now);
  if (state_ == State::flushing && (!has_unsent() || now >= flush_due_ns_)) end({});
  return state_ == State::ending && messages_ == nullptr && !rma_;
}

}  // namespace pinion::verbs
