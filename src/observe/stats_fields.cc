#include "observe/stats_fields.h"

#include <algorithm>

#include "base/enum_name.h"

namespace pinion {

void add_totals(CacheStats& sum, const CacheStats& part) noexcept {
  for (const auto& field : cache_fields) (sum.*field.member).add((part.*field.member).get());
  for (size_t reason = 0; reason < miss_reason_count; ++reason) {
    sum.misses[reason].add(part.misses[reason].get());
  }
}

void add_totals(EndpointStats& sum, const EndpointStats& part) noexcept {
  for (size_t link = 0; link < link_kind_count; ++link) {
    for (const auto& field : traffic_fields) {
      (sum.traffic[link].*field.member).add((part.traffic[link].*field.member).get());
    }
  }
  sum.received_messages.add(part.received_messages.get());
}

uint64_t total_misses(const CacheStats& stats) noexcept {
  uint64_t total = 0;
  for (const Stat& misses : stats.misses) total += misses.get();
  return total;
}

uint64_t total_requests(const EndpointStats& stats) noexcept {
  uint64_t total = 0;
  for (const Stat& requests : stats.live_requests) total += requests.get();
  return total;
}

uint64_t pooled_bytes(const PoolStats& pool) noexcept {
  // The two are not updated together.
  const uint64_t mapped = pool.mapped_bytes.get();
  return mapped - std::min(mapped, pool.in_use_bytes.get());
}

const char* monitor_name(const PinStats& pins) noexcept {
  return enum_name(pins.monitor.get(), {"not_started", "userfaultfd", "memhooks", "external", "none"});
}

const char* name_of(MissReason reason) noexcept {
  return enum_name(reason, {"first_use", "unmapped", "evicted", "more_rights", "larger_range", "unwatchable",
                            "no_monitor"});
}

const char* name_of(PinFailure failure) noexcept {
  return enum_name(failure,
                   {"none", "memlock", "adapter_keys", "mappings", "budget", "bad_range", "ram", "device"});
}

const char* name_of(LinkKind kind) noexcept { return enum_name(kind, {"self", "local", "verbs"}); }

const char* name_of(RequestKind kind) noexcept {
  return enum_name(kind, {"receive", "send", "write", "read", "atomic", "source", "sink"});
}

const char* name_of(WaitReason reason) noexcept {
  return enum_name(
      reason, {"nothing", "message", "connection", "credit", "room", "match", "peer", "adapter", "fence"});
}

}  // namespace pinion
