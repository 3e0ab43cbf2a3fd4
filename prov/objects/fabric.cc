#include "prov/objects/fabric.h"

#include <span>

#include "prov/cm/passive_endpoint.h"
#include "prov/objects/domain.h"
#include "prov/objects/eq.h"
#include "prov/wait/waitable.h"

namespace pinion {
namespace {

int try_wait_on(fid* handle) {
  if (Waitable* waitable = waitable_from(handle)) return waitable->try_wait();
  Eq* events = Eq::from(handle);
  return events != nullptr ? events->try_wait() : -FI_EINVAL;
}

int try_wait(Fabric& /*fabric*/, fid** handles, int count) {
  if (count < 0 || (handles == nullptr && count != 0)) return -FI_EINVAL;
  for (fid* handle : std::span(handles, count)) {
    if (const int result = try_wait_on(handle)) return result;
  }
  return 0;
}

fi_ops_fabric fabric_ops{.size = sizeof(fi_ops_fabric),
                         .domain = Shim<&open_object<Domain, Fabric, fi_info>>::call,
                         .passive_ep = Shim<&open_object<PassiveEndpoint, Fabric, fi_info>>::call,
                         .eq_open = Shim<&open_object<Eq, Fabric, fi_eq_attr>>::call,
                         .wait_open = unsupported,
                         .trywait = Shim<&try_wait>::call,
                         .domain2 = unsupported};

}  // namespace

Fabric::Fabric(void* context) : FidObject(context) { ops = &fabric_ops; }

void Fabric::release() {
  if (OpenObjects<Fabric>::first([this](const Fabric& other) { return &other != this; }) == nullptr)
    log_repeat_counts();
}

}  // namespace pinion
