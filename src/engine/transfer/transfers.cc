#include "engine/transfer/transfers.h"

#include "engine/request/device_transfer.h"
#include "memory/gpu/device_paths.h"

namespace pinion {

const Pin* pin_device(const RegionTable& regions, Transfer& transfer, iovec piece) noexcept {
  if (!transfer.peer->outbox->channel->limits.direct_rma) return nullptr;
  Pin& pin = transfer.device->pin;
  if (pin.covered_from(piece.iov_base, Access::local_write) >= piece.iov_len) return &pin;
  Pin next = regions.device_paths()->pin(transfer.buffers.view().kind, piece);
  return next ? &(pin = std::move(next)) : nullptr;
}

}  // namespace pinion
