// The kernel's limits and permissions, other than memlock.
#include <fmt/core.h>
#include <sys/uio.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

#include "base/error.h"
#include "base/os/system.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/probe.h"
#include "tools/text.h"

namespace pinion {
namespace {

constexpr uint64_t default_map_count = 65530;
// An MPI library alone takes several hundred mappings.
constexpr uint64_t least_map_count = 1024;
// For an MPI library, its launcher and a few endpoints, before any peer.
constexpr uint64_t least_descriptors = 128;
constexpr uint64_t descriptors_per_local_peer = 2;

std::string read_word_of(pid_t other) {
  static uint64_t word = 0;  // at the same address in both children
  uint64_t copy = 0;
  const iovec local{&copy, sizeof copy};
  const iovec remote{&word, sizeof word};
  if (process_vm_readv(other, &local, 1, &remote, 1, 0) < 0) throw Error(errno, error_text(errno));
  return {};
}

}  // namespace

void check_translation_table(const Node& node, DoctorReport& report) {
  const std::string parameters = node.root + "/sys/module/mlx4_core/parameters/";
  if (!exists(parameters)) return;
  const uint64_t log_segments = read_number(parameters + "log_num_mtt");
  const uint64_t log_per_segment = read_number(parameters + "log_mtts_per_seg");
  if (log_segments == 0) {
    report.add(Severity::ok, "mlx4", "The driver sizes the translation table from RAM by itself.");
    return;
  }
  const uint64_t ram =
      first_number(field_of(read_text(node.root + "/proc/meminfo"), "MemTotal")).value_or(0) * 1024;
  const uint64_t log_segment_bytes = log_per_segment + std::countr_zero(static_cast<unsigned>(getpagesize()));
  const uint64_t reach = uint64_t{1} << std::min<uint64_t>(log_segments + log_segment_bytes, 62);
  const std::string text = fmt::format(
      "The translation table (log_num_mtt={}, log_mtts_per_seg={}) can register {}, and the node has "
      "{} of RAM.",
      log_segments, log_per_segment, bytes_text(reach), bytes_text(ram));
  // Twice, because registrations overlap and the table fragments.
  if (reach >= 2 * ram) {
    report.add(Severity::ok, "mlx4", text);
    return;
  }
  report.add(
      reach < ram ? Severity::problem : Severity::warning, "mlx4",
      text + " With many ranks on the node, registration fails with ENOMEM.",
      fmt::format("Put `options mlx4_core log_num_mtt={} log_mtts_per_seg={}` in /etc/modprobe.d/mlx4.conf "
                  "and reload the driver.",
                  std::bit_width(2 * ram - 1) - log_segment_bytes, log_per_segment));
}

void check_map_count(const Node& node, DoctorReport& report) {
  const auto limit = first_number(read_text(node.root + "/proc/sys/vm/max_map_count"));
  if (!limit) {
    report.add(Severity::note, "mappings", "vm.max_map_count cannot be read here.");
  } else if (*limit >= default_map_count) {
    report.add(Severity::ok, "mappings", fmt::format("vm.max_map_count is {}.", count_text(*limit)));
  } else {
    report.add(*limit < least_map_count ? Severity::problem : Severity::warning, "mappings",
               fmt::format(
                   "vm.max_map_count is only {}. A process that reaches it gets ENOMEM with memory to spare.",
                   count_text(*limit)),
               "Run `sysctl -w vm.max_map_count=1048576` as root, and add it to /etc/sysctl.conf.");
  }
}

void check_descriptors(uint64_t limit, uint64_t cpus, DoctorReport& report) {
  const uint64_t wanted = least_descriptors + descriptors_per_local_peer * cpus;
  const std::string text = fmt::format("A process may open {}", counted(limit, "file"));
  if (limit >= wanted) return report.add(Severity::ok, "files", text + ".");
  report.add(
      limit < least_descriptors ? Severity::problem : Severity::warning, "files",
      fmt::format("{}, and each peer on the node takes {}. With a rank on each of {}, allow {} or more.",
                  text, descriptors_per_local_peer, counted(cpus, "CPU"), count_text(wanted)),
      "Run `ulimit -n hard` before the job. If that is too few, raise `nofile` in "
      "/etc/security/limits.conf, or LimitNOFILE in the systemd unit of slurmd or sshd.");
}

void check_cross_memory(const Node& node, DoctorReport& report) {
  // Between siblings, as ranks are: Yama lets a parent do more.
  const Probe target([]() -> std::string {
    while (true) pause();
  });
  const ProbeResult result = Probe([&target] { return read_word_of(target.pid()); }).wait();
  if (result.ok) {
    report.add(Severity::ok, "cma",
               "Cross-memory attach works, so large messages within the node are not staged.");
    return;
  }
  const uint64_t scope = read_number(node.root + "/proc/sys/kernel/yama/ptrace_scope");
  report.add(
      Severity::warning, "cma",
      fmt::format("Cross-memory attach is refused ({}), so large messages within the node take an extra "
                  "copy.",
                  scope > 0 ? fmt::format("kernel.yama.ptrace_scope is {}", scope) : result.text),
      scope > 0 ? "Run `sysctl -w kernel.yama.ptrace_scope=0` as root."
                : "Allow process_vm_readv and process_vm_writev; give a container `--cap-add SYS_PTRACE`.");
}

}  // namespace pinion
