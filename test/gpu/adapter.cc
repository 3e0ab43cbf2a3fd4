#include "test/gpu/adapter.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include <cerrno>
#include <map>
#include <mutex>

#include "memory/range.h"
#include "test/gpu/driver.h"

namespace pinion::test {
namespace {

Adapter pretended = Adapter::as_it_is;
std::mutex views_mutex;
std::map<ibv_mr*, Range> views;

template <class Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), name));
}

// Null, with errno untouched, if the range is not device memory.
ibv_mr* register_view(ibv_pd* pd, uint64_t address, size_t length, uint64_t iova, int access) {
  const Range pages = Range::of(address, length).whole_pages();
  auto* view = static_cast<std::byte*>(fake().map_pages(pages.start, pages.size()));
  if (view == nullptr) return nullptr;
  if (pretended == Adapter::misrouting)
    std::ignore =
        mmap(view, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  ibv_mr* region = ibv_reg_mr_iova2(pd, view + (address - pages.start), length, iova, access);
  const std::lock_guard lock(views_mutex);
  if (region != nullptr) views[region] = Range::of(view, pages.size());
  return region;
}

}  // namespace

void pretend_adapter(Adapter adapter) { pretended = adapter; }

size_t device_registrations() {
  const std::lock_guard lock(views_mutex);
  return views.size();
}

// The program exports these three, so the provider finds them first.
extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset,
                                                                    size_t length, uint64_t iova, int fd,
                                                                    int access) {
  if (pretended != Adapter::dmabuf && pretended != Adapter::misrouting)
    return real<decltype(ibv_reg_dmabuf_mr)>("ibv_reg_dmabuf_mr")(pd, offset, length, iova, fd, access);
  errno = EINVAL;
  return register_view(pd, fake().dmabuf_address(fd) + offset, length, iova, access);
}

#undef ibv_reg_mr
extern "C" [[gnu::visibility("default")]] ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length,
                                                             int access) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  const bool has_module = pretended == Adapter::peer_memory || pretended == Adapter::misrouting;
  ibv_mr* region = has_module ? register_view(pd, start, length, start, access) : nullptr;
  return region != nullptr ? region : ibv_reg_mr_iova2(pd, address, length, start, access);
}

extern "C" [[gnu::visibility("default")]] int ibv_dereg_mr(ibv_mr* region) {
  static auto* const deregister_region = real<decltype(ibv_dereg_mr)>("ibv_dereg_mr");
  std::unique_lock lock(views_mutex);
  const auto view = views.extract(region);
  lock.unlock();
  const int result = deregister_region(region);
  if (view) munmap(view.mapped().address(), view.mapped().size());
  return result;
}

}  // namespace pinion::test
