// Receive buffers: one shared queue, or a few buffers for each peer where the adapter has no such queue.
#pragma once

#include <array>
#include <boost/container/static_vector.hpp>
#include <mutex>

#include "link/verbs/queue/buffer_pool.h"
#include "link/verbs/queue/sizing.h"

namespace pinion::verbs {

// The buffers that one queue pair has to itself.
using ReceiveSlots = boost::container::static_vector<uint32_t, max_peer_receives>;

// A receive's wr_id is the slot of its buffer.
class ReceivePool {
 public:
  // Throws Error.
  ReceivePool(Device& device, RegistrationCache& cache, const Sizing& sizing, DeviceObserver& observer);

  // Null if each peer has its own buffers.
  [[nodiscard]] ibv_srq* shared_queue() const noexcept { return srq_.get(); }
  [[nodiscard]] const std::byte* data(uint32_t slot) const noexcept { return buffers_[slot].data; }

  // With the shared queue. Buffers go back a few at a time, which saves doorbells.
  void recycle(uint32_t slot) noexcept {
    pieces_[pending_] = piece_of(slot);
    requests_[pending_].wr_id = slot;
    if (++pending_ == batch_) repost();
  }
  void repost_pending() noexcept {
    if (pending_ != 0) repost();
  }

  // Without it. Adds to the buffers that a queue pair has, and returns false if it then has none.
  [[nodiscard]] bool post_first_buffers(ibv_qp& qp, ReceiveSlots& slots) noexcept;
  [[nodiscard]] int post(ibv_qp& qp, uint32_t slot) noexcept;
  void take_back(ReceiveSlots& slots) noexcept;
  // Adds up to `count` more, while memory is plentiful and few peers have them.
  void post_stream_buffers(ibv_qp& qp, uint32_t count, std::vector<uint32_t>& slots) noexcept;
  void take_back_stream_buffers(std::vector<uint32_t>& slots) noexcept;
  // Sets buffers aside, so that the next few peers get their first ones while the application computes.
  void refill_spares() noexcept;
  // Gives a new queue pair some of those. The only call that the control thread may make.
  void post_spares(ibv_qp& qp, ReceiveSlots& slots) noexcept;

 private:
  static constexpr uint32_t max_batch = 16;

  // It carries its address, since the pool may be growing on another thread.
  struct Spare {
    uint32_t slot;
    ibv_sge piece;
  };

  [[nodiscard]] ibv_sge piece_of(uint32_t slot) const noexcept {
    return {reinterpret_cast<uintptr_t>(buffers_[slot].data), buffers_.buffer_bytes(), buffers_[slot].lkey};
  }
  void repost() noexcept;
  [[nodiscard]] uint32_t in_use() const noexcept { return buffers_.size() - buffers_.free(); }
  bool ensure_free(bool needed) noexcept;

  RegistrationCache& cache_;
  const uint32_t cq_credits_;  // buffers that may be posted at once, each of which may complete
  const uint32_t batch_;       // buffers that go back to the shared queue in one call
  uint32_t pending_ = 0;       // of those, the ones gathered so far
  uint32_t stream_buffers_ = 0;
  int post_error_ = 0;
  std::array<ibv_recv_wr, max_batch> requests_{};
  std::array<ibv_sge, max_batch> pieces_{};
  BufferPool buffers_;
  SrqHandle srq_;
  std::mutex spares_mutex_;
  boost::container::static_vector<Spare, 8 * size_t{min_peer_receives}> spares_;
};

}  // namespace pinion::verbs
