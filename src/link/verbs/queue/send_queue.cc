// Building, batching and signalling work requests, and accounting for their completions.
#include "link/verbs/queue/send_queue.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/os/cancel_state.h"

namespace pinion::verbs {
namespace {

constexpr uint32_t scratch_bytes = 8;
constexpr uint32_t max_signal_interval = 16;
// Room in every send queue for one ping and for the drain request.
constexpr uint32_t service_requests = 2;
constexpr uint32_t buffers_per_growth = 8;
// Each wake request takes one of the peer's receive buffers, which a stopped peer does not post again.
constexpr uint8_t max_repeated_wakes = 2;

// A request that the responder or our own adapter refused, as opposed to one lost with the connection.
int error_of(ibv_wc_status status) noexcept {
  switch (status) {
    case IBV_WC_REM_ACCESS_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
      return FI_EACCES;
    case IBV_WC_REM_OP_ERR:
      return FI_EREMOTEIO;
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_LEN_ERR:
      return FI_EIO;
    default:
      return 0;
  }
}

inline int post_chain(ibv_qp* qp, ibv_send_wr& first) noexcept {
  ibv_send_wr* refused = nullptr;
  return ibv_post_send(qp, &first, &refused);
}

inline int post_uncancellably(ibv_qp* qp, ibv_send_wr& first) noexcept {
  const Uncancellable uncancellable;
  return post_chain(qp, first);
}

}  // namespace

SendPool::SendPool(RegistrationCache& cache, const Sizing& sizing)
    : reserved_credits_(static_cast<int32_t>(std::max(sizing.send_credits / 8, service_requests))),
      planned_buffers_(sizing.send_buffers),
      signals_writes_(sizing.signals_writes),
      posts_by_write_(sizing.posts_by_write),
      scratch_(cache, scratch_bytes, Access::local_write | Access::remote_read | Access::remote_write),
      buffers_(cache, sizing.packet_bytes, sizing.send_buffers) {
  cq_credits_ = static_cast<int32_t>(sizing.send_credits) - reserved_credits_;
  plenty_of_credits_ = std::max(cq_credits_ / 2, 1);
  for (Slot& slot : slots_) slot.request.sg_list = slot.pieces.data();
}

void SendPool::submit_batch() noexcept {
  if (has_batch()) batch_owner_->submit();
}

bool SendPool::tick(uint64_t now) noexcept {
  for (auto next = busy_.begin(); next != busy_.end();) (next++)->queue->tick(now);
  return std::exchange(starved_, false) && buffers_.free() == 0 &&
         (buffers_.grow(buffers_per_growth) || buffers_.grow(1));
}

SendQueue::SendQueue(SendPool& pool, const Setup& setup, TaskQueue& tasks, Task& task) noexcept
    : pool_(pool),
      qp_(setup.qp.handle.get()),
      inline_bytes_(std::min(setup.qp.inline_bytes, max_inline_bytes)),
      depth_(static_cast<uint16_t>(
          std::clamp(setup.depth, service_requests + 1, PacketHistory<RequestId>::capacity) -
          service_requests)),
      signal_interval_(static_cast<uint16_t>(std::clamp(setup.depth / 3, 1U, max_signal_interval))),
      id_{.owner = static_cast<uint16_t>(setup.key)},
      pings_by_read_(setup.for_lane),
      peer_scratch_(setup.peer_scratch),
      tasks_(tasks),
      task_(task) {}

void SendQueue::tick(uint64_t now) noexcept {
  const bool idle = std::exchange(sequence_at_tick_, id_.sequence) == id_.sequence;
  if (idle || awaited_) signal_tail();
  if (silent_since_ns_ == 0 && signals_ != 0) silent_since_ns_ = now;
  if (silent_ns(now) >= least_stall_ns) tasks_.schedule(task_);
  if (!idle || in_flight() != 0) return;
  history_.forget();
  busy_.hook.unlink();
}

// Fair sharing: a queue may hold no more than is left free, so each stalled peer takes at most half of the
// rest. A queue that expects no completion may always take one more, or it would wait for ever. While the
// pool is under half full every request is signalled, so that idle queues give back what they hold.
bool SendQueue::admit(bool with_buffer) noexcept {
  const auto may_take = [this](int32_t free, int32_t shared) {
    return free > 0 && (in_flight() < shared || signals_ == 0);
  };
  if (stopped_ || in_flight() >= depth_ || !may_take(pool_.cq_credits_, pool_.cq_credits_)) return false;
  pool_is_low_ = pool_.cq_credits_ < pool_.plenty_of_credits_;
  if (!with_buffer) return true;
  const int32_t shared = pool_.shared_buffers();
  const bool short_of_buffers = shared <= static_cast<int32_t>(pool_.planned_buffers_ / 2);
  if (short_of_buffers && !may_take(static_cast<int32_t>(pool_.buffers_.free()), shared)) {
    if (signals_ == 0) pool_.starved_ = true;
    return false;
  }
  pool_is_low_ |= short_of_buffers;
  return true;
}

SendPool::Slot& SendQueue::next_slot() noexcept {
  if (pool_.batch_owner_ != this) pool_.submit_batch();
  return pool_.slots_[pool_.batched_];
}

std::byte* SendQueue::reserve_slowly(size_t bytes) noexcept {
  if (!history_.has_room() && !history_.grow()) return nullptr;
  if (bytes <= inline_bytes_) return admit(false) ? stage_inline(next_slot()) : nullptr;
  Work* work = bytes <= pool_.buffers_.buffer_bytes() ? begin_work(true) : nullptr;
  return work != nullptr ? stage_buffer(*work) : nullptr;
}

std::byte* SendQueue::stage_buffer(Work& work) noexcept {
  hold(work);
  const Buffer& buffer = pool_.buffers_[work.buffer];
  SendPool::Slot& slot = next_slot();
  slot.pieces[0] = {.addr = reinterpret_cast<uintptr_t>(buffer.data), .lkey = buffer.lkey};
  slot.request.send_flags = 0;
  return buffer.data;
}

inline void SendQueue::number(ibv_send_wr& request, uint16_t flags) noexcept {
  --pool_.cq_credits_;
  ++unsignalled_;
  // From a copy, since loading `id_` whole would stall on the narrow stores that have just changed it.
  request.wr_id = std::bit_cast<uint64_t>(RequestId{++id_.sequence, id_.confirmations, id_.owner,
                                                    static_cast<uint16_t>(flags | RequestId::is_send)});
  request.next = nullptr;
}

inline void SendQueue::join_batch(SendPool::Slot& slot) noexcept {
  if (pool_.batched_ != 0) (&slot - 1)->request.next = &slot.request;
  ++pool_.batched_;
  pool_.batch_owner_ = this;
}

inline void SendQueue::append(SendPool::Slot& slot, uint16_t flags) noexcept {
  number(slot.request, flags);
  join_batch(slot);
}

inline void SendQueue::signal(ibv_send_wr& request) noexcept {
  request.send_flags |= IBV_SEND_SIGNALED;
  ++signals_;
  unsignalled_ = 0;
  awaited_ = false;
  pool_is_low_ = false;
}

// Hands the first `count` slots to the driver.
[[gnu::always_inline]] inline void SendQueue::post(uint32_t count) noexcept {
  // While another completion is due, a stream of awaited sends stays unsignalled, and one ping ends it.
  if (awaited_ && !pings_by_read_ && (signals_ == 0 || count > 1)) signal(pool_.slots_[count - 1].request);
  if (!busy_.hook.is_linked()) [[unlikely]] {
    pool_.busy_.push_back(busy_);
    tasks_.wake_sleeper();  // it may have set no timer, and only a tick notices a queue pair that hangs
  }
  pool_.stats_->work_requests.add(count);
  ibv_send_wr& first = pool_.slots_[0].request;
  const int result = pool_.posts_by_write_ ? post_uncancellably(qp_, first) : post_chain(qp_, first);
  if (result != 0) [[unlikely]] {
    post_error_ = errno_of(result);
    stop();
    tasks_.schedule(task_);
  }
}

void SendQueue::submit() noexcept {
  pool_.batch_owner_ = nullptr;
  post(std::exchange(pool_.batched_, 0));
}

inline void SendQueue::describe_packet(SendPool::Slot& slot, size_t bytes, bool confirm) noexcept {
  slot.pieces[0].length = static_cast<uint32_t>(bytes);
  slot.request.opcode = IBV_WR_SEND;
  slot.request.num_sge = bytes != 0 ? 1 : 0;
  if (confirm) {
    ++id_.confirmations;
    awaited_ = true;
  }
  number(slot.request, confirm ? RequestId::wants_confirmation : 0);
  history_.record(std::bit_cast<RequestId>(slot.request.wr_id), bytes);
  pool_.bytes_->add(bytes);
  if (unsignalled_ >= signal_interval_ || pool_is_low_) signal(slot.request);
}

void SendQueue::commit(size_t bytes, CommitOptions options) noexcept {
  if (pool_.batched_ == 0 && !options.more) [[likely]] {
    describe_packet(pool_.slots_[0], bytes, options.confirm);
    return post(1);
  }
  SendPool::Slot& slot = pool_.slots_[pool_.batched_];
  describe_packet(slot, bytes, options.confirm);
  join_batch(slot);
  if (!options.more || pool_.batched_ == SendPool::max_batch) submit();
}

bool SendQueue::post_report(std::span<const std::byte> report) noexcept {
  Work* work = begin_work(true);
  if (work == nullptr) return false;
  work->is_report = true;
  ++reports_;
  std::ranges::copy(report, stage_buffer(*work));
  SendPool::Slot& slot = next_slot();
  slot.pieces[0].length = static_cast<uint32_t>(report.size());
  slot.request.opcode = IBV_WR_SEND_WITH_IMM;
  slot.request.num_sge = 1;
  append(slot, 0);
  signal(slot.request);
  submit();
  return true;
}

Work* SendQueue::begin_work(bool with_buffer) noexcept {
  if (!admit(with_buffer)) return nullptr;
  if (pool_.free_works_.empty() &&
      !try_allocating([&] { pool_.free_works_.push_front(pool_.works_.emplace_back()); }))
    return nullptr;
  Work& work = pool_.free_works_.front();
  pool_.free_works_.pop_front();
  if (with_buffer) work.buffer = pool_.buffers_.take();
  return &work;
}

// Keeps `work` until the request that is appended next has finished.
void SendQueue::hold(Work& work) noexcept {
  work.sequence = id_.sequence + 1;
  works_.push_back(work);
}

void SendQueue::discard(Work& work) noexcept {
  if (work.buffer != Work::no_buffer) pool_.buffers_.give_back(std::exchange(work.buffer, Work::no_buffer));
  if (work.is_transfer) --transfers_;
  if (work.is_read) --reads_;
  if (work.is_report) --reports_;
  work.is_transfer = work.is_read = work.is_report = false;
  work.bytes = 0;
  work.pins.clear();
  work.scatter.clear();
  work.hook.unlink();
  pool_.free_works_.push_front(work);
}

SendPool::Slot& SendQueue::stage_rdma(ibv_wr_opcode opcode, std::span<const ibv_sge> local,
                                      RemoteBuffer remote) noexcept {
  SendPool::Slot& slot = next_slot();
  slot.pieces[0] = {};  // irdma reads it even when there are no pieces
  std::ranges::copy(local, slot.pieces.begin());
  slot.request.num_sge = static_cast<int>(local.size());
  slot.request.opcode = opcode;
  slot.request.send_flags = 0;
  slot.request.wr.rdma = {remote.address, static_cast<uint32_t>(remote.key)};
  return slot;
}

// A write's own completion would not prove that its bytes are visible, so only reads count as signalled here.
void SendQueue::append_write(SendPool::Slot& slot, Work& work) noexcept {
  // Without the fence, the responder may let this write change what an earlier read returns.
  if (reads_ != 0) slot.request.send_flags |= IBV_SEND_FENCE;
  work.is_transfer = true;
  ++transfers_;
  hold(work);
  if (pool_.signals_writes_) slot.request.send_flags |= IBV_SEND_SIGNALED;
  append(slot, RequestId::is_unflushed_write);
  awaited_ = true;
  if (signals_ == 0 || unsignalled_ >= signal_interval_ || pool_is_low_) ping();
  pool_.submit_batch();
}

void SendQueue::post_inline_write(Work& work, std::span<const std::byte> data, RemoteBuffer to) noexcept {
  const ibv_sge piece{.addr = reinterpret_cast<uintptr_t>(data.data()),
                      .length = static_cast<uint32_t>(data.size())};
  SendPool::Slot& slot = stage_rdma(IBV_WR_RDMA_WRITE, {&piece, 1}, to);
  slot.request.send_flags = IBV_SEND_INLINE;  // the driver has copied it when this returns
  pool_.bytes_->add(data.size());
  append_write(slot, work);
}

void SendQueue::post_transfer(Work& work, bool is_read, std::span<const ibv_sge> local,
                              RemoteBuffer remote) noexcept {
  SendPool::Slot& slot = stage_rdma(is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, local, remote);
  for (const ibv_sge& piece : local) work.bytes += piece.length;
  pool_.bytes_->add(work.bytes);
  if (!is_read) return append_write(slot, work);
  work.is_transfer = work.is_read = true;
  ++transfers_;
  ++reads_;
  hold(work);
  append(slot, 0);
  signal(slot.request);
  submit();
}

// A ping is a signalled access to the peer's scratch word. Without a credit it is left to the next tick.
bool SendQueue::post_ping(ibv_wr_opcode opcode, unsigned send_flags) noexcept {
  if (stopped_ || in_flight() > depth_ || pool_.cq_credits_ <= -pool_.reserved_credits_ / 2) return false;
  const ibv_sge scratch{reinterpret_cast<uintptr_t>(pool_.scratch_.data()), scratch_bytes,
                        pool_.scratch_.keys().lkey};
  SendPool::Slot& slot = stage_rdma(opcode, {&scratch, 1}, peer_scratch_);
  slot.request.send_flags = send_flags;
  ++pings_;
  append(slot, 0);
  signal(slot.request);
  submit();
  return true;
}

void SendQueue::ping() noexcept { post_ping(pings_by_read_ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, 0); }

// A ping with immediate data: its completion has an opcode of its own, so the peer's poll needs no further
// test to tell it from a packet.
void SendQueue::wake_peer() noexcept {
  const uint16_t others = id_.sequence - pings_;
  if (std::exchange(others_at_wake_, others) != others) repeated_wakes_ = 0;
  if (repeated_wakes_ < max_repeated_wakes && post_ping(IBV_WR_RDMA_WRITE_WITH_IMM, IBV_SEND_SOLICITED)) {
    ++repeated_wakes_;
  }
}

void SendQueue::signal_tail() noexcept {
  pool_.submit_batch();
  if (unsignalled_ != 0) ping();
}

void SendQueue::probe() noexcept {
  if (signals_ == 0) ping();
}

bool SendQueue::post_drain() noexcept {
  if (pool_.cq_credits_ <= -pool_.reserved_credits_) return false;
  const RequestId id{.owner = id_.owner, .flags = RequestId::is_send | RequestId::is_drain};
  ibv_send_wr drain{
      .wr_id = std::bit_cast<uint64_t>(id), .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  if (post_uncancellably(qp_, drain) != 0) return false;
  --pool_.cq_credits_;
  drain_posted_ = true;
  return true;
}

uint32_t SendQueue::confirm_up_to(uint16_t confirmations) noexcept {
  return static_cast<uint16_t>(confirmations - std::exchange(confirmed_, confirmations));
}

uint32_t SendQueue::on_success(RequestId id) noexcept {
  pool_.stats_->work_completions.add();
  if (failed_ || (id.flags & RequestId::is_unflushed_write) != 0) return 0;
  pool_.cq_credits_ += static_cast<uint16_t>(id.sequence - std::exchange(succeeded_through_, id.sequence));
  silent_since_ns_ = 0;
  if (--signals_ == 0 && awaited_) signal_tail();
  return confirm_up_to(id.confirmations);
}

uint32_t SendQueue::on_error(RequestId id, ibv_wc_status status) noexcept {
  pool_.stats_->work_completions.add();
  if (culprit_error_ == 0) {
    culprit_error_ = error_of(status);
    culprit_ = id.sequence;
  }
  last_failed_ = id.sequence;
  if (std::exchange(failed_, true)) return 0;
  // Every request that fails has a completion, so the unsignalled ones before the first have succeeded.
  first_failed_ = id.sequence;
  return confirm_up_to(id.confirmations - ((id.flags & RequestId::wants_confirmation) != 0 ? 1 : 0));
}

int SendQueue::outcome_of(const Work& work, int otherwise) const noexcept {
  if (has_finished(work)) return 0;
  if (culprit_error_ == 0) return otherwise;
  if (work.sequence == culprit_) return culprit_error_;
  // The responder was alive to refuse a later request, so it has executed these.
  const bool executed = !work.is_read && static_cast<int16_t>(first_failed_ - work.sequence) > 0;
  return executed ? 0 : FI_ECANCELED;
}

size_t SendQueue::unacknowledged_packets() const noexcept {
  size_t count = 0;
  while (count < history_.size() && !has_succeeded(history_.at_age(count).id.sequence)) ++count;
  return count;
}

void SendQueue::for_each_kept(const std::function<void(const KeptPacket&)>& visit) const {
  const size_t unacknowledged = unacknowledged_packets();
  auto work = works_.rbegin();
  for (size_t age = 0; age < history_.size(); ++age) {
    const auto& [inline_data, id, bytes] = history_.at_age(age);
    const std::byte* data = inline_data.data();
    if (bytes > inline_bytes_) {
      work = std::find_if(work, works_.rend(),
                          [](const Work& held) { return !held.is_transfer && !held.is_report; });
      if (work == works_.rend()) return;
      data = pool_.buffers_[(work++)->buffer].data;
    }
    const bool wants_confirmation = (id.flags & RequestId::wants_confirmation) != 0 &&
                                    static_cast<int16_t>(id.confirmations - confirmed_) > 0;
    visit({{data, bytes}, wants_confirmation, age >= unacknowledged});
  }
}

size_t SendQueue::bytes_before_completion() const noexcept {
  size_t bytes = 0;
  for (const Work& work : works_) {
    bytes += work.bytes;
    if (work.is_read) break;
  }
  return bytes;
}

void SendQueue::stop() noexcept {
  if (pool_.batch_owner_ == this) {
    pool_.batch_owner_ = nullptr;
    pool_.batched_ = 0;
  }
  stopped_ = true;
  depth_ = 0;
  busy_.hook.unlink();
}

void SendQueue::release_all() noexcept {
  while (!works_.empty()) discard(works_.front());
  pool_.cq_credits_ += in_flight() + (std::exchange(drain_posted_, false) ? 1 : 0);
  succeeded_through_ = id_.sequence;
}

}  // namespace pinion::verbs
