// The variables that make an MPI use Pinion, on every node of a job.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/commands.h"

namespace pinion {

struct JobVariable {
  enum class Rule : uint8_t {
    replace,   // it chooses the transport, so whatever the site has set must give way
    if_unset,  // the user may know better
    add_to_list
  };

  std::string name;
  std::string value;
  Rule rule = Rule::replace;
  char separator = ':';

  // The value that results in this process's environment.
  [[nodiscard]] std::string merged() const;
};

// `also_forwarded` names further variables that Open MPI is to pass to other nodes. Throws Error if the
// installation is incomplete.
std::vector<JobVariable> job_environment(Mpi mpi, std::vector<std::string> also_forwarded);

// The names of the variables in this process's environment that libfabric or Pinion read.
std::vector<std::string> fabric_variables();

// Adds the entries of `list` that `existing` lacks.
std::string with_entries(std::string existing, const std::string& list, char separator);

}  // namespace pinion
