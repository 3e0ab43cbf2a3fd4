// The counters that only grow, by the names under which every report shows them.
#pragma once

#include <array>

#include "observe/stats.h"

namespace pinion {

template <class T>
struct StatField {
  const char* name;
  Stat T::*member;
  const char* help;
};

inline constexpr auto cache_fields = std::to_array<StatField<CacheStats>>({
    {"hits", &CacheStats::hits, "Lookups served by a cached registration"},
    {"registrations", &CacheStats::registrations, "Registrations of application memory"},
    {"evictions", &CacheStats::evictions, "Regions deregistered to make room"},
    {"invalidations", &CacheStats::invalidations, "Regions dropped because their memory was unmapped"},
    {"chunked", &CacheStats::chunked, "Times that only part of a buffer could be pinned"},
    {"failures", &CacheStats::failures, "Registrations that failed"},
});

inline constexpr auto traffic_fields = std::to_array<StatField<TrafficStats>>({
    {"messages", &TrafficStats::messages, "Messages sent"},
    {"message_bytes", &TrafficStats::message_bytes, "Bytes of messages sent"},
    {"reads", &TrafficStats::reads, "RMA reads started"},
    {"writes", &TrafficStats::writes, "RMA writes started"},
    {"rma_bytes", &TrafficStats::rma_bytes, "Bytes of RMA started"},
    {"atomics", &TrafficStats::atomics, "Atomic operations started"},
    {"zero_copy_bytes", &TrafficStats::zero_copy_bytes, "Bulk bytes moved straight between buffers"},
    {"copied_bytes", &TrafficStats::copied_bytes, "Bulk bytes moved through intermediate copies"},
    {"connections", &TrafficStats::connections, "Connections made"},
    {"work_requests", &TrafficStats::work_requests, "Work requests posted to send queues"},
    {"work_completions", &TrafficStats::work_completions, "Completions taken from send queues"},
});

// These add the growing counters only. Levels, such as bytes in use, end with their owner.
void add_totals(CacheStats& sum, const CacheStats& part) noexcept;
void add_totals(EndpointStats& sum, const EndpointStats& part) noexcept;

uint64_t total_misses(const CacheStats& stats) noexcept;
uint64_t total_requests(const EndpointStats& stats) noexcept;
uint64_t pooled_bytes(const PoolStats& pool) noexcept;
const char* monitor_name(const PinStats& pins) noexcept;

}  // namespace pinion
