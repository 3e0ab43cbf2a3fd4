// Joins a device and a registration cache.
#include "link/verbs/verbs_domain.h"

#include "device/loopback.h"
#include "link/verbs/verbs_link.h"
#include "observe/log.h"

namespace pinion {
namespace {

class OpenDomain final : public VerbsDomain {
 public:
  OpenDomain(const std::vector<Adapter>& rails, const Settings& settings) : settings_(settings) {
    ports_.emplace_back(rails.front(), settings);
    loopback_.emplace(ports_.front().device, ports_.front().cache);
    for (size_t i = 1; i < std::min(rails.size(), max_rails); ++i) {
      try {
        ports_.emplace_back(rails[i], settings);
      } catch (const Error& error) {
        PINION_WARN("a domain goes without the rail {}:{}: {}", rails[i].device, rails[i].port, error.what());
      }
    }
  }

  RegistrationCache& cache() noexcept override { return ports_.front().cache; }
  DeviceRegistrar& device_registrar() noexcept override { return *loopback_; }
  std::unique_ptr<Link> open_link(Address& name, bool idle) override {
    auto link = std::make_unique<verbs::VerbsLink>(ports_, name, settings_);
    if (!idle) link->allocate();
    return link;
  }

 private:
  Settings settings_;
  std::deque<verbs::RailDevice> ports_;
  std::optional<Loopback> loopback_;
};

}  // namespace

std::unique_ptr<VerbsDomain> VerbsDomain::open(const std::vector<Adapter>& rails, const Settings& settings) {
  return std::make_unique<OpenDomain>(rails, settings);
}

}  // namespace pinion
