#include "tools/snapshot.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/error.h"
#include "base/os/file_descriptor.h"
#include "base/os/system.h"
#include "observe/stats_fields.h"
#include "tools/files.h"
#include "tools/job/waits.h"
#include "tools/text.h"

namespace pinion {
namespace {

template <class T, size_t Capacity>
std::vector<const T*> live_slots(const StatsTable<T, Capacity>& table) {
  std::vector<const T*> live;
  for (size_t index = 0; index < Capacity; ++index) {
    if (table.states[index] == SlotState::live) live.push_back(&table.slots[index].stats);
  }
  return live;
}

// The effective one.
uid_t owner_in(const std::string& status) {
  const std::vector<std::string> uids = split(field_of(status, "Uid"), '\t');
  return static_cast<uid_t>(first_number(uids.size() > 1 ? uids[1] : "").value_or(UINT64_MAX));
}

std::string user_name(uid_t uid) {
  const passwd* entry = getpwuid(uid);  // NOLINT(concurrency-mt-unsafe): the command has one thread
  return entry != nullptr ? entry->pw_name : std::to_string(uid);
}

void check_readable(const std::string& directory, const std::string& status, const std::string& who) {
  if (const uid_t owner = owner_in(status); owner != geteuid() && geteuid() != 0) {
    throw Error(
        EACCES,
        fmt::format("{} belongs to another user (uid {}): run pinion as that user, or as root", who, owner));
  }
  if (field_of(status, "State").starts_with('Z')) throw Error(ESRCH, who + " has exited");
  if (access((directory + "/fd").c_str(), R_OK) != 0) {
    throw Error(EACCES, who + " is closed to inspection: it is not dumpable, or has changed its user");
  }
}

std::string mount_of(const FileDescriptor& file) {
  return field_of(read_text(fmt::format("/proc/self/fdinfo/{}", file.get())), "mnt_id");
}

// The process could put a device, a pipe or a file system of its own behind the name, and opening or reading
// that might do harm or never end. All memfds are on one mount, which can be told without asking the file.
FileDescriptor open_memfd(const std::string& path) {
  static const std::string memfd_mount = mount_of(FileDescriptor(memfd_create("model", MFD_CLOEXEC)));
  const FileDescriptor place(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!place) return {};
  if (mount_of(place) != memfd_mount) throw Error(ENOENT, path + " is not the memory that it claims to be");
  return FileDescriptor(
      open(fmt::format("/proc/self/fd/{}", place.get()).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

FileDescriptor open_segment(const std::string& directory, const std::string& who) {
  const std::string wanted = fmt::format("/memfd:{} (deleted)", stats_segment_name);
  for (const std::string& number : list_directory(directory + "/fd")) {
    const std::string path = fmt::format("{}/fd/{}", directory, number);
    if (read_link(path) != wanted) continue;
    FileDescriptor file = open_memfd(path);
    if (!file) cannot("read the counters of " + who);
    return file;
  }
  throw Error(ENOENT, who + " is not using Pinion; `pinion stat` alone lists the processes that are");
}

void copy_segment(int fd, StatsSegment& copy, const std::string& who) {
  // A process that was stopped in the middle of an update never finishes it, hence the bound.
  for (int attempt = 0; attempt < 20; ++attempt) {
    const ssize_t length = read_at(fd, &copy, sizeof copy, 0);
    if (copy.magic != stats_magic) throw Error(EPROTO, "the counters of " + who + " are damaged");
    if (copy.version != stats_version || copy.size_bytes != sizeof copy || length != sizeof copy) {
      throw Error(EPROTO,
                  fmt::format("{} uses another version of Pinion (statistics layout {}, not {}): run the "
                              "pinion command that came with it",
                              who, copy.version, stats_version));
    }
    uint64_t after = 0;
    read_at(fd, &after, sizeof after, offsetof(StatsSegment, generation));
    if (after == copy.generation && after % 2 == 0) return;
    pause_briefly();
  }
}

// The rows of peers date from the endpoint's last poll, while its totals are current.
void drop_outdated_rows(EndpointStats& endpoint) {
  if (total_requests(endpoint) == 0)
    endpoint.any_source.waiting_for.set(static_cast<uint64_t>(WaitReason::nothing));
  for (PeerStats& peer : endpoint.peer) {
    if (endpoint.unexpected_bytes.get() == 0) peer.unexpected_bytes.set(0);
    if (total_requests(endpoint) > 0 || peer.live_requests.get() == 0) continue;
    peer.live_requests.set(0);
    peer.waiting_for.set(static_cast<uint64_t>(WaitReason::nothing));
  }
}

void sum_up(StatsSegment& copy) {
  for (const CacheStats* cache : live_slots(copy.caches)) {
    add_totals(copy.caches.retired, *cache);
    copy.caches.retired.regions.add(cache->regions.get());
  }
  for (const EndpointStats* endpoint : live_slots(copy.endpoints))
    add_totals(copy.endpoints.retired, *endpoint);
}

// A launcher that does not name its jobs starts the ranks of one from the same process.
void read_job(const std::string& status, Snapshot& snapshot) {
  const JobStats& job = snapshot.segment->job;
  if (job.is_rank.get() == 0) return;
  snapshot.rank = job.rank.get();
  snapshot.job.assign(job.name.data(), strnlen(job.name.data(), job.name.size()));
  if (snapshot.job.empty()) snapshot.job = "pid-" + field_of(status, "PPid");
}

Snapshot snapshot_of(pid_t pid) {
  const std::string directory = fmt::format("/proc/{}", pid);
  const std::string status = read_text(directory + "/status");
  if (status.empty()) throw Error(ESRCH, fmt::format("there is no process {} on {}", pid, host_name()));
  const std::string command = read_text(directory + "/comm");
  const std::string who = fmt::format("process {} ({})", pid, command);
  check_readable(directory, status, who);
  const FileDescriptor file = open_segment(directory, who);

  const std::string state = field_of(status, "State");
  Snapshot snapshot{.pid = pid,
                    .host = host_name(),
                    .command = command,
                    .uid = owner_in(status),
                    .user = user_name(owner_in(status)),
                    .stopped = state.starts_with('T') || state.starts_with('t'),
                    .asleep = state.starts_with('S'),
                    .resident_bytes = first_number(field_of(status, "VmRSS")).value_or(0) * 1024};
  copy_segment(file.get(), *snapshot.segment, who);
  snapshot.taken_ns = now_ns();
  read_job(status, snapshot);
  sum_up(*snapshot.segment);
  for (auto& slot : snapshot.segment->endpoints.slots) drop_outdated_rows(slot.stats);
  return snapshot;
}

// Of all but `except`.
std::vector<Snapshot> other_snapshots(pid_t except) {
  std::vector<Snapshot> snapshots;
  for (const std::string& name : list_directory("/proc")) {
    const std::optional<uint64_t> pid = first_number(name);
    if (!pid || *pid == static_cast<uint64_t>(except)) continue;
    try {
      snapshots.push_back(snapshot_of(static_cast<pid_t>(*pid)));
    } catch (const Error& error) {
      // Most processes are somebody else's, or do not use Pinion.
      if (error.code() == EPROTO && except == 0) print_error(error.what());
    }
  }
  return snapshots;
}

}  // namespace

std::vector<const EndpointStats*> Snapshot::endpoints() const { return live_slots(segment->endpoints); }

uint64_t Snapshot::ns_since(const Stat& time) const {
  return time.get() == 0 ? 0 : taken_ns - std::min(taken_ns, time.get());
}

std::span<const PeerStats> listed_peers(const EndpointStats& endpoint) {
  return {endpoint.peer, std::min<uint64_t>(endpoint.listed_peers.get(), std::size(endpoint.peer))};
}

WaitReason waiting_for(const PeerStats& peer) { return static_cast<WaitReason>(peer.waiting_for.get()); }

Snapshot take_snapshot(pid_t pid) {
  Snapshot wanted = snapshot_of(pid);
  // The others give its peers their names.
  std::vector<Snapshot> snapshots = other_snapshots(pid);
  snapshots.push_back(std::move(wanted));
  relate(snapshots);
  return std::move(snapshots.back());
}

std::vector<Snapshot> take_all_snapshots() {
  std::vector<Snapshot> snapshots = other_snapshots(0);
  std::ranges::sort(snapshots, {},
                    [](const Snapshot& each) { return std::tie(each.uid, each.job, each.rank, each.pid); });
  relate(snapshots);
  return snapshots;
}

}  // namespace pinion
