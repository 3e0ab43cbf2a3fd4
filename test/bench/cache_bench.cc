// The cost of a cache hit and its release, beside UCX's ucs_rcache, of each monitor's safety check, and of
// pinning a buffer with and without a cache. Prints one JSON line for each figure.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

extern "C" {
#include <ucm/api/ucm.h>
#include <ucs/memory/rcache.h>
}

#include "memory/cache/registration_cache.h"
#include "memory/monitor/monitor.h"
#include "unit/memory/registrars.h"

namespace pinion {
namespace {

constexpr size_t region_bytes = 4096;
// A gap keeps either cache from merging neighbours.
constexpr size_t stride_bytes = 2 * region_bytes;
constexpr size_t lookups = size_t{1} << 20;
constexpr int repeats = 7;
constexpr size_t lookups_per_run = size_t{1} << 13;

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

// Calls `step` with each number below `lookups`. The best of many short runs leaves out interruptions.
double each_ns(auto step) {
  std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
  for (size_t first = 0; first < lookups; first += lookups_per_run) {
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = first; i < first + lookups_per_run; ++i) step(i);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count() / lookups_per_run;
}

// The external monitor listens to UCX's hooks here, so both caches give the same guarantee.
class PinionCache final : Registrar {
 public:
  PinionCache()
      : cache_(
            *this,
            {.monitor = MonitorChoice::external, .cache_max_bytes = SIZE_MAX, .cache_max_count = SIZE_MAX}) {}

  void use(void* address) {
    Pin pin;
    require(cache_.acquire(address, region_bytes, Access::local_write, pin) == 0, "acquire failed");
  }

  size_t registrations = 0;

 private:
  int pin(void* /*address*/, size_t /*length*/, Access /*access*/, MemoryKeys& /*keys*/) noexcept override {
    ++registrations;
    return 0;
  }
  void unpin(const MemoryKeys& /*keys*/) noexcept override {}
  [[nodiscard]] RegistrarLimits limits() const noexcept override { return {SIZE_MAX, SIZE_MAX}; }

  RegistrationCache cache_;
};

// Later versions of UCX take the alignment with each lookup, and want a callback for merges.
template <class Params, class Ops>
class UcxCacheOf {
 public:
  UcxCacheOf() {
    ops_.mem_reg = [](void* self, ucs_rcache_t*, void*, ucs_rcache_region_t*, uint16_t) {
      ++static_cast<UcxCacheOf*>(self)->registrations;
      return UCS_OK;
    };
    ops_.mem_dereg = [](auto...) {};
    ops_.dump_region = [](auto...) {};
    if constexpr (requires { ops_.merge; }) ops_.merge = [](auto...) {};
    Params params{};
    params.region_struct_size = sizeof(ucs_rcache_region_t);
    if constexpr (aligned_at_creation) params.alignment = params.max_alignment = region_bytes;
    params.ucm_events = UCM_EVENT_VM_UNMAPPED;
    params.ops = &ops_;
    params.context = this;
    params.max_regions = params.max_size = params.max_unreleased = SIZE_MAX;
    require(ucs_rcache_create(&params, "bench", nullptr, &cache_) == UCS_OK, "ucs_rcache_create failed");
  }
  UcxCacheOf(const UcxCacheOf&) = delete;
  UcxCacheOf& operator=(const UcxCacheOf&) = delete;
  ~UcxCacheOf() { ucs_rcache_destroy(cache_); }

  void use(auto* address) {
    ucs_rcache_region_t* region = nullptr;
    ucs_status_t status = UCS_OK;
    if constexpr (aligned_at_creation) {
      status = ucs_rcache_get(cache_, address, region_bytes, PROT_READ | PROT_WRITE, nullptr, &region);
    } else {
      status = ucs_rcache_get(cache_, address, region_bytes, region_bytes, PROT_READ | PROT_WRITE, nullptr,
                              &region);
    }
    require(status == UCS_OK, "ucs_rcache_get failed");
    ucs_rcache_region_put(cache_, region);
  }

  size_t registrations = 0;

 private:
  static constexpr bool aligned_at_creation = requires(Params params) { params.alignment; };

  Ops ops_{};
  ucs_rcache_t* cache_ = nullptr;
};

using UcxCache = UcxCacheOf<ucs_rcache_params_t, ucs_rcache_ops_t>;

// Never touched, so it takes no memory.
class Regions {
 public:
  explicit Regions(size_t count)
      : count_(count),
        base_(static_cast<char*>(mmap(nullptr, count * stride_bytes, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    require(base_ != MAP_FAILED, "mmap failed");
    std::mt19937 random(1);
    for (uint32_t& index : order_) index = static_cast<uint32_t>(random() % count);
  }

  void load_into(auto& cache) const {
    for (size_t i = 0; i < count_; ++i) cache.use(base_ + i * stride_bytes);
  }

  [[nodiscard]] Range first() const { return Range::of(base_, region_bytes); }

  double hit_ns(auto& cache) const {
    const double time = each_ns([&](size_t i) { cache.use(base_ + order_[i] * stride_bytes); });
    require(cache.registrations == count_, "a lookup missed; is the memlock limit below 1 GiB?");
    return time;
  }

 private:
  size_t count_;
  char* base_;
  std::vector<uint32_t> order_ = std::vector<uint32_t>(lookups);
};

void print(const std::string& measure, const char* subject, double value) {
  std::printf("{\"measure\":\"%s\",\"subject\":\"%s\",\"value\":%.2f,\"unit\":\"ns\"}\n", measure.c_str(),
              subject, value);
}

void compare_hits(size_t count, const std::string& label) {
  const Regions regions(count);
  UcxCache theirs;
  PinionCache ours;
  regions.load_into(ours);
  regions.load_into(theirs);
  for (int repeat = 0; repeat < repeats; ++repeat) {
    print("cache hit and release, " + label, "pinion", regions.hit_ns(ours));
    print("cache hit and release, " + label, "ucs_rcache", regions.hit_ns(theirs));
  }
}

void measure_check(MonitorChoice choice) {
  const Regions regions(1);
  const std::unique_ptr<Monitor> monitor = start_monitor(choice);
  const Range range = regions.first();
  require(monitor->watch(range), "watch failed");
  const auto check = [&](size_t) { require(monitor->is_current(range), "the check failed"); };
  for (int repeat = 0; repeat < repeats; ++repeat) {
    print(std::string("safety check of a hit, ") + name_of(choice), "pinion", each_ns(check));
  }
}

// What one side of a transfer spends on pins. The pages are really pinned, as io_uring's fixed buffers.
void measure_pinning(size_t bytes, const std::string& label) {
  const std::vector<char> buffer(bytes, 1);
  for (const MonitorChoice choice : {MonitorChoice::automatic, MonitorChoice::none}) {
    test::UringRegistrar registrar;
    RegistrationCache cache(registrar, {.monitor = choice});
    std::chrono::duration<double, std::nano> best = std::chrono::hours(1);
    for (int transfer = 0; transfer < 500; ++transfer) {
      const auto start = std::chrono::steady_clock::now();
      for (size_t at = 0; at < bytes;) {
        Pin pin;
        require(cache.acquire_prefix(&buffer[at], bytes - at, Access::local_write, pin) == 0,
                "acquire failed");
        at += pin.covered_from(&buffer[at], Access::local_write);
      }
      best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
    }
    const bool cached = cache.stats().hits.get() != 0;
    print("pinning for a transfer of " + label + (cached ? ", cached" : ", uncached"), "pinion",
          best.count());
  }
}

}  // namespace
}  // namespace pinion

int main() try {
  using namespace pinion;
  if (test::UringRegistrar::available()) {
    measure_pinning(size_t{64} << 10, "64 KiB");
    measure_pinning(size_t{1} << 20, "1 MiB");
    measure_pinning(size_t{16} << 20, "16 MiB");
  }
  compare_hits(1, "1 region");
  compare_hits(1000, "1,000 regions");
  compare_hits(100'000, "100,000 regions");
  measure_check(MonitorChoice::userfaultfd);
  measure_check(MonitorChoice::memhooks);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "cache_bench: %s\n", error.what());
  return 1;
}
