#include "tools/run/mpi_installation.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <glob.h>
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "tools/files.h"
#include "tools/probe.h"
#include "tools/run/job_environment.h"
#include "tools/text.h"

namespace pinion {
namespace {

constexpr std::array launcher_daemons{"orterun", "orted", "prte", "prterun", "prted", "hydra_pmi_proxy"};
// Below the MPI's prefix. Open MPI may link libfabric only into a component.
constexpr std::array linking_files{"/lib*/libmpi.so.??", "/lib/*/libmpi.so.??",
                                   "/lib*/openmpi/mca_mtl_ofi.so", "/lib/*/openmpi/lib/*/mca_mtl_ofi.so"};
constexpr std::array shared_with_pinion{"libfabric.so.1", "libibverbs.so.1", "librdmacm.so.1",
                                        "libstdc++.so.6"};

std::string real_path(const std::string& path) {
  std::error_code error;
  return std::filesystem::canonical(path, error);
}

std::string launcher_above_us() {
  for (std::string pid = std::to_string(getppid()); first_number(pid).value_or(0) > 1;
       pid = field_of(read_text("/proc/" + pid + "/status"), "PPid")) {
    std::string program = read_link("/proc/" + pid + "/exe");
    if (std::ranges::count(launcher_daemons, std::filesystem::path(program).filename()) > 0) return program;
  }
  return {};
}

// What ldd prints for the MPI's libraries, which takes their own search paths into account.
std::string dependencies(const std::string& prefix) {
  std::vector<std::string> command{"ldd"};
  for (const char* pattern : linking_files) {
    glob_t found{};
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the command has one thread
    if (glob((prefix + pattern).c_str(), 0, nullptr, &found) == 0)
      command.insert(command.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  }
  const FileDescriptor output(memfd_create("ldd", MFD_CLOEXEC));
  Probe([&]() -> std::string {
    dup2(output.get(), STDOUT_FILENO);
    execute(command);
    cannot("run ldd");
  }).wait();
  return read_long_text(fmt::format("/proc/self/fd/{}", output.get()));
}

// Its lines are "NAME => PATH (ADDRESS)", or "PATH (ADDRESS)" for a preloaded library.
std::string path_in(const std::string& ldd_output, const std::string& name) {
  for (const std::string& line : split(ldd_output, '\n')) {
    const size_t start = line.find('/'), end = line.rfind(" (");
    if (line.find(name) != std::string::npos && start < end)
      return real_path(line.substr(start, end - start));
  }
  return {};
}

std::string loaded_path(const char* name) {
  void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return {};
  const link_map* map = nullptr;
  const std::string path = dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
  dlclose(library);
  return real_path(path);
}

}  // namespace

std::string find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return real_path(name);
  for (const std::string& directory : split(variable("PATH"), ':')) {
    const std::string path = fmt::format("{}/{}", directory, name);
    if (access(path.c_str(), X_OK) == 0) return real_path(path);
  }
  return {};
}

void execute(const std::vector<std::string>& command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words[0], words.data());
}

MpiInstallation find_mpi() {
  MpiInstallation mpi{.launcher = launcher_above_us()};
  mpi.started_us = !mpi.launcher.empty();
  if (!mpi.started_us) mpi.launcher = find_program("mpirun");
  if (mpi.launcher.empty()) return mpi;
  const std::string listed = dependencies(directory_of(directory_of(mpi.launcher)));
  mpi.libfabric = path_in(listed, shared_with_pinion[0]);
  for (const char* name : shared_with_pinion) {
    const std::string path = path_in(listed, name);
    if (!mpi.libfabric.empty() && !path.empty() && path != loaded_path(name))
      mpi.own_libraries.push_back(path);
  }
  return mpi;
}

void use_libraries_of_mpi(const std::vector<std::string>& arguments) {
  const std::string before = variable("LD_PRELOAD");
  const std::string after = with_entries(before, joined(find_mpi().own_libraries, ":"), ':');
  if (after == before) return;
  set_variable("LD_PRELOAD", after.c_str());
  set_variable("ASAN_OPTIONS",
               with_entries(variable("ASAN_OPTIONS"), "verify_asan_link_order=0", ':').c_str());
  std::vector<std::string> command = arguments;
  command[0] = read_link("/proc/self/exe");
  execute(command);
  cannot("start again with the MPI's libfabric");
}

}  // namespace pinion
