// The sending side of bulk transfers: it exposes or sends the bytes.
#pragma once

#include "engine/transfer/transfers.h"

namespace pinion {

class Sources final : public Transfers<Source, RequestKind::source> {
 public:
  using Transfers::Transfers;

  // Makes a source for a transmit's buffers and sends `header`, whose stream names it. With `with_key`, the
  // peer may read the start at once. Returns 0, FI_EAGAIN if the channel has no room, or FI_ENOMEM.
  template <class Header>
  [[nodiscard]] int announce(Transmit& owner, TransferClient& client, Header header, bool with_key) noexcept {
    Source* source = open_stream(owner, client, with_key, header.stream);
    if (source == nullptr) return ENOMEM;
    if (!Outbox::try_send(*owner.peer, header)) {
      withdraw_chunks(*source);
      pool_.release(*source);
      return EAGAIN;
    }
    owner.transfer = source->id;
    trace_state(*source);
    return 0;
  }
  // Starts a new source for a sink that is waiting already. With `copy`, the bytes go as packets.
  void answer(Source& source, uint64_t sink, bool copy) noexcept;

  // Packets. A stale name is no fault, since an abort can cross them.
  bool on_pull(Peer& peer, const wire::Pull& header) noexcept;
  bool on_release(Peer& peer, const wire::Release& header) noexcept;
  bool on_done(Peer& peer, const wire::Status& header) noexcept;

  // For a cancelled owner: sends no more, and waits only for `done`. False while the peer's adapter can still
  // read the buffers.
  [[nodiscard]] bool abandon(PoolId id) noexcept;

  // Sends the bytes that go as packets. False if some are left.
  [[nodiscard]] bool serve(Peer& peer) noexcept;
  // On return, no source uses the region.
  void region_closing(const Region& region) noexcept;

 private:
  Source* open_stream(Transmit& owner, TransferClient& client, bool with_key, wire::Stream& stream) noexcept;
  bool expose_next(Source& source, Source::Chunk& chunk, bool speculative, wire::Exposed& window) noexcept;
  [[nodiscard]] bool share(Source& source) noexcept;
  void offer_chunks(Source& source) noexcept;
  void start_copying(Source& source) noexcept;
  [[nodiscard]] bool copy(Transfer& source) noexcept;
  [[nodiscard]] bool send_staged(Transfer& source, const wire::Data& header, size_t max_bytes) noexcept;
  static void withdraw_chunks(Source& source) noexcept;
  void abort(Source& source, wire::Outcome outcome, Failure failure) noexcept;
  void deny(Source& source) noexcept;
  void finish(Source& source, Failure failure) noexcept override;
};

}  // namespace pinion
