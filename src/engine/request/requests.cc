#include "engine/request/requests.h"

#include <rdma/fi_errno.h>

#include "engine/request/device_transfer.h"
#include "observe/log.h"

namespace pinion {

Failure failure_of(wire::Outcome outcome) noexcept {
  if (outcome == wire::Outcome::success) return {};
  if (outcome == wire::Outcome::cancelled) return {FI_ECONNABORTED, "it cancelled the transfer"};
  if (outcome != wire::Outcome::denied) return {FI_EREMOTEIO, "it could not complete the transfer"};
  return {FI_EACCES,
          "it refused the access: the key is wrong or closed, or the region lacks the range or the right"};
}

DeviceTransfer* new_device_transfer(BufferView buffers) noexcept {
  return new (std::nothrow) DeviceTransfer(buffers);
}

void DeleteDeviceTransfer::operator()(DeviceTransfer* device) const noexcept { delete device; }

void record_state(const Request& request) noexcept {
  const auto detail = static_cast<unsigned>(request.kind) << 8 | static_cast<unsigned>(request.state);
  // The address tells apart the requests of different endpoints.
  record_trace(TraceEvent::request, reinterpret_cast<uintptr_t>(&request), request.length,
               static_cast<uint16_t>(detail));
}

void report_illegal_step(const Request& request, RequestState to) noexcept {
  PINION_WARN("internal error, please report it: a {} request went from {} to {}", name_of(request.kind),
              name_of(request.state), name_of(to));
}

}  // namespace pinion
