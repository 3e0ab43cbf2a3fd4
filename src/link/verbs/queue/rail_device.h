// One port that a domain uses, with its protection domain and registrations.
#pragma once

#include <string>

#include "config/settings.h"
#include "device/adapter.h"
#include "device/device.h"
#include "memory/cache/registration_cache.h"

namespace pinion::verbs {

struct RailDevice {
  // Throws Error.
  RailDevice(const Adapter& port, const Settings& settings)
      : adapter(port), device(port.device, port.port, settings.relaxed_ordering), cache(device, settings) {}

  const Adapter adapter;
  const std::string label = adapter.device + ":" + std::to_string(adapter.port);
  Device device;
  RegistrationCache cache;
};

}  // namespace pinion::verbs
