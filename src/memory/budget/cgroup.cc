// Reads the memory limits of both versions of cgroups.
#include "memory/budget/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <new>
#include <string>
#include <string_view>

#include "memory/proc_file.h"

namespace pinion {
namespace {

struct Version {
  const char* hierarchy;
  const char* limit;
  const char* usage;
  std::string_view active_files;
  std::string_view inactive_files;
};

constexpr Version version_1{"/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                            "total_active_file ", "total_inactive_file "};
constexpr Version version_2{"", "/memory.max", "/memory.current", "active_file ", "inactive_file "};

// Version 1 writes "no limit" as a number near 2^63, and version 2 as a word, which reads as 0.
constexpr uint64_t unlimited_bytes = uint64_t{1} << 62;

size_t room_in(const std::string& group, const Version& version) {
  const auto read = [&group](const char* file, std::string_view label = "") {
    return read_proc_number((group + file).c_str(), label).value_or(0);
  };
  const uint64_t limit = read(version.limit);
  if (limit == 0 || limit >= unlimited_bytes) return SIZE_MAX;
  const uint64_t files =
      read("/memory.stat", version.active_files) + read("/memory.stat", version.inactive_files);
  const uint64_t usage = read(version.usage);
  return limit - std::min(limit, usage - std::min(usage, files));
}

// A container may see only the top of its path, which is then its own group.
size_t room_along(std::string_view path, const std::string& mount, const Version& version) {
  const std::string top = mount + version.hierarchy;
  size_t room = room_in(top, version);
  for (; path.size() > 1; path = path.substr(0, path.rfind('/')))
    room = std::min(room, room_in(top + std::string(path), version));
  return room;
}

}  // namespace

size_t cgroup_room_bytes(const char* membership, const char* mount) noexcept try {
  size_t room = SIZE_MAX;
  ProcFile file(membership);
  // Each line is NUMBER:CONTROLLERS:PATH, and that of version 2 names no controllers.
  while (const std::optional<std::string_view> line = file.next_line()) {
    const size_t path_at = line->find(":/");
    if (path_at == std::string_view::npos) continue;
    const std::string_view path = line->substr(path_at + 1);
    // The group is outside our cgroup namespace, so the limits that we can see are not ours.
    if (path == "/.." || path.starts_with("/../")) continue;
    const std::string_view head = line->substr(0, path_at);
    if (head == "0:") room = std::min(room, room_along(path, mount, version_2));
    if (head.ends_with(":memory")) room = std::min(room, room_along(path, mount, version_1));
  }
  return room;
} catch (const std::bad_alloc&) {
  return 0;
}

}  // namespace pinion
