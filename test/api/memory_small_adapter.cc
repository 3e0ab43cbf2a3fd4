#include "api/memory_small_adapter.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

namespace pinion::test {
namespace {

std::atomic<size_t> max_keys{SIZE_MAX}, max_bytes{SIZE_MAX}, keys_held{0}, bytes_held{0}, refusals{0};

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), name));
}

}  // namespace

void limit_adapter(size_t keys, size_t bytes) {
  max_keys = keys;
  max_bytes = bytes;
}

size_t refused_registrations() { return refusals; }

// The program exports these three, so the provider finds them first.
#undef ibv_reg_mr
extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length,
                                                             int access) {
  return ibv_reg_mr_iova2(pd, address, length, reinterpret_cast<uintptr_t>(address), access);
}

extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t length,
                                                                   uint64_t iova, unsigned access) {
  static auto* const register_region = real<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2");
  if (keys_held >= max_keys || length > max_bytes - bytes_held) {
    ++refusals;
    errno = ENOMEM;
    return nullptr;
  }
  ibv_mr* region = register_region(pd, address, length, iova, access);
  if (region == nullptr) return nullptr;
  ++keys_held;
  bytes_held += length;
  return region;
}

extern "C" [[gnu::visibility("default")]] int ibv_dereg_mr(ibv_mr* region) {
  static auto* const deregister_region = real<decltype(ibv_dereg_mr)>("ibv_dereg_mr");
  --keys_held;
  bytes_held -= region->length;
  return deregister_region(region);
}

}  // namespace pinion::test
