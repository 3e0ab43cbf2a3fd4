// A domain: one NIC, its memory regions, its running endpoints and their helper thread.
#pragma once

#include <rdma/fi_domain.h>

#include <optional>
#include <vector>

#include "config/settings.h"
#include "core/region_table.h"
#include "prov/address_format.h"
#include "prov/nic.h"
#include "prov/objects/device_memory.h"
#include "prov/objects/eq.h"
#include "prov/objects/fabric.h"
#include "prov/objects/object.h"
#include "prov/objects/shared_port.h"
#include "prov/wait/group_lock.h"
#include "prov/wait/helper_thread.h"

namespace pinion {

class Waitable;

class Domain final : public FidObject<Domain, fid_domain, FI_CLASS_DOMAIN> {
 public:
  Domain(Fabric& parent, const fi_info& info, void* context);

  int bind(struct fid* other, uint64_t flags) override;
  int control(int command, void* argument) override;

  [[nodiscard]] Fabric& fabric() const noexcept { return *fabric_; }
  [[nodiscard]] const Settings& settings() const noexcept { return settings_; }
  [[nodiscard]] AddressFormat address_format() const noexcept { return address_format_; }
  // Of the fi_info that it was opened with.
  [[nodiscard]] uint64_t caps() const noexcept { return caps_; }
  [[nodiscard]] bool is_for_connections() const noexcept { return is_for_connections_; }
  // Guards the lists of the domain and its address vectors. The data path never takes it. It is taken before
  // the lock of an endpoint, queue or counter, and held whenever two of those are joined.
  [[nodiscard]] GroupLock& lock() noexcept { return lock_; }
  [[nodiscard]] const OpenNic& nic() const noexcept { return nic_; }
  [[nodiscard]] const RegionTable& regions() const noexcept { return regions_; }
  [[nodiscard]] DeviceMemory& device_memory() noexcept { return device_memory_; }
  // FI_MR_ALLOCATED. A domain without RMA may lack it although its regions have the basic mode.
  [[nodiscard]] bool pages_stay() const noexcept { return pages_stay_; }

  // The rest needs the lock.
  [[nodiscard]] SharedPorts& shared_ports() noexcept { return shared_ports_; }
  // For the connections of endpoints that have no event queue of their own. It may be null.
  [[nodiscard]] Eq* events() const noexcept { return events_.get(); }
  // Null unless the event queue was bound with FI_REG_MR.
  [[nodiscard]] Eq* registration_events() const noexcept {
    return reports_registrations_ ? events() : nullptr;
  }

  // `counted` is the region's own FI_RMA_EVENT. Throws Refusal if the application's key is in use.
  Region& add_region(const iovec& range, Access access, Pin pin, bool counted, RegionTerms terms);
  void remove_region(Region& region);
  // Call before attach, and before taking the endpoint's lock.
  void prepare_for(GroupLock& endpoint_lock);
  // Both need the endpoint's lock too.
  void attach(const RunningEndpoint& endpoint);
  void detach(const RunningEndpoint& endpoint);
  // A region's counter is bound to no endpoint, so reading it must drive them all, present and future.
  void add_region_counter(Waitable& counter);
  void remove_region_counter(Waitable& counter) noexcept { std::erase(region_counters_, &counter); }

 private:
  Use<Fabric> fabric_;
  Settings settings_;
  AddressFormat address_format_;
  bool pages_stay_;
  uint64_t caps_;
  bool is_for_connections_;
  bool counts_rma_;  // FI_RMA_EVENT
  std::optional<HelperThread::Mode> helper_mode_;
  bool reports_registrations_ = false;
  GroupLock lock_;
  OpenNic nic_;
  DeviceMemory device_memory_;
  RegionTable regions_;
  Use<Eq> events_;
  std::vector<RunningEndpoint> endpoints_;
  std::vector<Waitable*> region_counters_;
  std::optional<HelperThread> helper_;
  SharedPorts shared_ports_;
  OpenObjects<Domain>::Entry entry_{*this};
};

}  // namespace pinion
