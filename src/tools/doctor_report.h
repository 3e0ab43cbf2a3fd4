// What `pinion doctor` found, and the checks that find it. Each check appends to the report.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/address.h"
#include "config/settings.h"
#include "tools/finding.h"

namespace pinion {

// All ones means unlimited.
struct MemlockLimit {
  uint64_t soft_bytes = 0;
  uint64_t hard_bytes = 0;
  bool exempt = false;  // by CAP_IPC_LOCK
};

struct DoctorReport {
  std::string host;
  std::string launcher;  // empty outside a job
  MemlockLimit memlock;
  std::vector<std::string> ports;  // usable by this user with these settings, as "mlx5_0:1"
  Findings findings;

  void add(Severity severity, const char* topic, std::string text, std::string cure = {}) {
    findings.push_back({severity, topic, std::move(text), std::move(cure)});
  }
  [[nodiscard]] size_t count(Severity severity) const {
    return static_cast<size_t>(std::ranges::count(findings, severity, &Finding::severity));
  }
};

struct Node {
  std::string root;  // what /sys, /proc and /dev are found under; empty for the real ones
  std::vector<Interface> interfaces;
};

// Fills in `settings`. False if the provider would refuse them.
bool check_settings(Settings& settings, DoctorReport& report);
// Whether libfabric offers the provider.
bool check_provider(DoctorReport& report);
void check_mpi(DoctorReport& report);
// Fills in `ports`.
void check_devices(const Node& node, const Settings& settings, DoctorReport& report);
void check_translation_table(const Node& node, DoctorReport& report);
void check_map_count(const Node& node, DoctorReport& report);
void check_descriptors(uint64_t limit, uint64_t cpus, DoctorReport& report);
void check_cross_memory(const Node& node, DoctorReport& report);
// Fills in `memlock`.
void check_memlock(DoctorReport& report);
void check_monitors(const Settings& settings, DoctorReport& report);
void check_gpus(const Settings& settings, DoctorReport& report);
void check_loopback(LinkChoice link, DoctorReport& report);

}  // namespace pinion
