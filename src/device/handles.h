// Owners for the handles of libibverbs and librdmacm.
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cerrno>
#include <memory>
#include <type_traits>

namespace pinion {

// The two libraries return an errno, or -1 with errno set, depending on the call and the driver.
inline int errno_of(int result) noexcept {
  if (result >= 0) return result;
  if (result != -1) return -result;
  return errno != 0 ? errno : EIO;
}

// For a call that returned null.
inline int last_errno() noexcept { return errno_of(-1); }

void log_close_failure(int error) noexcept;

template <auto Destroy>
struct Closer {
  template <class T>
  void operator()(T* handle) const noexcept {
    if constexpr (std::is_void_v<decltype(Destroy(handle))>) {
      Destroy(handle);
    } else if (const int error = errno_of(Destroy(handle))) {
      log_close_failure(error);
    }
  }
};

using DeviceListHandle = std::unique_ptr<ibv_device*, Closer<ibv_free_device_list>>;
using ContextHandle = std::unique_ptr<ibv_context, Closer<ibv_close_device>>;
using PdHandle = std::unique_ptr<ibv_pd, Closer<ibv_dealloc_pd>>;
using CompChannelHandle = std::unique_ptr<ibv_comp_channel, Closer<ibv_destroy_comp_channel>>;
using CqHandle = std::unique_ptr<ibv_cq, Closer<ibv_destroy_cq>>;
using SrqHandle = std::unique_ptr<ibv_srq, Closer<ibv_destroy_srq>>;
using QpHandle = std::unique_ptr<ibv_qp, Closer<ibv_destroy_qp>>;
using CmChannelHandle = std::unique_ptr<rdma_event_channel, Closer<rdma_destroy_event_channel>>;
using CmIdHandle = std::unique_ptr<rdma_cm_id, Closer<rdma_destroy_id>>;

}  // namespace pinion
