// A process's place in a job, as its launcher's variables tell it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace pinion {

enum class LauncherKind : uint8_t { open_mpi, other };

struct JobPlace {
  static constexpr size_t max_job_bytes = 100;

  LauncherKind launcher;
  std::string job;  // letters, digits and "._-@"; empty if the launcher gives its jobs no name
  uint32_t rank;
  std::optional<uint32_t> size;
};

// Empty outside a job. `variable` gives the value of an environment variable, or "".
std::optional<JobPlace> job_place(const std::function<std::string(const char*)>& variable);
std::optional<JobPlace> own_job_place();

}  // namespace pinion
