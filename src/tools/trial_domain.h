// The provider as an application opens it, for the trials of `doctor` and `check`.
#pragma once

#include <rdma/fi_ext_pinion.h>

#include <memory>

namespace pinion {

struct FabricCloser {
  void operator()(fi_info* info) const noexcept { fi_freeinfo(info); }
  void operator()(auto* object) const noexcept { fi_close(&object->fid); }
};

template <class T>
using FabricObject = std::unique_ptr<T, FabricCloser>;

// Throws Error, naming `call`, if `result` is a negative FI_E code.
void must_succeed(ssize_t result, const char* call);

// For libfabric's constructors, whose last two arguments are the result and a context.
template <class T, class Open, class... Args>
FabricObject<T> open_object(const char* call, Open open, Args... args) {
  T* object = nullptr;
  must_succeed(open(args..., &object, nullptr), call);
  return FabricObject<T>(object);
}

FabricObject<fi_info> find_provider(uint32_t api_version, uint64_t caps = FI_MSG, int mr_mode = 0);

struct TrialDomain {
  explicit TrialDomain(FabricObject<fi_info> chosen = find_provider(fi_version()));

  FabricObject<fi_info> info;
  FabricObject<fid_fabric> fabric;
  FabricObject<fid_domain> domain;
  fi_pinion_ops* ops = nullptr;
};

}  // namespace pinion
