#include "tools/run/shared_windows.h"

#include <elf.h>

#include <filesystem>

#include "tools/files.h"
#include "tools/run/mpi_installation.h"

namespace pinion {

std::string find_program_sharing_windows(const std::vector<std::string>& command) {
  for (const std::string& word : command) {
    const std::string path = find_program(word);
    std::error_code error;
    if (!std::filesystem::is_regular_file(path, error)) continue;
    // The names of the functions that a program imports are near its start. Fortran's are in lower case.
    const std::string start = read_long_text(path);
    const auto has = [&start](const char* name) { return start.find(name) != std::string::npos; };
    if (start.starts_with(ELFMAG) && (has("MPI_Win_allocate_shared") || has("mpi_win_allocate_shared")) &&
        !has("MPI_Comm_split_type") && !has("mpi_comm_split_type")) {
      return word;
    }
  }
  return {};
}

}  // namespace pinion
