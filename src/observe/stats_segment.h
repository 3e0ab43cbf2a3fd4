// The layout of the shared memory that holds a process's counters. It is a sealed memfd, which readers
// find by name in /proc/PID/fd.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/job_place.h"
#include "observe/stats.h"

namespace pinion {

inline constexpr const char* stats_segment_name = "pinion-stats";
inline constexpr uint64_t stats_magic = 0x5354'4154'534e'4950;  // "PINSTATS"
// Raise it with any change to the structures here or in stats.h.
inline constexpr uint32_t stats_version = 4;

// `inherited`: held by an object that came through fork. Its counts are the parent's.
enum class SlotState : uint8_t { free, live, inherited };

template <class T, size_t Capacity>
struct StatsTable {
  struct alignas(64) Slot {
    T stats;
  };

  Stat listed;      // slots that are not free
  Stat unlisted;    // live objects that found the table full
  Stat high_water;  // no slot from here on has been touched
  T retired;        // the totals of closed objects
  std::array<SlotState, Capacity> states;
  std::array<Slot, Capacity> slots;
};

// Written once. A reader could be made to wait for ever if it looked in the process's environment instead.
struct JobStats {
  Stat is_rank;  // 1 if a launcher started the process
  Stat rank;
  std::array<char, JobPlace::max_job_bytes> name;  // padded with zeros
};

struct StatsSegment {
  uint64_t magic;
  uint32_t version;
  uint32_t size_bytes;
  // Odd while a slot is being taken or given back.
  std::atomic<uint64_t> generation;
  JobStats job;
  PinStats pins;
  GpuStats gpu;
  StatsTable<CacheStats, 64> caches;
  StatsTable<EndpointStats, 256> endpoints;
};

}  // namespace pinion
