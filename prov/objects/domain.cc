#include "prov/objects/domain.h"

#include <algorithm>

#include "prov/cm/connected_endpoint.h"
#include "prov/objects/av.h"
#include "prov/objects/cntr.h"
#include "prov/objects/cq.h"
#include "prov/objects/endpoint.h"
#include "prov/objects/mr.h"
#include "prov/objects/poll_set.h"

namespace pinion {
namespace {

bool is_connected(const fi_info& info) noexcept {
  return info.ep_attr != nullptr && info.ep_attr->type == FI_EP_MSG;
}

bool wants_thread(const fi_info& info, const Settings& settings) noexcept {
  if (settings.progress == ProgressChoice::thread) return true;
  return info.domain_attr != nullptr &&
         (info.domain_attr->data_progress == FI_PROGRESS_AUTO ||
          (is_connected(info) && info.domain_attr->control_progress == FI_PROGRESS_AUTO));
}

DomainLock::Policy lock_policy(const fi_info& info, const Settings& settings) noexcept {
  if (wants_thread(info, settings)) return DomainLock::Policy::mutex;
  const bool serialised = info.domain_attr != nullptr && info.domain_attr->threading == FI_THREAD_DOMAIN;
  return serialised ? DomainLock::Policy::none : DomainLock::Policy::biased;
}

int open_endpoint(Domain& domain, fi_info* info, fid_ep** opened, void* context) {
  if (info != nullptr && is_connected(*info))
    return open_object<ConnectedEndpoint>(domain, info, opened, context);
  return open_object<Endpoint>(domain, info, opened, context);
}

int open_poll_set(Domain& domain, fi_poll_attr* attributes, fid_poll** opened) {
  return open_object<PollSet>(domain, attributes, opened, nullptr);
}

fi_ops_domain domain_ops{.size = sizeof(fi_ops_domain),
                         .av_open = Shim<&open_object<Av, Domain, fi_av_attr>>::call,
                         .cq_open = Shim<&open_object<Cq, Domain, fi_cq_attr>>::call,
                         .endpoint = Shim<&open_endpoint>::call,
                         .scalable_ep = unsupported,
                         .cntr_open = Shim<&open_object<Cntr, Domain, fi_cntr_attr>>::call,
                         .poll_open = Shim<&open_poll_set>::call,
                         .stx_ctx = unsupported,
                         .srx_ctx = unsupported,
                         .query_atomic = Shim<&query_atomic>::call,
                         .query_collective = unsupported,
                         .endpoint2 = unsupported};

}  // namespace

Domain::Domain(Fabric& parent, const fi_info& info, void* context)
    : FidObject(context),
      fabric(parent),
      settings(read_settings()),
      family(family_of(info.addr_format)),
      counts_remote_access((info.caps & FI_RMA_EVENT) != 0),
      lock(lock_policy(info, settings)),
      site(site_of(info, settings), settings),
      regions(settings.mr_keys),
      wants_thread_(wants_thread(info, settings)) {
  ops = &domain_ops;
  mr = &registration_ops;
}

int Domain::bind(struct fid* other, uint64_t flags) {
  Eq* queue = Eq::from(other);
  require(queue != nullptr, FI_EINVAL, "only an event queue can be bound to a domain");
  require(flags == 0, FI_EBADFLAGS, "memory registration is always synchronous");
  const Guard guard(lock);
  require(!events, FI_EINVAL, "the domain has an event queue already");
  events = Use(*queue);
  return 0;
}

void Domain::attach(Engine& engine, ProgressSource& source) {
  engines_.push_back(&engine);
  sources_.push_back(&source);
  for (Waitable* driver : drivers_) driver->attach(source);
  if (wants_thread_ && !thread_) thread_.emplace(lock, sources_);
}

void Domain::detach(Engine& engine, ProgressSource& source) {
  std::erase(engines_, &engine);
  std::erase(sources_, &source);
  for (Waitable* driver : drivers_) driver->detach(source);
}

void Domain::add_driver(Waitable& driver) {
  if (std::ranges::find(drivers_, &driver) == drivers_.end()) drivers_.push_back(&driver);
  for (ProgressSource* source : sources_) driver.attach(*source);
}

}  // namespace pinion
