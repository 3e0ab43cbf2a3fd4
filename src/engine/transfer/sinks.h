// The receiving side of bulk transfers: it reads or asks for the bytes.
#pragma once

#include "engine/transfer/transfers.h"

namespace pinion {

class Sinks final : public Transfers<Sink, RequestKind::sink> {
 public:
  using Transfers::Transfers;

  // Starts a new sink on a stream that its peer has announced. With `copy`, it asks for the bytes as packets.
  // The sink may end before this returns.
  void pull(Sink& sink, const wire::Stream& stream, bool copy) noexcept;
  // Asks the peer for a range of its region, for an RMA read. Returns as Sources::announce does.
  [[nodiscard]] int request_read(Rma& owner, TransferClient& client) noexcept;

  // Packets. A stale name is no fault, since an abort can cross them.
  bool on_offer(Peer& peer, const wire::Offer& header) noexcept;
  bool on_share(Peer& peer, const wire::Offer& header, wire::Bytes payload) noexcept;
  bool on_data(Peer& peer, const wire::Data& header, wire::Bytes payload) noexcept;
  bool on_abort(Peer& peer, const wire::Status& header) noexcept;
  // The link has finished a read with this token.
  void on_read_end(uint64_t token, int error) noexcept;

  // For a cancelled owner: places no more bytes. The sink ends once it has heard from its source, perhaps at
  // once. False while the adapter can still write to the buffers.
  [[nodiscard]] bool abandon(PoolId id) noexcept;

  // Starts the reads that the link had no room for, and ends sinks that waited for a GPU. False if some are
  // left.
  [[nodiscard]] bool serve(Peer& peer) noexcept;
  // On return, no sink uses the region.
  void region_closing(const Region& region) noexcept;

 private:
  [[nodiscard]] bool start_reads(Sink& sink) noexcept;
  void ask_for_copy(Sink& sink, size_t offset) noexcept;
  void defer(Sink& sink) noexcept;
  [[nodiscard]] bool awaits_device(Sink& sink) noexcept;
  static void cancel_reads(Sink& sink) noexcept;
  void advance(Sink& sink) noexcept;
  void finish(Sink& sink, Failure failure) noexcept override;
};

}  // namespace pinion
