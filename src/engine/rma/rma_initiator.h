// Carries out this endpoint's reads, writes and atomics, in order for each peer. The adapter does the RMA
// that it can. The rest, and all atomics, go to the target as packets.
#pragma once

#include "engine/rma/remote_keys.h"
#include "engine/send/transmits.h"
#include "engine/transfer/sinks.h"
#include "engine/transfer/sources.h"

namespace pinion {

class RmaInitiator final : public RequestHolder, private TransferClient {
 public:
  RmaInitiator(const RegionTable& regions, Scheduler& scheduler, Outbox& outbox, Transmits& transmits,
               Sources& sources, Sinks& sinks, bool repeats_short_writes = false) noexcept
      : regions_(regions),
        scheduler_(scheduler),
        outbox_(outbox),
        transmits_(transmits),
        sources_(sources),
        sinks_(sinks),
        repeats_short_writes_(repeats_short_writes) {}

  static void enqueue(Transmit& transmit) noexcept {
    transmit.peer->initiator.edit().queue.push_back(transmit);
  }
  // Starts what is queued. False if the link must be asked again.
  [[nodiscard]] bool serve(Peer& peer) noexcept;

  // The adapter has finished a piece of the operation with this token.
  void on_direct_end(uint64_t token, int error) noexcept;
  // Packets.
  bool on_write_reply(Peer& peer, const wire::Status& header) noexcept;
  bool on_atomic_reply(Peer& peer, const wire::Status& header, wire::Bytes results) noexcept;
  bool on_key_answer(Peer& peer, const wire::KeyAnswer& header) noexcept;

  // For a cancelled operation that has started and has no transfer: sends no more of it, which may end it.
  // False while the adapter has its buffers.
  [[nodiscard]] bool abandon(Transmit& transmit) noexcept;

  // Transmits fails the requests that have started.
  void fail_started(Peer& peer, Failure /*failure*/) noexcept override {
    InitiatorState& state = peer.initiator.edit();
    state.pieces = state.queries = state.unanswered = state.under_way = 0;
    state.refused = false;
    keys_.forget(peer);
  }
  void fail_waiting(Peer& peer, Failure failure) noexcept override {
    transmits_.finish_all(peer.initiator.edit().queue, failure);
  }

 private:
  enum class Route : uint8_t { packets, adapter, undecided };

  [[nodiscard]] Route choose_route(Rma& rma) noexcept;
  [[nodiscard]] Route route_for_device(Rma& rma) noexcept;
  [[nodiscard]] Route look_up_key(Rma& rma) noexcept;
  [[nodiscard]] bool must_wait(const Transmit& transmit, Route route) noexcept;
  // Each start returns as serve does.
  [[nodiscard]] bool start_direct(Rma& rma) noexcept;
  [[nodiscard]] bool start_by_packets(Rma& rma) noexcept;
  [[nodiscard]] bool start_atomic(Atomic& atomic) noexcept;
  [[gnu::noinline]] static bool send_staged_run(Atomic& atomic, const wire::Atomic& header) noexcept;
  void finish_direct(Rma& rma) noexcept;
  [[nodiscard]] bool may_land_twice(const Rma& rma) const noexcept;
  void note_dropped(Rma& rma, int error) noexcept;
  static void repeat(Rma& rma) noexcept;
  void take_answer(Peer& peer) noexcept;
  void note_progress(Peer& peer) noexcept;
  void on_transfer_end(const Transfer& transfer, Failure failure) noexcept override;

  const RegionTable& regions_;
  Scheduler& scheduler_;
  Outbox& outbox_;
  Transmits& transmits_;
  Sources& sources_;
  Sinks& sinks_;
  const bool repeats_short_writes_;
  RemoteKeys keys_;
  uint64_t next_sequence_ = 0;
};

}  // namespace pinion
