// What sends, RMA and atomics share, from acceptance to completion: their requests, the copies of injected
// bytes, fences and orders, and finding one to cancel.
#pragma once

#include "core/summons.h"
#include "engine/completion/completions.h"
#include "engine/flow/outbox.h"
#include "engine/request/request_pools.h"
#include "engine/send/ordering.h"

namespace pinion {

class Transmits final : public RequestHolder {
 public:
  Transmits(TransmitPools& pools, SlabHeap& heap, Scheduler& scheduler, Outbox& outbox,
            const Completions& completions, Summons& summons) noexcept
      : pools_(pools),
        heap_(heap),
        scheduler_(scheduler),
        outbox_(outbox),
        completions_(completions),
        summons_(summons),
        by_context_(heap) {}

  void require_orders(uint64_t orders) noexcept { ordering_.require(orders); }
  [[nodiscard]] const Ordering& ordering() const noexcept { return ordering_; }

  // Each makes a request, or gives null if there is no memory. One in the state `fenced` waits here. The
  // caller hands any other to the component that carries it out. It reports to the engine's own endpoint,
  // unless the caller changes its `completions`.
  [[nodiscard]] Transmit* accept(Peer& peer, const SendOperation& operation) noexcept;
  [[nodiscard]] Transmit* accept(Peer& peer, const RmaOperation& operation) noexcept;
  [[nodiscard]] Transmit* accept(Peer& peer, const AtomicOperation& operation) noexcept;
  // Keeps an unattended request beyond its call, for the helper thread. False if there is no helper or no
  // room.
  [[nodiscard]] bool queue_inject(Transmit& transmit) noexcept;
  [[nodiscard]] size_t queued_inject_bytes() const noexcept { return queued_inject_bytes_; }
  // Whether none of the peer's requests will read or write the application's memory.
  [[nodiscard]] bool are_all_copies(const Peer& peer) const noexcept;
  // The next request that a fence or an order no longer holds back, now in the state `queued`, or null.
  [[nodiscard]] Transmit* take_unfenced(Peer& peer) noexcept;

  // A packet has left that the peer will not answer, so a later fence must ask whether it has been handled.
  static void note_unanswered_packet(Peer& peer) noexcept { peer.transmits.edit().unflushed = true; }
  bool on_flushed(Peer& peer, const wire::Prefix& header) noexcept;

  // Null if the request has ended.
  [[nodiscard]] Transmit* find(uint64_t token) const noexcept;
  [[nodiscard]] const TransmitPools& pools() const noexcept { return pools_; }

  // Marks a request with this context that is not marked yet, or gives null. If it then fails, for
  // whatever cause, it is reported as cancelled.
  // With `poster`, it must be that endpoint's.
  [[nodiscard]] Transmit* begin_cancel(const void* context, const Completions* poster = nullptr) noexcept;
  void mark_cancelled(Transmit& transmit) noexcept;
  // For one that no longer uses its buffers, but must still hear from its peer.
  void report_cancelled(Transmit& transmit) noexcept;
  // Makes the request read its own copy of the bytes from now on. False if that fails.
  [[nodiscard]] bool keep_copy(Transmit& transmit) noexcept {
    return transmit.copy != nullptr || copy_injected_bytes(transmit);
  }

  // Makes that copy of a short one whose bytes are device memory. False if that failed, and so ended it.
  [[nodiscard]] bool stage(Transmit& transmit) noexcept {
    if (!transmit.buffers.is_on_device() || copy_injected_bytes(transmit)) [[likely]]
      return true;
    finish(transmit, device_copy_failed);
    return false;
  }

  // Reports the request's end, and frees it.
  void finish(Transmit& transmit, Failure failure) noexcept;
  void finish_all(TransmitQueue& queue, Failure failure) noexcept;
  // Frees one that has not started, as if it had never been accepted.
  void take_back(Transmit& transmit) noexcept;

  void fail_started(Peer& peer, Failure failure) noexcept override;
  void fail_waiting(Peer& peer, Failure failure) noexcept override;

 private:
  template <class Pool, class Operation>
  auto* make(Pool& pool, Peer& peer, const Operation& operation) noexcept;
  Transmit* keep(Transmit& transmit) noexcept;
  bool copy_injected_bytes(Transmit& transmit) noexcept;
  [[gnu::cold]] void keep_unusual(Transmit& transmit) noexcept;
  bool is_flushed(Peer& peer) noexcept;
  bool may_start(Transmit& transmit) noexcept;
  void release(Transmit& transmit) noexcept;

  TransmitPools& pools_;
  SlabHeap& heap_;
  Scheduler& scheduler_;
  Outbox& outbox_;
  const Completions& completions_;
  Summons& summons_;
  size_t queued_inject_bytes_ = 0;
  Ordering ordering_;
  bool has_cancelled_ = false;  // until then, nobody pays for by_context_
  IndexedQueue<Transmit, 1> by_context_;
};

}  // namespace pinion
