// The MPI that a job here would run with, and the libraries that it brings along.
#pragma once

#include <string>
#include <vector>

namespace pinion {

struct MpiInstallation {
  std::string launcher;                    // its path; empty if there is no MPI
  bool started_us = false;                 // or else it is the first mpirun in PATH
  std::string libfabric;                   // the one that it links; empty if none was found
  std::vector<std::string> own_libraries;  // that Pinion needs too, and that differ from this process's
};

MpiInstallation find_mpi();

// If the MPI brings libraries of its own, starts this command again with those, and does not return.
void use_libraries_of_mpi(const std::vector<std::string>& arguments);

// The real path of a program, found as a shell would find it. Empty if there is none.
std::string find_program(const std::string& name);
// execvp. Returns only on failure, with errno set.
void execute(const std::vector<std::string>& command);

}  // namespace pinion
