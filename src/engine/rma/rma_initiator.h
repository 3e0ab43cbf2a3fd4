// Carries out this endpoint's reads, writes and atomics, in order for each peer. The adapter does the RMA
// that it can. The rest, and all atomics, go to the target as packets.
#pragma once

#include "engine/send/transmits.h"
#include "engine/transfer/sinks.h"
#include "engine/transfer/sources.h"

namespace pinion {

class RmaInitiator final : public RequestHolder, private TransferClient {
 public:
  RmaInitiator(const RegionTable& regions, Scheduler& scheduler, Outbox& outbox, Transmits& transmits,
               Sources& sources, Sinks& sinks) noexcept
      : regions_(regions),
        scheduler_(scheduler),
        outbox_(outbox),
        transmits_(transmits),
        sources_(sources),
        sinks_(sinks) {}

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

  // Transmits fails the requests that have started.
  void fail_started(Peer& peer, Failure /*failure*/) noexcept override {
    peer.initiator.edit().unanswered = 0;
  }
  void fail_waiting(Peer& peer, Failure failure) noexcept override {
    transmits_.finish_all(peer.initiator.edit().queue, failure);
  }

 private:
  // Each start returns as serve does.
  [[nodiscard]] bool suits_adapter(const Rma& rma) const noexcept;
  [[nodiscard]] bool start_direct(Rma& rma) noexcept;
  [[nodiscard]] bool start_by_packets(Rma& rma) noexcept;
  [[nodiscard]] static bool start_atomic(Atomic& atomic) noexcept;
  void finish_direct(Rma& rma) noexcept;
  void take_answer(Peer& peer) noexcept;
  void on_transfer_end(const Transfer& transfer, Failure failure) noexcept override;

  const RegionTable& regions_;
  Scheduler& scheduler_;
  Outbox& outbox_;
  Transmits& transmits_;
  Sources& sources_;
  Sinks& sinks_;
};

}  // namespace pinion
