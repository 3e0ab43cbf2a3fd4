#include "link/verbs/resources.h"

#include <bit>

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

template <class Handle>
Handle require(Handle handle, const char* what, const Device& device) {
  if (handle) return handle;
  const int error = last_errno();
  throw Error(error, fmt::format("cannot make a {} on {}: {}", what, device.name(), error_text(error)));
}

}  // namespace

uint64_t Exposures::add(Pin pin) {
  if (free_.empty()) {
    free_.reserve(std::bit_ceil(pins_.size() + 1));
    pins_.push_back(std::move(pin));
    return pins_.size() - 1;
  }
  const uint32_t slot = free_.back();
  free_.pop_back();
  pins_[slot] = std::move(pin);
  return slot;
}

void Exposures::remove(uint64_t handle) noexcept {
  if (handle >= pins_.size() || !pins_[handle]) return;
  pins_[handle].reset();
  free_.push_back(static_cast<uint32_t>(handle));
}

Queues::Queues(Device& device, RegistrationCache& cache, const Sizing& planned, DeviceObserver& observer)
    : sizing(planned),
      comp_channel(require(device.create_comp_channel(), "completion channel", device)),
      cq(require(device.create_cq(sizing.cq_entries(), comp_channel.get(), &observer), "completion queue",
                 device)),
      receives(device, cache, sizing, observer),
      sends(cache, sizing) {}

Lane* Resources::look_up_lane(uint32_t qp_number) noexcept {
  const auto found = lanes.find(qp_number);
  if (found == lanes.end()) return nullptr;
  recent_number = qp_number;
  return recent_lane = found->second;
}

}  // namespace pinion::verbs
