// Completes the ops tables that several kinds of endpoint fill in part: each gets its size, and the calls
// that it leaves out give FI_ENOSYS.
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>

#include "prov/objects/object.h"

namespace pinion {

template <class... Slot>
void refuse_if_empty(Slot&... slots) noexcept {
  ((slots = slots != nullptr ? slots : Slot{unsupported}), ...);
}

inline fi_ops_ep endpoint_table(fi_ops_ep ops) noexcept {
  ops.size = sizeof ops;
  refuse_if_empty(ops.cancel, ops.getopt, ops.setopt, ops.tx_ctx, ops.rx_ctx, ops.rx_size_left,
                  ops.tx_size_left);
  return ops;
}

inline fi_ops_cm cm_table(fi_ops_cm ops) noexcept {
  ops.size = sizeof ops;
  refuse_if_empty(ops.setname, ops.getname, ops.getpeer, ops.connect, ops.listen, ops.accept, ops.reject,
                  ops.shutdown, ops.join);
  return ops;
}

}  // namespace pinion
