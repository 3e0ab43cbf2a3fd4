// The levels that rise and fall, and the GPU counters, by the names that JSON and Prometheus give them.
#pragma once

#include <array>

#include "observe/stats_fields.h"

namespace pinion {

inline constexpr auto pin_gauges = std::to_array<StatField<PinStats>>({
    {"pinned_bytes", &PinStats::pinned_bytes, "Memory pinned now"},
    {"peak_pinned_bytes", &PinStats::peak_bytes, "The most memory pinned at once"},
    {"queue_pinned_bytes", &PinStats::queue_bytes, "Memory pinned for the links' own queues"},
    {"pin_budget_bytes", &PinStats::budget_bytes, "The most memory that may be pinned"},
    {"memlock_bytes", &PinStats::memlock_bytes, "The locked-memory limit"},
});

inline constexpr auto endpoint_gauges = std::to_array<StatField<EndpointStats>>({
    {"unexpected_messages", &EndpointStats::unexpected_messages, "Messages that wait for a receive"},
    {"unexpected_bytes", &EndpointStats::unexpected_bytes, "Memory charged to unexpected messages"},
    {"unexpected_peak_bytes", &EndpointStats::unexpected_peak_bytes, "The most unexpected bytes at once"},
    {"unexpected_budget_bytes", &EndpointStats::unexpected_budget_bytes,
     "The budget for unexpected messages"},
    {"loaned_bytes", &EndpointStats::loaned_bytes, "Credit lent past the budget"},
    {"leaked_requests", &EndpointStats::orphaned_requests, "Live requests that nobody awaits"},
    {"known_peers", &EndpointStats::peers, "Peers known"},
    {"connected_peers", &EndpointStats::connected_peers, "Peers connected"},
    {"failed_peers", &EndpointStats::failed_peers, "Peers lost"},
});

inline constexpr auto peer_gauges = std::to_array<StatField<PeerStats>>({
    {"unexpected_bytes", &PeerStats::unexpected_bytes, "Memory charged to the peer's unexpected messages"},
    {"unexpected_peak_bytes", &PeerStats::unexpected_peak_bytes, "The peer's most unexpected bytes at once"},
    {"granted_bytes", &PeerStats::granted_bytes, "Credit granted to the peer"},
    {"live_requests", &PeerStats::live_requests, "Unfinished requests that name the peer"},
    {"starved", &PeerStats::starved, "1 while the peer waits for credit"},
});

inline constexpr auto gpu_paths = std::to_array<StatField<GpuStats>>({
    {"ipc", &GpuStats::ipc_bytes, "by IPC"},
    {"direct", &GpuStats::direct_bytes, "by the adapter"},
    {"staged", &GpuStats::staged_bytes, "staged"},
});

inline constexpr auto gpu_caches = std::to_array<std::pair<const char*, GpuCacheStats GpuStats::*>>({
    {"ipc", &GpuStats::ipc_cache},
    {"registration", &GpuStats::registration_cache},
});

inline constexpr auto gpu_cache_fields = std::to_array<StatField<GpuCacheStats>>({
    {"hits", &GpuCacheStats::hits, "Lookups served by a GPU cache"},
    {"misses", &GpuCacheStats::misses, "Lookups that a GPU cache could not serve"},
    {"invalidations", &GpuCacheStats::invalidations, "Entries dropped because their GPU memory was freed"},
    {"evictions", &GpuCacheStats::evictions, "Entries of a GPU cache dropped for room, or for lying idle"},
});

inline constexpr auto gpu_cache_gauges = std::to_array<StatField<GpuCacheStats>>({
    {"entries", &GpuCacheStats::entries, "Entries of a GPU cache now"},
    {"bytes", &GpuCacheStats::bytes, "GPU memory that a cache holds now"},
});

}  // namespace pinion
