#include "tools/run/job_place.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "tools/files.h"

namespace pinion {
namespace {

struct RankVariables {
  const char* rank;
  const char* size;
  const char* job;
  const char* step = "";
};

// The innermost launcher comes first, since the variables of a batch system also reach mpirun's ranks.
constexpr std::array rank_variables{
    RankVariables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"},
    RankVariables{"PMI_RANK", "PMI_SIZE", "PALS_APID"}, RankVariables{"PALS_RANKID", "PMI_SIZE", "PALS_APID"},
    RankVariables{"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID"},
    // A batch script has SLURM_PROCID too, but no step.
    RankVariables{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_JOB_ID", "SLURM_STEP_ID"},
    RankVariables{"PMIX_RANK", "", "PMIX_NAMESPACE"}};

}  // namespace

ProcessEnvironment environment_of(pid_t pid) {
  ProcessEnvironment environment;
  for (const std::string& entry : split(read_long_text(fmt::format("/proc/{}/environ", pid)), '\0')) {
    const size_t equals = entry.find('=');
    if (equals != std::string::npos) environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  return environment;
}

std::optional<JobPlace> job_place(const ProcessEnvironment& environment) {
  const auto text = [&environment](const char* name) {
    const auto found = environment.find(name);
    return found != environment.end() ? found->second : "";
  };
  const auto number = [&text](const char* name) {
    const uint64_t value = first_number(text(name)).value_or(UINT64_MAX);
    return value <= INT32_MAX ? std::optional(static_cast<uint32_t>(value)) : std::nullopt;
  };
  for (const RankVariables& names : rank_variables) {
    const std::optional<uint32_t> rank = number(names.rank);
    const bool has_steps = *names.step != '\0';
    if (!rank || (has_steps && !number(names.step))) continue;
    std::string job = (text(names.job) + (has_steps ? "." + text(names.step) : "")).substr(0, 100);
    std::ranges::replace_if(
        job, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-' && c != '@'; }, '_');
    const LauncherKind launcher =
        &names == rank_variables.data() ? LauncherKind::open_mpi : LauncherKind::other;
    return JobPlace{launcher, job, *rank, number(names.size)};
  }
  return std::nullopt;
}

}  // namespace pinion
