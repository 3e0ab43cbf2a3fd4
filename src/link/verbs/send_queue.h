// The sending half of a queue pair: admission, sparse signalling, and what each request keeps alive.
#pragma once

#include <sys/uio.h>

#include <array>
#include <deque>
#include <span>

#include "link/link.h"
#include "link/verbs/agenda.h"
#include "link/verbs/buffer_pool.h"
#include "link/verbs/connection.h"

namespace pinion::verbs {

class SendQueue;

using Pieces = boost::container::static_vector<ibv_sge, max_pieces>;

// What a request holds until it is known to have finished. An inline send needs none.
struct Work {
  static constexpr uint32_t no_buffer = UINT32_MAX;

  ListHook hook;
  uint16_t sequence = 0;
  bool is_transfer = false;
  bool is_read = false;
  uint32_t buffer = no_buffer;
  uint64_t token = 0;
  boost::container::static_vector<Pin, max_pieces> pins;
  boost::container::static_vector<iovec, max_pieces> scatter;  // where a read into `buffer` belongs
};

// The layout of wr_id. A completion carries running totals, so nothing is recorded for most requests.
struct RequestId {
  static constexpr uint8_t is_send = 1, is_marker = 2, wants_confirmation = 4, proves_nothing = 8;

  uint16_t sequence;
  uint16_t confirmations;
  uint16_t owner;  // tells a queue pair from an earlier one with the same number
  uint16_t flags;
};

// What the send queues of one link share.
class SendPool {
 public:
  // Throws Error.
  SendPool(RegistrationCache& cache, const Sizing& sizing);

  void set_stats(TrafficStats& stats) noexcept { stats_ = &stats; }
  [[nodiscard]] const PinnedBlock& word() const noexcept { return word_; }
  [[nodiscard]] const BufferPool& buffers() const noexcept { return buffers_; }
  [[nodiscard]] bool has_batch() const noexcept { return batch_owner_ != nullptr; }
  void submit_batch() noexcept;
  // Retires idle tails, and adds buffers if stalled peers hold them all. Returns whether it added any.
  bool tick() noexcept;
  [[nodiscard]] bool needs_tick() const noexcept { return starved_ || !tails_.empty(); }

 private:
  friend class SendQueue;
  static constexpr uint32_t max_batch = 16;

  struct Slot {
    ibv_send_wr request;
    std::array<ibv_sge, max_pieces> pieces;
    alignas(8) std::array<std::byte, Device::max_inline_bytes> inline_data;
  };
  struct Tail {
    ListHook hook;
    SendQueue* queue;
  };

  // Free buffers, less those that were added for peers that hold none.
  [[nodiscard]] int32_t shared_buffers() const noexcept {
    return static_cast<int32_t>(buffers_.free() + planned_buffers_ - buffers_.size());
  }

  // Each posted request takes one. Below zero lies a reserve for settling and for markers.
  int32_t tokens_;
  int32_t plenty_of_tokens_;
  int32_t reserved_tokens_;
  uint32_t planned_buffers_;
  uint32_t batched_ = 0;
  SendQueue* batch_owner_ = nullptr;
  TrafficStats* stats_ = nullptr;
  const bool signals_writes_;
  const bool posts_by_write_;
  bool starved_ = false;
  PinnedBlock word_;
  BufferPool buffers_;
  std::deque<Work> works_;
  List<Work, &Work::hook> free_works_;
  List<Tail, &Tail::hook> tails_;
  std::array<Slot, max_batch> slots_{};
};

class SendQueue {
 public:
  // `chore` is scheduled if the driver refuses a request.
  SendQueue(SendPool& pool, const Connection& connection, uint32_t depth, Agenda& agenda,
            Chore& chore) noexcept;
  SendQueue(const SendQueue&) = delete;
  SendQueue& operator=(const SendQueue&) = delete;

  // As Channel's.
  [[nodiscard]] std::byte* reserve(size_t bytes) noexcept {
    if (bytes > inline_bytes_ || pool_.has_batch() || in_flight() >= depth_ ||
        pool_.tokens_ < pool_.plenty_of_tokens_) [[unlikely]] {
      return reserve_slowly(bytes);
    }
    return stage_inline(pool_.slots_[0]);
  }
  void commit(size_t bytes, CommitOptions options) noexcept;

  // A transfer takes a Work, which it then posts or discards. Null if there is no room now.
  [[nodiscard]] Work* begin_work(bool with_buffer) noexcept;
  void post_transfer(Work& work, bool is_read, std::span<const ibv_sge> local, RemoteBuffer remote) noexcept;
  void post_inline_write(Work& work, std::span<const std::byte> data, RemoteBuffer to) noexcept;
  void discard(Work& work) noexcept;
  // Makes sure that a completion will cover everything posted so far, by touching the peer's word if need be.
  void settle() noexcept;
  // Makes sure that the peer's adapter has something to acknowledge.
  void probe() noexcept;
  // Posted to a queue pair in error, it completes after everything else. False if it must be tried again.
  [[nodiscard]] bool post_marker() noexcept;

  [[nodiscard]] bool owns(RequestId id) const noexcept { return id.owner == id_.owner; }
  // Both return the number of packets newly confirmed.
  uint32_t on_success(RequestId id) noexcept;
  uint32_t on_error(RequestId id, ibv_wc_status status) noexcept;
  // The oldest Work if it has succeeded; the caller discards it.
  [[nodiscard]] Work* finished_work() noexcept {
    return !works_.empty() && has_finished(works_.front()) ? &works_.front() : nullptr;
  }
  // For after the queue has failed and drained: the oldest Work, and what became of it.
  [[nodiscard]] Work* remaining_work() noexcept { return works_.empty() ? nullptr : &works_.front(); }
  [[nodiscard]] int outcome_of(const Work& work, int otherwise) const noexcept;
  // Posts nothing more but a marker.
  void stop() noexcept;
  // After the queue pair has been destroyed.
  void release_all() noexcept;

  [[nodiscard]] uint16_t in_flight() const noexcept { return id_.sequence - retired_; }
  [[nodiscard]] uint32_t transfers_in_flight() const noexcept { return transfers_; }
  [[nodiscard]] uint32_t inline_bytes() const noexcept { return inline_bytes_; }
  // The errno of a post that the driver refused.
  [[nodiscard]] int post_error() const noexcept { return post_error_; }

 private:
  friend class SendPool;

  std::byte* stage_inline(SendPool::Slot& slot) noexcept {
    slot.pieces[0].addr = reinterpret_cast<uintptr_t>(slot.inline_data.data());
    slot.request.send_flags = IBV_SEND_INLINE;
    return slot.inline_data.data();
  }
  std::byte* reserve_slowly(size_t bytes) noexcept;
  bool admit(bool with_buffer) noexcept;
  SendPool::Slot& next_slot() noexcept;
  SendPool::Slot& stage_rdma(ibv_wr_opcode opcode, std::span<const ibv_sge> local,
                             RemoteBuffer remote) noexcept;
  void describe_packet(SendPool::Slot& slot, size_t bytes, bool confirm) noexcept;
  void number(ibv_send_wr& request, uint16_t flags) noexcept;
  void join_batch(SendPool::Slot& slot) noexcept;
  void append(SendPool::Slot& slot, uint16_t flags) noexcept;
  void append_write(SendPool::Slot& slot, Work& work) noexcept;
  void hold(Work& work) noexcept;
  void signal(ibv_send_wr& request) noexcept;
  void post(uint32_t count) noexcept;
  void submit() noexcept;
  void touch_peer() noexcept;
  uint32_t confirm_up_to(uint16_t confirmations) noexcept;
  [[nodiscard]] bool has_finished(const Work& work) const noexcept {
    return static_cast<int16_t>(retired_ - work.sequence) >= 0;
  }

  SendPool& pool_;
  ibv_qp* qp_;
  uint32_t inline_bytes_;
  uint16_t depth_;
  uint16_t signal_interval_;
  RequestId id_;          // of the last request
  uint16_t retired_ = 0;  // the sequence up to which all have succeeded
  uint16_t confirmed_ = 0;
  uint16_t unsignalled_ = 0;  // requests since the last signalled one
  uint16_t signals_ = 0;      // signalled requests in flight
  uint16_t transfers_ = 0;
  uint16_t reads_ = 0;
  uint16_t sequence_at_tick_ = 0;
  bool awaited_ = false;  // somebody waits for one of the unsignalled requests
  bool pressed_ = false;  // the pool is short, so the next request must not linger
  bool stopped_ = false;
  bool failed_ = false;
  bool marked_ = false;
  const bool flushes_by_read_;
  uint16_t first_failed_ = 0;
  uint16_t guilty_ = 0;
  int guilt_ = 0;  // the error of request `guilty_`
  int post_error_ = 0;
  RemoteBuffer peer_word_;
  Agenda& agenda_;
  Chore& chore_;
  List<Work, &Work::hook> works_;
  SendPool::Tail tail_{.queue = this};
};

}  // namespace pinion::verbs
