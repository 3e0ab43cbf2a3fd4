// Receive buffers: one shared queue, or a few buffers for each peer where the adapter has no such queue.
#pragma once

#include <array>

#include "link/verbs/buffer_pool.h"
#include "link/verbs/connector.h"

namespace pinion::verbs {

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
  [[nodiscard]] bool equip(ibv_qp& qp, ReceiveSlots& slots) noexcept;
  [[nodiscard]] int post(ibv_qp& qp, uint32_t slot) noexcept;
  void take_back(ReceiveSlots& slots) noexcept;
  // Lets the connector give the next few peers their first buffers while the application computes.
  void restock(Connector& connector) noexcept;

 private:
  static constexpr uint32_t max_batch = 16;

  [[nodiscard]] ibv_sge piece_of(uint32_t slot) const noexcept {
    return {reinterpret_cast<uintptr_t>(buffers_[slot].data), buffers_.buffer_bytes(), buffers_[slot].lkey};
  }
  void repost() noexcept;
  [[nodiscard]] uint32_t in_use() const noexcept { return buffers_.size() - buffers_.free(); }
  bool ensure_free(bool needed) noexcept;

  RegistrationCache& cache_;
  const uint32_t tokens_;
  const uint32_t batch_;
  uint32_t pending_ = 0;
  int post_error_ = 0;
  std::array<ibv_recv_wr, max_batch> requests_{};
  std::array<ibv_sge, max_batch> pieces_{};
  BufferPool buffers_;
  SrqHandle srq_;
};

}  // namespace pinion::verbs
