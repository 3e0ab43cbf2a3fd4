// Joins a device and a registration cache.
#include "link/verbs/verbs_domain.h"

#include "device/device.h"
#include "link/verbs/verbs_link.h"

namespace pinion {
namespace {

class OpenDomain final : public VerbsDomain {
 public:
  OpenDomain(const Adapter& adapter, const Settings& settings)
      : adapter_(adapter),
        settings_(settings),
        device_(adapter.device, adapter.port),
        cache_(device_, settings) {}

  RegistrationCache& cache() noexcept override { return cache_; }
  std::unique_ptr<Link> open_link(Address& name) override {
    auto link = std::make_unique<verbs::VerbsLink>(device_, cache_, adapter_, name, settings_);
    link->allocate();
    return link;
  }
  std::unique_ptr<Link> open_idle_link(Address& name) override {
    return std::make_unique<verbs::VerbsLink>(device_, cache_, adapter_, name, settings_);
  }

 private:
  Adapter adapter_;
  Settings settings_;
  Device device_;
  RegistrationCache cache_;
};

}  // namespace

std::unique_ptr<VerbsDomain> VerbsDomain::open(const std::vector<Adapter>& rails, const Settings& settings) {
  return std::make_unique<OpenDomain>(rails.front(), settings);
}

}  // namespace pinion
