#include "prov/extension.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "memory/monitor/unmap_log.h"
#include "observe/stats_fields.h"
#include "prov/gpu_extension.h"
#include "prov/objects/endpoint.h"

namespace pinion {
namespace {

// A caller that was compiled with a longer struct gets zeros in the rest.
template <class Stats>
int copy_out(const Stats& stats, Stats* into, size_t size) noexcept {
  if (into == nullptr) return -FI_EINVAL;
  std::memset(into, 0, size);
  std::memcpy(into, &stats, std::min(size, sizeof stats));
  return 0;
}

template <class T>
T& ours(typename T::Fid* handle) {
  T* object = T::from(handle);
  if (object == nullptr) throw Refusal(FI_EINVAL, "the object is not one of Pinion's");
  return *object;
}

void add_cache_counters(const CacheStats& cache, fi_pinion_cache_stats& stats) noexcept {
  const auto misses = [&](MissReason reason) { return cache.misses[static_cast<size_t>(reason)].get(); };
  stats.hits = cache.hits.get();
  stats.misses = total_misses(cache);
  stats.misses_first_use = misses(MissReason::first_use);
  stats.misses_unmapped = misses(MissReason::unmapped);
  stats.misses_evicted = misses(MissReason::evicted);
  stats.misses_more_rights = misses(MissReason::more_rights);
  stats.misses_larger_range = misses(MissReason::larger_range);
  stats.misses_unwatchable = misses(MissReason::unwatchable);
  stats.misses_no_monitor = misses(MissReason::no_monitor);
  stats.registrations = cache.registrations.get();
  stats.evictions = cache.evictions.get();
  stats.invalidations = cache.invalidations.get();
  stats.failures = cache.failures.get();
  stats.regions = cache.regions.get();
}

int cache_stats(fid_domain* handle, fi_pinion_cache_stats* into, size_t size) noexcept {
  return shielded([&] {
    auto& domain = ours<Domain>(handle);
    const Guard guard(domain.lock());
    fi_pinion_cache_stats stats{};
    if (RegistrationCache* cache = domain.nic().cache()) {
      cache->collect();
      add_cache_counters(cache->stats(), stats);
    }
    const bool started = pin_stats().monitor.get() != static_cast<uint64_t>(MonitorChoice::automatic);
    std::strncpy(stats.monitor, started ? monitor_name(pin_stats()) : "none", sizeof stats.monitor - 1);
    stats.pinned_bytes = pin_stats().pinned_bytes.get();
    stats.peak_pinned_bytes = pin_stats().peak_bytes.get();
    stats.budget_bytes = pin_stats().budget_bytes.get();
    return copy_out(stats, into, size);
  });
}

int cache_flush(fid_domain* handle) noexcept {
  return shielded([&] {
    auto& domain = ours<Domain>(handle);
    const Guard guard(domain.lock());
    if (RegistrationCache* cache = domain.nic().cache()) cache->flush();
    domain.device_memory().paths().flush();
    return 0;
  });
}

// Calls `read` on the engine of an enabled endpoint, under its lock.
template <class Read>
auto inspect(fid_ep* handle, Read read) {
  auto& endpoint = ours<Endpoint>(handle);
  const Guard guard(endpoint.lock(), Guard::visit);
  const Engine* engine = endpoint.engine();
  if (engine == nullptr) throw Refusal(FI_EOPBADSTATE, "the endpoint is not enabled");
  return read(*engine, endpoint.member());
}

fi_pinion_endpoint_stats endpoint_counters(const Engine& engine, const Member& member) noexcept {
  const EndpointStats& own = engine.stats(member);
  fi_pinion_endpoint_stats stats{.received_messages = own.received_messages.get(),
                                 .unexpected_messages = own.unexpected_messages.get(),
                                 .unexpected_bytes = own.unexpected_bytes.get(),
                                 .unexpected_peak_bytes = own.unexpected_peak_bytes.get(),
                                 .unexpected_budget_bytes = own.unexpected_budget_bytes.get(),
                                 .loaned_bytes = own.loaned_bytes.get(),
                                 .peers = own.peers.get(),
                                 .connected_peers = own.connected_peers.get(),
                                 .failed_peers = own.failed_peers.get()};
  for (const PoolStats* pool : {&own.unexpected_pool, &own.request_pool}) {
    stats.pool_in_use_bytes += pool->in_use_bytes.get();
    stats.pool_pooled_bytes += pooled_bytes(*pool);
    stats.pool_peak_bytes += pool->peak_bytes.get();
  }
  stats.live_requests = total_requests(own);
  return stats;
}

int endpoint_stats(fid_ep* handle, fi_pinion_endpoint_stats* into, size_t size) noexcept {
  return shielded([&] { return copy_out(inspect(handle, endpoint_counters), into, size); });
}

int link_stats(fid_ep* handle, fi_pinion_link link, fi_pinion_link_stats* into, size_t size) noexcept {
  static_assert(FI_PINION_LINK_LOCAL == static_cast<int>(LinkKind::local) &&
                FI_PINION_LINK_VERBS == static_cast<int>(LinkKind::verbs));
  if (static_cast<size_t>(link) >= link_kind_count) return -FI_EINVAL;
  const auto link_counters = [link](const Engine& engine, const Member& member) {
    const TrafficStats& own = engine.stats(member).traffic[link];
    return fi_pinion_link_stats{.messages = own.messages.get(),
                                .message_bytes = own.message_bytes.get(),
                                .reads = own.reads.get(),
                                .writes = own.writes.get(),
                                .rma_bytes = own.rma_bytes.get(),
                                .atomics = own.atomics.get(),
                                .zero_copy_bytes = own.zero_copy_bytes.get(),
                                .copied_bytes = own.copied_bytes.get(),
                                .connections = own.connections.get(),
                                .work_requests = own.work_requests.get(),
                                .work_completions = own.work_completions.get()};
  };
  return shielded([&] { return copy_out(inspect(handle, link_counters), into, size); });
}

// `visit` runs without the lock, so it may call libfabric.
ssize_t census(fid_ep* handle, void (*visit)(const fi_pinion_request*, void*), void* argument) noexcept {
  return shielded([&] {
    const auto entries =
        inspect(handle, [](const Engine& engine, const Member& member) { return engine.census(&member); });
    for (const CensusEntry& entry : entries) {
      if (visit == nullptr) break;
      const std::string peer = entry.peer ? entry.peer->text() : "any";
      const fi_pinion_request request{.kind = name_of(entry.kind),
                                      .state = name_of(entry.state),
                                      .waiting_for = name_of(entry.waiting_for),
                                      .peer = peer.c_str(),
                                      .length = entry.length,
                                      .age_ns = entry.age_ns,
                                      .leaked = entry.orphaned ? 1 : 0};
      visit(&request, argument);
    }
    return static_cast<ssize_t>(entries.size());
  });
}

int read_gpu_stats(fi_pinion_gpu_stats* into, size_t size) noexcept {
  return copy_out(gpu_counters(), into, size);
}

int gpu_path(fid_domain* handle, const void* address, fi_pinion_gpu_path* into, size_t size) noexcept {
  return shielded([&] {
    auto& domain = ours<Domain>(handle);
    domain.lock().refuse_if_inherited();
    return copy_out(path_of(domain.device_memory(), domain.nic().cache() != nullptr, address), into, size);
  });
}

}  // namespace

fi_pinion_ops* extension_ops() noexcept {
  static fi_pinion_ops ops{.size = sizeof(fi_pinion_ops),
                           .cache_stats = cache_stats,
                           .cache_flush = cache_flush,
                           .report_unmap = report_unmap,
                           .endpoint_stats = endpoint_stats,
                           .link_stats = link_stats,
                           .census = census,
                           .gpu_stats = read_gpu_stats,
                           .gpu_path = gpu_path};
  return &ops;
}

}  // namespace pinion
