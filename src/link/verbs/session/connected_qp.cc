// The completions of one queue pair, and the steps of draining it.
#include "link/verbs/session/connected_qp.h"

#include <bit>

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

// Some drivers never raise the event.
constexpr uint64_t last_receive_ns = 250 * millisecond_ns;
constexpr uint64_t drain_ns = 2 * second_ns;
// 8 MB/s: a small share of a congested port.
constexpr uint64_t slowest_ns_per_byte = 125;

Failure failure_of(ibv_wc_status status) noexcept {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
      return {FI_ECONNRESET, "its adapter stopped answering: the node, its port or the network is down"};
    case IBV_WC_WR_FLUSH_ERR:
      return {FI_ECONNRESET, "the connection broke"};
    default:
      return {FI_EIO, ibv_wc_status_str(status)};
  }
}

}  // namespace

ConnectedQp::ConnectedQp(LinkContext& context, Connection& connection, Task& task)
    : sends_(connection.rail->sends,
             {.qp = connection.qp,
              .key = connection.key,
              .depth = connection.rail->sizing.send_depth,
              .for_lane = !connection.carries_packets(),
              .peer_scratch = {connection.remote.scratch_address, connection.remote.scratch_key}},
             context.tasks, task),
      transfers_(sends_, connection.rail->sends.buffers(), connection.rail->port.cache,
                 connection.rail->port.device.capacity(), connection.rail->index == 0),
      rail_(*connection.rail),
      context_(context),
      connection_(connection),
      task_(task),
      shares_receives_(connection.carries_packets() && rail_.sizing.shared_receives),
      last_receive_(!shares_receives_),
      slots_(connection.receives) {
  rail_.qps.add(number(), *this);
  if (!connection.carries_packets() || shares_receives_) return;
  if (!rail_.receives.post_first_buffers(*connection.qp.handle, slots_)) {
    disconnect({FI_ENOMEM, "there is no pinned memory left for its receive buffers: raise ulimit -l"});
  }
  rail_.receives.refill_spares();
}

ConnectedQp::~ConnectedQp() {
  sends_.stop();
  rail_.qps.remove(number());
  connection_.outlives_qp ? context_.connector.destroy_queue_pair(connection_)
                          : context_.connector.release(connection_);
  sends_.release_all();
  rail_.receives.take_back(slots_);
  rail_.receives.take_back_stream_buffers(stream_slots_);
  if (!shares_receives_) return;
  for (const HeldPacket& packet : held_) rail_.receives.recycle(packet.slot);
}

bool ConnectedQp::is_stalled(uint64_t patience_ns, uint64_t now) const noexcept {
  const uint64_t silent_ns = sends_.silent_ns(now);
  return is_live() && silent_ns >= patience_ns &&
         silent_ns >= patience_ns + sends_.bytes_before_completion() * slowest_ns_per_byte;
}

void ConnectedQp::on_event(const ConnectionEvent& event) noexcept {
  established_ |= event.established;
  last_receive_ |= event.last_receive;
  if (event.ended) disconnect(event.failure);
  schedule();
}

void ConnectedQp::hold(HeldPacket packet) noexcept {
  if (!std::exchange(established_, true)) context_.connector.confirm(connection_);
  // None may follow one that was dropped.
  if (failure_.error == FI_ENOMEM || !try_allocating([&] { held_.push_back(packet); })) {
    disconnect({});
    failure_ = {FI_ENOMEM, "there was no memory for its first packets"};
    recycle(packet.slot);
  }
  schedule();
}

// One poll has found all its buffers used, so the peer may be waiting for more.
void ConnectedQp::look_for_burst() noexcept {
  size_t used = 0;
  for (int i = 0; i < rail_.cq.batch_size(); ++i) {
    if (rail_.cq[i].qp_num == number() && (rail_.cq[i].opcode & IBV_WC_RECV) != 0) ++used;
  }
  if (used < max_peer_receives) return;
  has_seen_burst_ = true;
  const uint32_t depth = std::min(stream_receives, rail_.port.device.capacity().queue_depth);
  rail_.receives.post_stream_buffers(*connection_.qp.handle, depth - max_peer_receives, stream_slots_);
}

void ConnectedQp::recycle_own(uint32_t slot) noexcept {
  if (is_live()) {
    if (!has_seen_burst_) look_for_burst();
    const int error = rail_.receives.post(*connection_.qp.handle, slot);
    if (error == 0) return;
    disconnect({error, "the adapter refused a receive buffer"});
  }
  ++idle_slots_;
  schedule();
}

void ConnectedQp::on_other_receive(const ibv_wc& completion) noexcept {
  const auto slot = static_cast<uint32_t>(completion.wr_id);
  if (completion.status != IBV_WC_SUCCESS) {
    disconnect(failure_of(completion.status));
  } else if (completion.opcode == IBV_WC_RECV) {
    const HeldPacket packet{slot, completion.byte_len, (completion.wc_flags & IBV_WC_WITH_IMM) != 0};
    return opened_ ? take(packet) : hold(packet);
  }
  recycle(slot);
}

void ConnectedQp::take(HeldPacket packet) noexcept {
  if (!packet.is_report && is_reported())
    return deliver(*context_.listener, rail_, packet.slot, packet.bytes);
  if (!packet.is_report) {
    ++received_;
  } else if (reports_ != nullptr) {
    reports_->on_report(decode_report({rail_.receives.data(packet.slot), packet.bytes}));
  }
  recycle(packet.slot);
}

void ConnectedQp::deliver_held() noexcept {
  for (const HeldPacket& packet : std::exchange(held_, {})) take(packet);
}

void ConnectedQp::on_send_completion(RequestId id, ibv_wc_status status) noexcept {
  if (!sends_.owns(id)) return;
  if ((id.flags & RequestId::is_drain) != 0) {
    stage_ = std::max(stage_, Stage::drained);
    return schedule();
  }
  if (status != IBV_WC_SUCCESS) disconnect(failure_of(status));
  const uint32_t confirmed = status == IBV_WC_SUCCESS ? sends_.on_success(id) : sends_.on_error(id, status);
  while (Work* work = sends_.finished_work()) finish(*work, 0);
  if (!is_reported()) return schedule();  // a closing channel waits for its last request
  if (schedules_at_completions_) schedule();
  if (confirmed != 0) context_.listener->on_confirmed(*reported_, confirmed);
}

void ConnectedQp::finish(Work& work, int error) noexcept {
  const bool wanted = work.is_transfer && is_reported();
  const uint64_t token = work.token;
  if (work.is_report) schedule();
  transfers_.finish(work, wanted && error == 0);
  if (wanted) context_.listener->on_transfer(*reported_, token, error);
}

void ConnectedQp::report_remaining() noexcept {
  while (Work* work = sends_.remaining_work()) {
    const int outcome = sends_.outcome_of(*work, FI_ENETDOWN);
    // One bad key says nothing about the reads of other messages.
    finish(*work, outcome == FI_ECANCELED && connection_.purpose != Purpose::rma ? FI_ENETDOWN : outcome);
  }
}

// Completions are only looked at here. The next poll handles them, in their order.
void ConnectedQp::wait_until_idle(uint64_t deadline_ns) noexcept {
  const auto is_last = [this](const ibv_wc& completion) {
    return completion.qp_num == number() && sends_.is_last(std::bit_cast<RequestId>(completion.wr_id));
  };
  while (!sends_.is_idle() && !rail_.cq.has_seen(is_last) && now_ns() < deadline_ns) {
    if (!rail_.cq.read_ahead()) pause_briefly();
  }
}

void ConnectedQp::disconnect(Failure failure) noexcept {
  if (!is_live()) return;
  failure_ = failure;
  stage_ = Stage::awaiting_last_receive;
  due_ns_ = now_ns() + last_receive_ns;
  sends_.stop();
  context_.connector.disconnect(connection_);
  schedule();
}

// The drain request completes after the last receive, so nothing of this queue pair is behind it.
// Destroying the queue pair any earlier would let the driver drop completions, and their buffers with them.
bool ConnectedQp::advance(uint64_t now) noexcept {
  if (const int error = sends_.post_error()) disconnect({error, "the adapter refused a work request"});
  if (is_live()) return false;
  if (stage_ == Stage::awaiting_last_receive) {
    if (!last_receive_ && !context_.is_closing() && now < due_ns_) return false;
    stage_ = Stage::posting_drain;
    due_ns_ = now + drain_ns;
  }
  if (stage_ == Stage::posting_drain && sends_.post_drain()) {
    stage_ = Stage::awaiting_drain;
    due_ns_ = now + drain_ns;
  }
  if (stage_ != Stage::finished &&
      (stage_ != Stage::drained || idle_slots_ + held_.size() < slots_.size() + stream_slots_.size())) {
    if (now < due_ns_ || !rail_.cq.was_emptied()) return false;
    PINION_INFO("queue pair {} did not drain in time", number());
  }
  stage_ = Stage::finished;
  return true;
}

}  // namespace pinion::verbs
