// The memory limit that Slurm, systemd or a container has set by a cgroup. A job that passes it is killed.
#pragma once

#include <cstddef>

namespace pinion {

// What the tightest of this process's cgroup and its ancestors can still take, counting file pages as free.
// SIZE_MAX if none has a limit. Both versions of cgroups are read, where they are usually mounted.
size_t cgroup_room_bytes(const char* membership = "/proc/self/cgroup",
                         const char* mount = "/sys/fs/cgroup") noexcept;

}  // namespace pinion
