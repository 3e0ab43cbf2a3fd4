#include "base/job_place.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>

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

std::optional<JobPlace> job_place(const std::function<std::string(const char*)>& variable) {
  const auto number = [&variable](const char* name) {
    const std::string text = variable(name);
    uint32_t value = 0;
    const bool valid = std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc{};
    return valid && value <= INT32_MAX ? std::optional(value) : std::nullopt;
  };
  for (const RankVariables& names : rank_variables) {
    const std::optional<uint32_t> rank = number(names.rank);
    const bool has_steps = *names.step != '\0';
    if (!rank || (has_steps && !number(names.step))) continue;
    std::string job = (variable(names.job) + (has_steps ? "." + variable(names.step) : ""))
                          .substr(0, JobPlace::max_job_bytes);
    std::ranges::replace_if(
        job, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-' && c != '@'; }, '_');
    const LauncherKind launcher =
        &names == rank_variables.data() ? LauncherKind::open_mpi : LauncherKind::other;
    return JobPlace{launcher, job, *rank, number(names.size)};
  }
  return std::nullopt;
}

std::optional<JobPlace> own_job_place() {
  return job_place([](const char* name) {
    const char* value = secure_getenv(name);
    return std::string(value != nullptr ? value : "");
  });
}

}  // namespace pinion
