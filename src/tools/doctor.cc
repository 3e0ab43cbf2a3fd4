// `pinion doctor`: the order of its checks, and its reports for people.
#include <fmt/core.h>
#include <unistd.h>

#include <array>

#include "base/os/system.h"
#include "tools/commands.h"
#include "tools/doctor_report.h"
#include "tools/files.h"
#include "tools/json.h"
#include "tools/text.h"

namespace pinion {
namespace {

struct Launcher {
  const char* name;
  const char* local_rank_variable;
};

// Slurm comes last, as its variables also reach the ranks of an mpirun inside an allocation.
constexpr std::array launchers{Launcher{"mpirun", "OMPI_COMM_WORLD_LOCAL_RANK"},
                               Launcher{"mpiexec", "MPI_LOCALRANKID"},
                               Launcher{"mpiexec", "PALS_LOCAL_RANKID"},
                               Launcher{"flux", "FLUX_TASK_LOCAL_ID"}, Launcher{"Slurm", "SLURM_LOCALID"}};

const Launcher* find_launcher() {
  const auto* found = std::ranges::find_if(
      launchers, [](const Launcher& launcher) { return !variable(launcher.local_rank_variable).empty(); });
  return found != launchers.end() ? found : nullptr;
}

// A trial that an earlier problem dooms is left out: it would only repeat that problem in other words.
void examine(DoctorReport& report) {
  const Node node{.interfaces = node_interfaces()};
  const auto passes = [&report](const auto& check) {
    const size_t problems = report.count(Severity::problem);
    check();
    return report.count(Severity::problem) == problems;
  };
  Settings settings;
  const bool offered = check_settings(settings, report) && check_provider(report);
  check_mpi(report);
  bool sound = passes([&] {
    check_devices(node, settings, report);
    check_memlock(report);
  });
  check_translation_table(node, report);
  check_map_count(node, report);
  check_descriptors(sysconf(_SC_OPEN_MAX), sysconf(_SC_NPROCESSORS_ONLN), report);
  sound = offered && sound && passes([&] { check_monitors(settings, report); });
  check_cross_memory(node, report);
  if (offered && settings.link != LinkChoice::verbs) check_loopback(LinkChoice::local, report);
  if (sound && !report.ports.empty()) check_loopback(LinkChoice::verbs, report);
  if (sound) check_gpus(settings, report);
}

std::string verdict(const DoctorReport& report) {
  if (const size_t problems = report.count(Severity::problem); problems > 0) {
    return fmt::format("Not ready: {} would stop a job.", counted(problems, "problem"));
  }
  const size_t warnings = report.count(Severity::warning);
  return fmt::format("Healthy for {}{}.", report.ports.empty() ? "jobs on this one node" : "verbs jobs",
                     warnings > 0 ? ", with " + counted(warnings, "warning") : "");
}

std::string full_text(const DoctorReport& report, const Style& style) {
  const std::string launcher = report.launcher.empty() ? "" : ", under " + report.launcher;
  return style.bold(fmt::format("Pinion {} on {}{}", PACKAGE_VERSION, printable(report.host), launcher)) +
         "\n\n" + findings_text(report.findings, style) + "\n" + style.bold(verdict(report)) + "\n";
}

std::string brief_text(const DoctorReport& report) {
  const Finding& gravest = *std::ranges::max_element(report.findings, {}, &Finding::severity);
  const bool troubled = gravest.severity >= Severity::warning;
  std::string line = fmt::format("{}: {} ({}, memlock {})", report.host,
                                 gravest.severity == Severity::problem
                                     ? "PROBLEM"
                                     : name_of(troubled ? Severity::warning : Severity::ok),
                                 report.ports.empty() ? "one node only" : joined(report.ports, " "),
                                 bytes_text(report.memlock.exempt ? UINT64_MAX : report.memlock.soft_bytes));
  if (troubled) line += fmt::format(" {}: {}", gravest.topic, gravest.text);
  const size_t others =
      report.count(Severity::problem) + report.count(Severity::warning) - (troubled ? 1 : 0);
  if (others > 0) line += fmt::format(" (and {} more)", others);
  return printable(line) + "\n";
}

}  // namespace

ExitCode run_doctor(const DoctorOptions& options) {
  const Launcher* launcher = find_launcher();
  const bool first_on_host = launcher == nullptr || variable(launcher->local_rank_variable) == "0";
  if (options.brief && !first_on_host) return ExitCode::success;

  DoctorReport report{.host = host_name(), .launcher = launcher != nullptr ? launcher->name : ""};
  examine(report);
  if (options.json) {
    print_out(doctor_json(report));
  } else {
    print_out(options.brief ? brief_text(report) : full_text(report, Style::of_stdout()));
  }
  return report.count(Severity::problem) == 0 || options.exit_zero ? ExitCode::success : ExitCode::problem;
}

}  // namespace pinion
