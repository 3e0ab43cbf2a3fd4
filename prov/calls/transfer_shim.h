// What data transfer calls share: posting on host or device memory, and their wrapper for an ops table.
#pragma once

#include "prov/calls/call_buffers.h"
#include "prov/objects/endpoint.h"

namespace pinion {

template <class Operation>
[[gnu::noinline]] ssize_t classify_and_post(Endpoint& ep, Operation&& operation, void* const* descriptors) {
  void* const only = std::bit_cast<void*>(operation.descriptor);
  if (descriptors == nullptr && only != nullptr) descriptors = &only;
  Domain& domain = ep.domain();
  const int error = domain.device_memory().classify(domain.regions(), operation.buffers, descriptors);
  return error != 0 ? error : ep.post(operation);
}

// Posts an operation on these buffers, wherever they are.
template <class Operation>
[[gnu::always_inline]] inline ssize_t post_on(Endpoint& ep, const CallBuffers& buffers,
                                              const Operation& operation) {
  if (ep.domain().device_memory().may_hold(buffers.any_descriptor)) [[unlikely]]
    return classify_and_post(ep, Operation(operation), buffers.descriptors);
  return ep.post(operation);
}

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
