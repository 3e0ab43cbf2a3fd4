// The sending half of a queue pair: admission, sparse signalling, and what each request keeps alive.
#pragma once

#include <sys/uio.h>

#include <array>
#include <boost/container/static_vector.hpp>
#include <deque>
#include <functional>
#include <span>

#include "link/link.h"
#include "link/verbs/queue/buffer_pool.h"
#include "link/verbs/queue/packet_history.h"
#include "link/verbs/queue/sizing.h"
#include "link/verbs/queue/task_queue.h"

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
  bool is_report = false;
  uint32_t bytes = 0;  // of a transfer
  uint32_t buffer = no_buffer;
  uint64_t token = 0;
  boost::container::static_vector<Pin, max_pieces> pins;
  boost::container::static_vector<iovec, max_pieces> scatter;  // where a read into `buffer` belongs
};

// The layout of wr_id. A completion carries running totals, so nothing is recorded for most requests.
struct RequestId {
  static constexpr uint8_t is_send = 1, is_drain = 2, wants_confirmation = 4, is_unflushed_write = 8;

  uint16_t sequence;       // requests posted so far, modulo 2^16
  uint16_t confirmations;  // those among them that on_confirmed counts
  uint16_t owner;          // tells a queue pair from an earlier one with the same number
  uint16_t flags;
};

// What the send queues of one link share.
class SendPool {
 public:
  // Throws Error.
  SendPool(RegistrationCache& cache, const Sizing& sizing);

  void set_stats(TrafficStats& stats, Stat& bytes) noexcept {
    stats_ = &stats;
    bytes_ = &bytes;
  }
  [[nodiscard]] const PinnedBlock& scratch() const noexcept { return scratch_; }
  [[nodiscard]] const BufferPool& buffers() const noexcept { return buffers_; }
  [[nodiscard]] bool has_batch() const noexcept { return batch_owner_ != nullptr; }
  void submit_batch() noexcept;
  // Pings behind unsignalled requests that have gone idle, schedules the tasks of queues that have long had
  // no completion, and adds buffers if stalled peers hold them all. Returns whether it added any.
  bool tick(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept { return starved_ || !busy_.empty(); }

 private:
  friend class SendQueue;
  static constexpr uint32_t max_batch = 16;

  struct Slot {
    ibv_send_wr request;
    std::array<ibv_sge, max_pieces> pieces;
  };
  struct Busy {
    ListHook hook;
    SendQueue* queue;
  };

  // Free buffers, less those that were added for peers that hold none.
  [[nodiscard]] int32_t shared_buffers() const noexcept {
    return static_cast<int32_t>(buffers_.free() + planned_buffers_ - buffers_.size());
  }

  // Free entries of the completion queue. Each posted request takes one.
  int32_t cq_credits_;
  int32_t plenty_of_credits_;  // below this many, queues share fairly and signal every request
  int32_t reserved_credits_;   // how far below zero pings and drain requests may go
  uint32_t planned_buffers_;   // before the pool grew
  uint32_t batched_ = 0;       // requests in `slots_` that wait for one doorbell
  SendQueue* batch_owner_ = nullptr;
  TrafficStats* stats_ = nullptr;
  Stat* bytes_ = nullptr;
  const bool signals_writes_;
  const bool posts_by_write_;
  bool starved_ = false;  // a queue that expects no completion found no buffer
  PinnedBlock scratch_;   // eight bytes that peers read and write when they need a completion
  BufferPool buffers_;
  std::deque<Work> works_;
  List<Work, &Work::hook> free_works_;
  List<Busy, &Busy::hook> busy_;  // queues that have posted since a tick last found them idle
  std::array<Slot, max_batch> slots_{};
};

class SendQueue {
 public:
  struct Setup {
    const QueuePair& qp;
    uint32_t key;  // of its connection
    uint32_t depth;
    bool for_lane;  // it carries no packets
    RemoteBuffer peer_scratch;
  };
  struct KeptPacket {
    std::span<const std::byte> bytes;
    bool wants_confirmation;  // and has not had it
    bool acknowledged;
  };
  static constexpr uint32_t max_inline_bytes = PacketHistory<RequestId>::max_inline_bytes;
  // A queue without a completion for this long has its task scheduled at each tick.
  static constexpr uint64_t least_stall_ns = 1'000'000'000;

  // `task` is also scheduled if the driver refuses a request.
  SendQueue(SendPool& pool, const Setup& setup, TaskQueue& tasks, Task& task) noexcept;
  SendQueue(const SendQueue&) = delete;
  SendQueue& operator=(const SendQueue&) = delete;

  // As Channel's.
  [[nodiscard]] std::byte* reserve(size_t bytes) noexcept {
    if (bytes > inline_bytes_ || !history_.has_room() || pool_.has_batch() || in_flight() >= depth_ ||
        pool_.cq_credits_ < pool_.plenty_of_credits_) [[unlikely]] {
      return reserve_slowly(bytes);
    }
    return stage_inline(pool_.slots_[0]);
  }
  void commit(size_t bytes, CommitOptions options) noexcept;
  // A signalled send with immediate data. False if there is no room now.
  [[nodiscard]] bool post_report(std::span<const std::byte> report) noexcept;

  // A transfer takes a Work, which it then posts or discards. Null if there is no room now.
  [[nodiscard]] Work* begin_work(bool with_buffer) noexcept;
  void post_transfer(Work& work, bool is_read, std::span<const ibv_sge> local, RemoteBuffer remote) noexcept;
  void post_inline_write(Work& work, std::span<const std::byte> data, RemoteBuffer to) noexcept;
  void discard(Work& work) noexcept;
  // Makes sure that a completion will cover everything posted so far, by a ping if need be.
  void signal_tail() noexcept;
  // Makes sure that the peer's adapter has something to acknowledge.
  void probe() noexcept;
  // Raises a solicited event at the peer, unless the queue is full or that has been tried enough.
  void wake_peer() noexcept;
  // Posted to a queue pair in error, it completes after everything else. False if it must be tried again.
  [[nodiscard]] bool post_drain() noexcept;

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
  // Also for then: visits the last packets, newest first, as far back as their bytes are still there. That
  // covers all that have not been acknowledged.
  void for_each_kept(const std::function<void(const KeptPacket&)>& visit) const;
  // Posts nothing more but the drain request.
  void stop() noexcept;
  // After the queue pair has been destroyed.
  void release_all() noexcept;

  [[nodiscard]] uint16_t in_flight() const noexcept { return id_.sequence - succeeded_through_; }
  // Whether the last request has been seen to succeed or fail, or is the one that `id` names.
  [[nodiscard]] bool is_idle() const noexcept {
    return in_flight() == 0 || (failed_ && last_failed_ == id_.sequence);
  }
  [[nodiscard]] bool is_last(RequestId id) const noexcept {
    return (id.flags & (RequestId::is_send | RequestId::is_drain)) == RequestId::is_send && owns(id) &&
           id.sequence == id_.sequence;
  }
  [[nodiscard]] uint16_t last_request() const noexcept { return id_.sequence; }
  [[nodiscard]] bool has_succeeded(uint16_t request) const noexcept {
    return static_cast<uint16_t>(id_.sequence - request) >= in_flight();
  }
  [[nodiscard]] uint64_t packets() const noexcept { return history_.total(); }
  [[nodiscard]] size_t unacknowledged_packets() const noexcept;
  // For how long a completion has been due and none has come, as far as the ticks have seen.
  [[nodiscard]] uint64_t silent_ns(uint64_t now) const noexcept {
    return silent_since_ns_ != 0 && now > silent_since_ns_ ? now - silent_since_ns_ : 0;
  }
  // At most how many bytes of transfers must move before the next completion.
  [[nodiscard]] size_t bytes_before_completion() const noexcept;
  // Whether a request failed on its own account, rather than with the connection.
  [[nodiscard]] bool was_refused() const noexcept { return culprit_error_ != 0; }
  [[nodiscard]] const Work* newest_work() const noexcept { return works_.empty() ? nullptr : &works_.back(); }
  [[nodiscard]] uint32_t reports_in_flight() const noexcept { return reports_; }
  [[nodiscard]] uint32_t transfers_in_flight() const noexcept { return transfers_; }
  [[nodiscard]] uint32_t inline_bytes() const noexcept { return inline_bytes_; }
  // The errno of a post that the driver refused.
  [[nodiscard]] int post_error() const noexcept { return post_error_; }

 private:
  friend class SendPool;

  std::byte* stage_inline(SendPool::Slot& slot) noexcept {
    std::byte* data = history_.next().data.data();
    slot.pieces[0].addr = reinterpret_cast<uintptr_t>(data);
    slot.request.send_flags = IBV_SEND_INLINE;
    return data;
  }
  std::byte* stage_buffer(Work& work) noexcept;
  void tick(uint64_t now) noexcept;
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
  void ping() noexcept;
  bool post_ping(ibv_wr_opcode opcode, unsigned send_flags) noexcept;
  uint32_t confirm_up_to(uint16_t confirmations) noexcept;
  [[nodiscard]] bool has_finished(const Work& work) const noexcept {
    return static_cast<int16_t>(succeeded_through_ - work.sequence) >= 0;
  }

  SendPool& pool_;
  ibv_qp* qp_;
  PacketHistory<RequestId> history_;
  uint32_t inline_bytes_;
  uint16_t depth_;  // requests that may be in flight, less the room kept for a ping and the drain request
  uint16_t signal_interval_;        // every so many requests, one asks for a completion
  RequestId id_;                    // of the last request
  uint16_t succeeded_through_ = 0;  // the sequence up to which all have succeeded
  uint16_t confirmed_ = 0;          // the count of confirmations that has been reported
  uint16_t unsignalled_ = 0;        // requests since the last signalled one
  uint16_t signals_ = 0;            // signalled requests in flight
  uint16_t transfers_ = 0;          // reads and writes of application data in flight
  uint16_t reads_ = 0;              // the reads among them
  uint16_t reports_ = 0;            // in flight
  uint64_t silent_since_ns_ = 0;    // the first tick since the last completion at which one was due, or 0
  uint16_t sequence_at_tick_ = 0;   // unchanged a tick later, it shows that the queue is idle
  uint16_t pings_ = 0;              // posted so far, wake requests included, modulo 2^16
  uint16_t others_at_wake_ = 0;     // how many other requests had been posted at the last wake request
  uint8_t repeated_wakes_ = 0;      // wake requests since the last of those others
  bool awaited_ = false;            // somebody waits for one of the unsignalled requests
  bool pool_is_low_ = false;        // the pool is short, so the next request is signalled
  bool stopped_ = false;
  bool failed_ = false;
  bool drain_posted_ = false;
  const bool pings_by_read_;                     // only a read proves that earlier writes are visible
  uint16_t first_failed_ = 0, last_failed_ = 0;  // sequences, once `failed_`
  uint16_t culprit_ = 0;                         // the sequence of the request that broke the queue pair
  int culprit_error_ = 0;                        // and its error; 0 if the connection just broke
  int post_error_ = 0;
  RemoteBuffer peer_scratch_;
  TaskQueue& tasks_;
  Task& task_;
  List<Work, &Work::hook> works_;
  SendPool::Busy busy_{.queue = this};
};

}  // namespace pinion::verbs
