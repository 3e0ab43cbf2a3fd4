// Posting receive buffers, and dealing them out where there is no shared queue.
#include "link/verbs/queue/receive_pool.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint32_t receives_per_growth = 8 * max_peer_receives;
// About 12 MiB.
constexpr uint32_t max_stream_buffers = 64 * stream_receives;

int post_receive(ibv_qp& qp, uint32_t slot, ibv_sge piece) noexcept {
  ibv_recv_wr request{.wr_id = slot, .sg_list = &piece, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  return errno_of(ibv_post_recv(&qp, &request, &refused));
}

}  // namespace

ReceivePool::ReceivePool(Device& device, RegistrationCache& cache, const Sizing& sizing,
                         DeviceObserver& observer)
    : cache_(cache),
      cq_credits_(sizing.receive_credits),
      batch_(std::clamp(sizing.receive_buffers / 16, 1U, max_batch)),
      buffers_(cache, sizing.packet_bytes, sizing.receive_buffers) {
  if (!sizing.shared_receives) return;
  srq_ = device.create_srq(sizing.receive_buffers, &observer);
  if (!srq_) post_error_ = last_errno();
  for (uint32_t i = 0; i < batch_; ++i) {
    requests_[i] = {
        .next = i + 1 < batch_ ? &requests_[i + 1] : nullptr, .sg_list = &pieces_[i], .num_sge = 1};
  }
  while (post_error_ == 0 && buffers_.free() != 0) recycle(buffers_.take());
  if (post_error_ == 0) repost_pending();
  if (post_error_ != 0) {
    throw Error(post_error_, fmt::format("cannot make a shared receive queue of {} entries on {}: {}",
                                         sizing.receive_buffers, device.name(), error_text(post_error_)));
  }
}

void ReceivePool::repost() noexcept {
  ibv_recv_wr& last = requests_[std::exchange(pending_, 0) - 1];
  ibv_recv_wr* rest = std::exchange(last.next, nullptr);
  ibv_recv_wr* refused = nullptr;
  // The queue has room for every buffer, so only a broken device refuses one.
  if (const int result = ibv_post_srq_recv(srq_.get(), requests_.data(), &refused)) [[unlikely]] {
    post_error_ = errno_of(result);
    PINION_WARN("the adapter refused receive buffers: {}", error_text(post_error_));
  }
  last.next = rest;
}

// Buffers that a peer can do without are given only while credits and pinnable memory are plentiful.
bool ReceivePool::ensure_free(bool needed) noexcept {
  if (in_use() >= (needed ? cq_credits_ : cq_credits_ / 2)) return false;
  if (buffers_.free() != 0) return true;
  const bool plentiful =
      cache_.queue_allowance() >= 2 * size_t{receives_per_growth} * buffers_.buffer_bytes();
  return (plentiful && buffers_.grow(receives_per_growth)) || (needed && buffers_.grow(min_peer_receives));
}

bool ReceivePool::post_first_buffers(ibv_qp& qp, ReceiveSlots& slots) noexcept {
  while (slots.size() < max_peer_receives && ensure_free(slots.size() < min_peer_receives)) {
    const uint32_t slot = buffers_.take();
    if (post(qp, slot) != 0) {
      buffers_.give_back(slot);
      break;
    }
    slots.push_back(slot);
  }
  return !slots.empty();
}

int ReceivePool::post(ibv_qp& qp, uint32_t slot) noexcept { return post_receive(qp, slot, piece_of(slot)); }

void ReceivePool::take_back(ReceiveSlots& slots) noexcept {
  for (const uint32_t slot : slots) buffers_.give_back(slot);
  slots.clear();
}

void ReceivePool::post_stream_buffers(ibv_qp& qp, uint32_t count, std::vector<uint32_t>& slots) noexcept {
  if (stream_buffers_ + count > max_stream_buffers) return;
  if (!try_allocating([&] { slots.reserve(count); })) return;
  while (slots.size() < count && ensure_free(false)) {
    const uint32_t slot = buffers_.take();
    if (post(qp, slot) != 0) return buffers_.give_back(slot);
    slots.push_back(slot);
    ++stream_buffers_;
  }
}

void ReceivePool::take_back_stream_buffers(std::vector<uint32_t>& slots) noexcept {
  stream_buffers_ -= slots.size();
  for (const uint32_t slot : std::exchange(slots, {})) buffers_.give_back(slot);
}

// Pinning more buffers may take long, so it happens outside the lock. The other thread only takes spares.
void ReceivePool::refill_spares() noexcept {
  if (srq_) return;
  std::unique_lock lock(spares_mutex_);
  while (spares_.size() < spares_.capacity()) {
    lock.unlock();
    if (!ensure_free(false)) return;
    const uint32_t slot = buffers_.take();
    lock.lock();
    spares_.push_back({slot, piece_of(slot)});
  }
}

void ReceivePool::post_spares(ibv_qp& qp, ReceiveSlots& slots) noexcept {
  const std::lock_guard lock(spares_mutex_);
  while (!spares_.empty() && slots.size() < min_peer_receives &&
         post_receive(qp, spares_.back().slot, spares_.back().piece) == 0) {
    slots.push_back(spares_.back().slot);
    spares_.pop_back();
  }
}

}  // namespace pinion::verbs
