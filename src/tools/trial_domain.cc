#include "tools/trial_domain.h"

#include <fmt/core.h>

#include <cstring>

#include "base/error.h"

namespace pinion {

void must_succeed(ssize_t result, const char* call) {
  const int code = static_cast<int>(-result);
  if (result < 0) throw Error(code, fmt::format("{}: {}", call, fi_strerror(code)));
}

FabricObject<fi_info> find_provider(uint32_t api_version, uint64_t caps, int mr_mode) {
  const FabricObject<fi_info> hints(fi_allocinfo());
  if (!hints) throw std::bad_alloc();
  hints->caps = caps;
  hints->domain_attr->mr_mode = mr_mode;
  hints->ep_attr->type = FI_EP_RDM;
  hints->fabric_attr->prov_name = strdup("pinion");
  fi_info* info = nullptr;
  must_succeed(fi_getinfo(api_version, nullptr, nullptr, 0, hints.get(), &info), "fi_getinfo");
  return FabricObject<fi_info>(info);
}

TrialDomain::TrialDomain(FabricObject<fi_info> chosen)
    : info(std::move(chosen)),
      fabric(open_object<fid_fabric>("fi_fabric", fi_fabric, info->fabric_attr)),
      domain(open_object<fid_domain>("fi_domain", fi_domain, fabric.get(), info.get())) {
  must_succeed(fi_open_ops(&domain->fid, FI_PINION_OPS, 0, reinterpret_cast<void**>(&ops), nullptr),
               "fi_open_ops");
}

}  // namespace pinion
