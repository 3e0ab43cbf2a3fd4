// What the layers above see of the verbs link.
#pragma once

#include <memory>
#include <vector>

#include "config/settings.h"
#include "device/adapter.h"
#include "link/link.h"
#include "memory/cache/registration_cache.h"

namespace pinion {

// A protection domain and a registration cache for each rail. It outlives its links.
class VerbsDomain {
 public:
  // `rails` are ports of one network, the home rail first. Throws Error.
  static std::unique_ptr<VerbsDomain> open(const std::vector<Adapter>& rails, const Settings& settings);
  virtual ~VerbsDomain() = default;

  // The home rail's, where the application's regions are registered.
  [[nodiscard]] virtual RegistrationCache& cache() noexcept = 0;
  // Of the home rail, which alone reaches device memory.
  [[nodiscard]] virtual DeviceRegistrar& device_registrar() noexcept = 0;
  // Holds the port of `name`, whose IP is one of the adapter's; port 0 is replaced by a free one. Throws
  // Error, with FI_EADDRINUSE if the port is taken. An `idle` link pins nothing until it is started.
  [[nodiscard]] virtual std::unique_ptr<Link> open_link(Address& name, bool idle = false) = 0;
};

}  // namespace pinion
