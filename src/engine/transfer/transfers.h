// Bulk transfers, which carry large messages and the RMA that the adapter does not do. The sink reads the
// source's memory, chunk by chunk; where either side cannot pin, the source sends the rest as packets.
#pragma once

#include "base/os/fault_guard.h"
#include "core/region_table.h"
#include "engine/flow/outbox.h"
#include "engine/request/request_pools.h"

namespace pinion {

// The application's own registration of a request's buffer in host memory, or null.
inline const Pin* pin_of(const RegionTable& regions, const Posted* request) noexcept {
  const Region* region =
      request != nullptr && request->descriptor != 0 ? regions.find(request->descriptor) : nullptr;
  return region != nullptr && region->pin && region->kind == MemoryKind::host ? &region->pin : nullptr;
}

// Null unless the channel's adapter can reach this piece of the transfer's device memory.
const Pin* pin_device(const RegionTable& regions, Transfer& transfer, iovec piece) noexcept;

// Whether the memory behind a peer's access may be missing or protected.
inline bool may_fault(const Region* region) noexcept {
  return region != nullptr && region->backing != Backing::fixed;
}

// Runs `access` on memory of the region, which may be null. False if it faulted.
template <class Access>
[[nodiscard]] bool touch(const Region* region, Access access) noexcept {
  return may_fault(region) ? FaultGuard::run(access) : (access(), true);
}

// What the two ends have in common.
template <class End, RequestKind Kind>
class Transfers : public RequestHolder {
 public:
  Transfers(RequestPool<End, Kind>& pool, const RegionTable& regions, Scheduler& scheduler,
            Outbox& outbox) noexcept
      : pool_(pool), regions_(regions), scheduler_(scheduler), outbox_(outbox) {}

  // Null if there is no memory. `client` hears of its end.
  [[nodiscard]] End* make(Peer& peer, TransferClient& client, const Buffers& buffers,
                          size_t length) noexcept {
    constexpr auto first = Kind == RequestKind::source ? RequestState::announced : RequestState::reading;
    End* transfer = pool_.make(first, &peer, length);
    if (transfer == nullptr) return nullptr;
    transfer->client = &client;
    transfer->buffers = buffers;
    transfer->end = length;
    if (buffers.is_on_device()) [[unlikely]] {
      transfer->device.reset(new_device_transfer(transfer->buffers.view()));
      if (!transfer->device) return pool_.release(*transfer), nullptr;
    }
    scheduler_.watch(peer);
    return transfer;
  }

  void fail_started(Peer& peer, Failure failure) noexcept override {
    if (!peer.has_traffic()) return;
    pool_.for_each([&](End& transfer) {
      if (transfer.peer == &peer) finish(transfer, failure);
    });
  }

 protected:
  ~Transfers() = default;

  // Tells its client, and frees it.
  virtual void finish(End& transfer, Failure failure) noexcept = 0;

  RequestPool<End, Kind>& pool_;
  const RegionTable& regions_;
  Scheduler& scheduler_;
  Outbox& outbox_;
};

}  // namespace pinion
