#include "api/adapter.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <mutex>
#include <optional>

#include "api/harness/device_buffers.h"
#include "memory/range.h"
#include "test/gpu/driver.h"

namespace pinion::test {
namespace {

std::atomic<size_t> max_keys{SIZE_MAX}, max_bytes{SIZE_MAX}, keys_held{0}, bytes_held{0}, refusals{0};
std::optional<Adapter> chosen_adapter;
std::mutex views_mutex;
std::map<ibv_mr*, Range> views;

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), name));
}

Adapter pretended() {
  return chosen_adapter.value_or(buffers_on_device() && !uses_real_gpu() ? Adapter::dmabuf
                                                                         : Adapter::as_it_is);
}

ibv_mr* counted(ibv_mr* region) {
  if (region == nullptr) return nullptr;
  ++keys_held;
  bytes_held += region->length;
  return region;
}

// Null, with errno untouched, if the range is not device memory.
ibv_mr* register_view(ibv_pd* pd, uint64_t address, size_t length, uint64_t iova, int access) {
  const Range pages = Range::of(address, length).whole_pages();
  auto* view = static_cast<std::byte*>(fake().map_pages(pages.start, pages.size()));
  if (view == nullptr) return nullptr;
  if (pretended() == Adapter::misrouting)
    std::ignore =
        mmap(view, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  ibv_mr* region = ibv_reg_mr_iova2(pd, view + (address - pages.start), length, iova, access);
  const std::lock_guard lock(views_mutex);
  if (region != nullptr) views[region] = Range::of(view, pages.size());
  return region;
}

}  // namespace

void pretend_adapter(Adapter adapter) { chosen_adapter = adapter; }

size_t device_registrations() {
  const std::lock_guard lock(views_mutex);
  return views.size();
}

void limit_adapter(size_t keys, size_t bytes) {
  max_keys = keys;
  max_bytes = bytes;
}

size_t refused_registrations() { return refusals; }

// The program exports these four, so the provider finds them first.
extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset,
                                                                    size_t length, uint64_t iova, int fd,
                                                                    int access) {
  if (pretended() != Adapter::dmabuf && pretended() != Adapter::misrouting)
    return counted(
        real<decltype(ibv_reg_dmabuf_mr)>("ibv_reg_dmabuf_mr")(pd, offset, length, iova, fd, access));
  errno = EINVAL;
  return register_view(pd, fake().dmabuf_address(fd) + offset, length, iova, access);
}

#undef ibv_reg_mr
extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length,
                                                             int access) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  const bool has_module = pretended() == Adapter::peer_memory || pretended() == Adapter::misrouting;
  ibv_mr* region = has_module ? register_view(pd, start, length, start, access) : nullptr;
  return region != nullptr ? region : ibv_reg_mr_iova2(pd, address, length, start, access);
}

extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t length,
                                                                   uint64_t iova, unsigned access) {
  static auto* const register_region = real<decltype(ibv_reg_mr_iova2)>("ibv_reg_mr_iova2");
  if (keys_held >= max_keys || length > max_bytes - bytes_held) {
    ++refusals;
    errno = ENOMEM;
    return nullptr;
  }
  return counted(register_region(pd, address, length, iova, access));
}

extern "C" [[gnu::visibility("default")]] int ibv_dereg_mr(ibv_mr* region) {
  static auto* const deregister_region = real<decltype(ibv_dereg_mr)>("ibv_dereg_mr");
  std::unique_lock lock(views_mutex);
  const auto view = views.extract(region);
  lock.unlock();
  --keys_held;
  bytes_held -= region->length;
  const int result = deregister_region(region);
  if (view) munmap(view.mapped().address(), view.mapped().size());
  return result;
}

}  // namespace pinion::test
