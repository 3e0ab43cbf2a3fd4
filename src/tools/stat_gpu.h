// The GPU counters of `pinion stat`: their names in JSON and Prometheus, and their lines for people.
#pragma once

#include <array>
#include <string>

#include "observe/stats_fields.h"
#include "tools/text.h"

namespace pinion {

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

// Empty for a process that has moved no device memory.
std::string gpu_text(const GpuStats& stats, const Style& style);

}  // namespace pinion
