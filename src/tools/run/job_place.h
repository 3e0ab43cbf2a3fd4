// A process's place in a job, as its launcher's variables tell it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace pinion {

using ProcessEnvironment = std::map<std::string, std::string>;

// As the process started. Empty if it cannot be read.
ProcessEnvironment environment_of(pid_t pid);

enum class LauncherKind : uint8_t { open_mpi, other };

struct JobPlace {
  LauncherKind launcher;
  std::string job;  // letters, digits and "._-@"; empty if the launcher gives its jobs no name
  uint32_t rank;
  std::optional<uint32_t> size;
};

// Empty outside a job.
std::optional<JobPlace> job_place(const ProcessEnvironment& environment);

}  // namespace pinion
