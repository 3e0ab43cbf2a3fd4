#include "prov/objects/domain.h"

#include <algorithm>

#include "prov/cm/connected_endpoint.h"
#include "prov/mr_modes.h"
#include "prov/objects/av.h"
#include "prov/objects/cntr.h"
#include "prov/objects/cq.h"
#include "prov/objects/endpoint.h"
#include "prov/objects/mr.h"
#include "prov/objects/poll_set.h"
#include "prov/objects/scalable_endpoint.h"
#include "prov/objects/shared_context.h"

namespace pinion {
namespace {

// FI_REG_MR, whose name newer headers warn about.
constexpr uint64_t reg_mr = uint64_t{1} << 59;

bool is_connected(const fi_info& info) noexcept {
  return info.ep_attr != nullptr && info.ep_attr->type == FI_EP_MSG;
}

MrMode stated_mr_mode(const fi_info& info) noexcept {
  return info.domain_attr != nullptr ? mr_mode_of(info.domain_attr->mr_mode) : MrMode{};
}

std::optional<HelperThread::Mode> helper_mode(const fi_info& info, const Settings& settings) noexcept {
  const bool asked = info.domain_attr != nullptr &&
                     (info.domain_attr->data_progress == FI_PROGRESS_AUTO ||
                      (is_connected(info) && info.domain_attr->control_progress == FI_PROGRESS_AUTO));
  if (asked || settings.progress == ProgressChoice::thread) return HelperThread::Mode::continuous;
  if (settings.progress == ProgressChoice::manual) return std::nullopt;
  return HelperThread::Mode::on_demand;
}

int open_endpoint(Domain& domain, fi_info* info, fid_ep** opened, void* context) {
  if (info != nullptr && is_connected(*info))
    return open_object<ConnectedEndpoint>(domain, info, opened, context);
  return open_object<Endpoint>(domain, info, opened, context);
}

int open_poll_set(Domain& domain, fi_poll_attr* attributes, fid_poll** opened) {
  return open_object<PollSet>(domain, attributes, opened, nullptr);
}

// Unlike other objects, these may come without attributes.
template <class Context, class Attributes>
int open_shared(Domain& domain, Attributes* attributes, typename Context::Fid** opened, void* context) {
  require(opened != nullptr, FI_EINVAL, "an object needs a place");
  *opened = new Context(domain, attributes, context);
  return 0;
}

fi_ops_domain domain_ops{.size = sizeof(fi_ops_domain),
                         .av_open = Shim<&open_object<Av, Domain, fi_av_attr>>::call,
                         .cq_open = Shim<&open_object<Cq, Domain, fi_cq_attr>>::call,
                         .endpoint = Shim<&open_endpoint>::call,
                         .scalable_ep = Shim<&open_object<ScalableEndpoint, Domain, fi_info>>::call,
                         .cntr_open = Shim<&open_object<Cntr, Domain, fi_cntr_attr>>::call,
                         .poll_open = Shim<&open_poll_set>::call,
                         .stx_ctx = Shim<&open_shared<SharedTransmitContext, fi_tx_attr>>::call,
                         .srx_ctx = Shim<&open_shared<SharedReceiveContext, fi_rx_attr>>::call,
                         .query_atomic = Shim<&query_atomic>::call,
                         .query_collective = unsupported,
                         .endpoint2 = unsupported};

}  // namespace

Domain::Domain(Fabric& parent, const fi_info& info, void* context)
    : FidObject(context),
      fabric_(parent),
      settings_(read_settings()),
      address_format_(info.addr_format),
      pages_stay_(!stated_mr_mode(info).unallocated),
      caps_(info.caps),
      is_for_connections_(is_connected(info)),
      counts_rma_((info.caps & FI_RMA_EVENT) != 0),
      helper_mode_(helper_mode(info, settings_)),
      nic_(info, settings_),
      device_memory_(settings_, nic_.device_registrar()),
      // One without RMA was told of no mode, and Open MPI goes on to use it for RMA under the basic one.
      regions_((info.caps & memory_caps) != 0 ? stated_mr_mode(info) : MrMode{}, &device_memory_.paths()) {
  device_memory_.serve(info);
  ops = &domain_ops;
  mr = &registration_ops;
}

int Domain::bind(struct fid* other, uint64_t flags) {
  Eq* queue = Eq::from(other);
  require(queue != nullptr, FI_EINVAL, "only an event queue can be bound to a domain");
  require((flags & ~reg_mr) == 0, FI_EBADFLAGS,
          "an event queue is bound to a domain with FI_REG_MR or no flag");
  const Guard guard(lock_);
  require(!events_, FI_EINVAL, "the domain has an event queue already");
  events_ = Use(*queue);
  reports_registrations_ = flags != 0;
  return 0;
}

int Domain::control(int command, void* argument) {
  if (command == FI_MAP_RAW_MR) return map_raw_key(static_cast<const struct fi_mr_map_raw*>(argument));
  return command == FI_UNMAP_KEY ? 0 : -FI_ENOSYS;
}

Region& Domain::add_region(const iovec& range, Access access, Pin pin, bool counted, RegionTerms terms) {
  require(!terms.chosen_key || regions_.find_published(*terms.chosen_key) == nullptr, FI_ENOKEY,
          "that key is in use");
  Region& region = regions_.insert(reinterpret_cast<uintptr_t>(range.iov_base), range.iov_len, access,
                                   std::move(pin), counted || counts_rma_, std::move(terms));
  device_memory_.region_opened(region);
  return region;
}

void Domain::remove_region(Region& region) {
  regions_.hide(region);
  device_memory_.region_closing(region);
  visit_engines(endpoints_, [&region](Engine& engine) { engine.region_closing(region); });
  regions_.remove(region);
}

void Domain::prepare_for(GroupLock& endpoint_lock) {
  for (Waitable* counter : region_counters_) endpoint_lock.join(counter->lock());
  if (helper_mode_ && !helper_) helper_.emplace(*helper_mode_);
}

void Domain::attach(const RunningEndpoint& endpoint) {
  endpoints_.push_back(endpoint);
  for (Waitable* counter : region_counters_) counter->attach(*endpoint.source);
  if (helper_) helper_->attach(endpoint);
}

void Domain::detach(const RunningEndpoint& endpoint) {
  if (helper_) helper_->detach(endpoint);
  std::erase(endpoints_, endpoint);
  for (Waitable* counter : region_counters_) counter->detach(*endpoint.source);
}

void Domain::add_region_counter(Waitable& counter) {
  if (std::ranges::find(region_counters_, &counter) != region_counters_.end()) return;
  region_counters_.push_back(&counter);
  for (const RunningEndpoint& endpoint : endpoints_) endpoint.lock->join(counter.lock());
  const Guard guard(counter.lock(), Guard::visit);
  for (const RunningEndpoint& endpoint : endpoints_) counter.attach(*endpoint.source);
  guard.wake_sleepers();
}

}  // namespace pinion
