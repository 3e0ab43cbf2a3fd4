#include "link/verbs/send_queue.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/os/cancel_state.h"

namespace pinion::verbs {
namespace {

constexpr uint32_t word_bytes = 8;
constexpr uint32_t max_signal_interval = 16;
// Room in every send queue for one request that settles and for the marker.
constexpr uint32_t service_requests = 2;
constexpr uint32_t buffers_per_growth = 8;

// A request that the responder or our own adapter refused, as opposed to one lost with the connection.
int guilt_of(ibv_wc_status status) noexcept {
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
    : reserved_tokens_(static_cast<int32_t>(std::max(sizing.send_tokens / 8, service_requests))),
      planned_buffers_(sizing.send_buffers),
      signals_writes_(sizing.signals_writes),
      posts_by_write_(sizing.posts_by_write),
      word_(cache, word_bytes, Access::local_write | Access::remote_read | Access::remote_write),
      buffers_(cache, sizing.packet_bytes, sizing.send_buffers) {
  tokens_ = static_cast<int32_t>(sizing.send_tokens) - reserved_tokens_;
  plenty_of_tokens_ = std::max(tokens_ / 2, 1);
  for (Slot& slot : slots_) slot.request.sg_list = slot.pieces.data();
}

void SendPool::submit_batch() noexcept {
  if (has_batch()) batch_owner_->submit();
}

bool SendPool::tick() noexcept {
  for (auto next = tails_.begin(); next != tails_.end();) {
    SendQueue& queue = *(next++)->queue;
    const bool idle = std::exchange(queue.sequence_at_tick_, queue.id_.sequence) == queue.id_.sequence;
    if (idle || queue.awaited_) queue.settle();
    if (queue.unsignalled_ == 0) queue.tail_.hook.unlink();
  }
  return std::exchange(starved_, false) && buffers_.free() == 0 &&
         (buffers_.grow(buffers_per_growth) || buffers_.grow(1));
}

SendQueue::SendQueue(SendPool& pool, const Connection& connection, uint32_t depth, Agenda& agenda,
                     Chore& chore) noexcept
    : pool_(pool),
      qp_(connection.qp.handle.get()),
      inline_bytes_(connection.qp.inline_bytes),
      depth_(static_cast<uint16_t>(std::max(depth, service_requests + 1) - service_requests)),
      signal_interval_(static_cast<uint16_t>(std::clamp(depth / 3, 1U, max_signal_interval))),
      id_{.owner = static_cast<uint16_t>(connection.key)},
      flushes_by_read_(connection.purpose == Purpose::rma),
      peer_word_{connection.remote.word_address, connection.remote.word_key},
      agenda_(agenda),
      chore_(chore) {}

// A queue may hold no more than is left free, so each stalled peer takes at most half of what the last one
// left. One that expects no completion may always take one more, lest it wait for ever. Requests are
// signalled while the pool is under half full, so that idle tails cannot hold the rest.
bool SendQueue::admit(bool with_buffer) noexcept {
  const auto may_take = [this](int32_t free, int32_t shared) {
    return free > 0 && (in_flight() < shared || signals_ == 0);
  };
  if (stopped_ || in_flight() >= depth_ || !may_take(pool_.tokens_, pool_.tokens_)) return false;
  pressed_ = pool_.tokens_ < pool_.plenty_of_tokens_;
  if (!with_buffer) return true;
  const int32_t shared = pool_.shared_buffers();
  const bool short_of_buffers = shared <= static_cast<int32_t>(pool_.planned_buffers_ / 2);
  if (short_of_buffers && !may_take(static_cast<int32_t>(pool_.buffers_.free()), shared)) {
    if (signals_ == 0) pool_.starved_ = true;
    return false;
  }
  pressed_ |= short_of_buffers;
  return true;
}

SendPool::Slot& SendQueue::next_slot() noexcept {
  if (pool_.batch_owner_ != this) pool_.submit_batch();
  return pool_.slots_[pool_.batched_];
}

std::byte* SendQueue::reserve_slowly(size_t bytes) noexcept {
  if (bytes <= inline_bytes_) return admit(false) ? stage_inline(next_slot()) : nullptr;
  Work* work = bytes <= pool_.buffers_.buffer_bytes() ? begin_work(true) : nullptr;
  if (work == nullptr) return nullptr;
  hold(*work);
  const Buffer& buffer = pool_.buffers_[work->buffer];
  SendPool::Slot& slot = next_slot();
  slot.pieces[0] = {.addr = reinterpret_cast<uintptr_t>(buffer.data), .lkey = buffer.lkey};
  slot.request.send_flags = 0;
  return buffer.data;
}

inline void SendQueue::number(ibv_send_wr& request, uint16_t flags) noexcept {
  --pool_.tokens_;
  ++unsignalled_;
  ++id_.sequence;
  id_.flags = flags | RequestId::is_send;
  request.wr_id = std::bit_cast<uint64_t>(id_);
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
  pressed_ = false;
}

// Hands the first `count` slots to the driver.
[[gnu::always_inline]] inline void SendQueue::post(uint32_t count) noexcept {
  // While another completion is due, a stream of awaited sends stays unsignalled and is settled at its end.
  if (awaited_ && !flushes_by_read_ && (signals_ == 0 || count > 1)) signal(pool_.slots_[count - 1].request);
  if (unsignalled_ != 0 && !tail_.hook.is_linked()) [[unlikely]]
    pool_.tails_.push_back(tail_);
  pool_.stats_->work_requests.add(count);
  ibv_send_wr& first = pool_.slots_[0].request;
  const int result = pool_.posts_by_write_ ? post_uncancellably(qp_, first) : post_chain(qp_, first);
  if (result != 0) [[unlikely]] {
    post_error_ = errno_of(result);
    stop();
    agenda_.schedule(chore_);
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
  if (unsignalled_ >= signal_interval_ || pressed_) signal(slot.request);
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

Work* SendQueue::begin_work(bool with_buffer) noexcept {
  if (!admit(with_buffer)) return nullptr;
  if (pool_.free_works_.empty()) {
    try {
      pool_.free_works_.push_front(pool_.works_.emplace_back());
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }
  Work& work = pool_.free_works_.front();
  pool_.free_works_.pop_front();
  if (with_buffer) work.buffer = pool_.buffers_.take();
  return &work;
}

// For the request that is appended next.
void SendQueue::hold(Work& work) noexcept {
  work.sequence = id_.sequence + 1;
  works_.push_back(work);
}

void SendQueue::discard(Work& work) noexcept {
  if (work.buffer != Work::no_buffer) pool_.buffers_.give_back(std::exchange(work.buffer, Work::no_buffer));
  if (work.is_transfer) --transfers_;
  if (work.is_read) --reads_;
  work.is_transfer = work.is_read = false;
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
  append(slot, RequestId::proves_nothing);
  awaited_ = true;
  if (signals_ == 0 || unsignalled_ >= signal_interval_ || pressed_) touch_peer();
  pool_.submit_batch();
}

void SendQueue::post_inline_write(Work& work, std::span<const std::byte> data, RemoteBuffer to) noexcept {
  const ibv_sge piece{.length = static_cast<uint32_t>(data.size())};
  SendPool::Slot& slot = stage_rdma(IBV_WR_RDMA_WRITE, {&piece, 1}, to);
  std::memcpy(stage_inline(slot), data.data(), data.size());
  append_write(slot, work);
}

void SendQueue::post_transfer(Work& work, bool is_read, std::span<const ibv_sge> local,
                              RemoteBuffer remote) noexcept {
  SendPool::Slot& slot = stage_rdma(is_read ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, local, remote);
  if (!is_read) return append_write(slot, work);
  work.is_transfer = work.is_read = true;
  ++transfers_;
  ++reads_;
  hold(work);
  append(slot, 0);
  signal(slot.request);
  submit();
}

// Without a token it does nothing, and the next tick tries again.
void SendQueue::touch_peer() noexcept {
  if (stopped_ || in_flight() > depth_ || pool_.tokens_ <= -pool_.reserved_tokens_ / 2) return;
  const ibv_sge word{reinterpret_cast<uintptr_t>(pool_.word_.data()), word_bytes, pool_.word_.keys().lkey};
  SendPool::Slot& slot =
      stage_rdma(flushes_by_read_ ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, {&word, 1}, peer_word_);
  append(slot, 0);
  signal(slot.request);
  submit();
}

void SendQueue::settle() noexcept {
  pool_.submit_batch();
  if (unsignalled_ != 0) touch_peer();
}

void SendQueue::probe() noexcept {
  if (signals_ == 0) touch_peer();
}

bool SendQueue::post_marker() noexcept {
  if (pool_.tokens_ <= -pool_.reserved_tokens_) return false;
  const RequestId id{.owner = id_.owner, .flags = RequestId::is_send | RequestId::is_marker};
  ibv_send_wr marker{
      .wr_id = std::bit_cast<uint64_t>(id), .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  if (post_uncancellably(qp_, marker) != 0) return false;
  --pool_.tokens_;
  marked_ = true;
  return true;
}

uint32_t SendQueue::confirm_up_to(uint16_t confirmations) noexcept {
  return static_cast<uint16_t>(confirmations - std::exchange(confirmed_, confirmations));
}

uint32_t SendQueue::on_success(RequestId id) noexcept {
  pool_.stats_->work_completions.add();
  if (failed_ || (id.flags & RequestId::proves_nothing) != 0) return 0;
  pool_.tokens_ += static_cast<uint16_t>(id.sequence - std::exchange(retired_, id.sequence));
  if (--signals_ == 0 && awaited_) settle();
  return confirm_up_to(id.confirmations);
}

uint32_t SendQueue::on_error(RequestId id, ibv_wc_status status) noexcept {
  pool_.stats_->work_completions.add();
  if (guilt_ == 0) {
    guilt_ = guilt_of(status);
    guilty_ = id.sequence;
  }
  if (std::exchange(failed_, true)) return 0;
  // Every request that fails has a completion, so the unsignalled ones before the first have succeeded.
  first_failed_ = id.sequence;
  return confirm_up_to(id.confirmations - ((id.flags & RequestId::wants_confirmation) != 0 ? 1 : 0));
}

int SendQueue::outcome_of(const Work& work, int otherwise) const noexcept {
  if (has_finished(work)) return 0;
  if (guilt_ == 0) return otherwise;
  if (work.sequence == guilty_) return guilt_;
  // The responder was alive to refuse a later request, so it has executed these.
  const bool executed = !work.is_read && static_cast<int16_t>(first_failed_ - work.sequence) > 0;
  return executed ? 0 : FI_ECANCELED;
}

void SendQueue::stop() noexcept {
  if (pool_.batch_owner_ == this) {
    pool_.batch_owner_ = nullptr;
    pool_.batched_ = 0;
  }
  stopped_ = true;
  depth_ = 0;
  tail_.hook.unlink();
}

void SendQueue::release_all() noexcept {
  while (!works_.empty()) discard(works_.front());
  pool_.tokens_ += in_flight() + (std::exchange(marked_, false) ? 1 : 0);
  retired_ = id_.sequence;
}

}  // namespace pinion::verbs
