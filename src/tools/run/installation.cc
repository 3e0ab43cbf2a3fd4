#include "tools/run/installation.h"

#include <filesystem>

#include "tools/files.h"

namespace pinion {
namespace {

std::string directory_with(const char* file, const char* folder) {
  namespace fs = std::filesystem;
  const fs::path bin = directory_of(read_link("/proc/self/exe"));
  const fs::path installed = fs::path(PINION_LIB_DIR) / folder;
  const fs::path moved = (bin / installed.lexically_relative(PINION_BIN_DIR)).lexically_normal();
  for (const fs::path& directory : {bin / ".libs", moved, installed}) {
    if (exists(directory.string() + file)) return directory;
  }
  return {};
}

}  // namespace

std::string provider_directory() { return directory_with(plugin_name, "libfabric"); }

std::string mrecv_library() {
  constexpr const char* name = "/libpinion-mrecv.so";
  const std::string directory = directory_with(name, "pinion");
  return directory.empty() ? "" : directory + name;
}

}  // namespace pinion
