// Wraps a data transfer call for an ops table. If the call fails, it sends what FI_MORE has held back.
#pragma once

#include "prov/objects/endpoint.h"

namespace pinion {

template <auto Function>
struct TransferShim;

// By fi_msg(3), a call that fails sends whatever earlier ones held back with FI_MORE.
template <class... A, ssize_t (*Function)(Endpoint&, A...)>
struct TransferShim<Function> {
  static ssize_t call(fid_ep* handle, A... args) noexcept {
    return without_exceptions([&] {
      auto& endpoint = object_of<Endpoint>(handle);
      const ssize_t result = Function(endpoint, args...);
      if (result != 0) [[unlikely]]
        endpoint.end_batch();
      return result;
    });
  }
};

}  // namespace pinion
