#pragma once

#include <rdma/fi_domain.h>

#include <optional>
#include <vector>

#include "config/settings.h"
#include "core/region_table.h"
#include "prov/addressing.h"
#include "prov/objects/eq.h"
#include "prov/objects/fabric.h"
#include "prov/objects/object.h"
#include "prov/wait/domain_lock.h"
#include "prov/wait/progress_thread.h"

namespace pinion {

class Engine;
class Waitable;

class Domain final : public FidObject<Domain, fid_domain, FI_CLASS_DOMAIN> {
 public:
  Domain(Fabric& parent, const fi_info& info, void* context);

  int bind(struct fid* other, uint64_t flags) override;

  // Under the lock. `source` drives `engine`.
  void attach(Engine& engine, ProgressSource& source);
  void detach(Engine& engine, ProgressSource& source);
  // Under the lock. A driver makes progress on every endpoint, present and future.
  void add_driver(Waitable& driver);
  void remove_driver(Waitable& driver) noexcept { std::erase(drivers_, &driver); }
  [[nodiscard]] const std::vector<Engine*>& engines() const noexcept { return engines_; }

  const Use<Fabric> fabric;
  const Settings settings;
  const uint16_t family;            // of addresses, or AF_UNSPEC for both
  const bool counts_remote_access;  // FI_RMA_EVENT
  DomainLock lock;                  // guards what follows, and every object of the domain
  OpenSite site;
  RegionTable regions;
  Use<Eq> events;  // for the connections of endpoints that have no event queue of their own

 private:
  std::vector<Engine*> engines_;
  std::vector<ProgressSource*> sources_;
  std::vector<Waitable*> drivers_;
  bool wants_thread_;
  std::optional<ProgressThread> thread_;
};

}  // namespace pinion
