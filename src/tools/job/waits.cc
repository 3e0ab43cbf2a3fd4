#include "tools/job/waits.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>

#include "base/os/system.h"
#include "tools/text.h"

namespace pinion {
namespace {

constexpr uint64_t stuck_ns = second_ns;
// Open MPI and MPICH both keep the program's tag in the low 31 bits, and set the next for a collective.
constexpr uint64_t collective_bit = uint64_t{1} << 31;

// A process can claim any address, so it is believed only within its own user's job.
using Place = std::tuple<uid_t, std::string, Address>;

Place place_of(const Snapshot& snapshot, Address address) {
  address.connection = 0;
  return {snapshot.uid, snapshot.job, address.identity()};
}

Wait wait_of(const Snapshot& snapshot, const EndpointStats& endpoint, const PeerStats& row) {
  Wait wait{.row = &row, .reason = waiting_for(row), .waited_ns = snapshot.ns_since(row.waiting_since_ns)};
  if (&row != &endpoint.any_source) wait.peer = row.address;
  if (row.waiting_tagged.get() != 0) wait.tag = {row.waiting_tag.get(), row.waiting_ignore.get()};
  // A process that computes may well have posted a receive early.
  wait.stuck =
      wait.waited_ns >= stuck_ns && (snapshot.asleep || snapshot.ns_since(endpoint.polled_ns) < stuck_ns);
  return wait;
}

using Edges = std::vector<std::map<size_t, const Wait*>>;  // for each process, by the one that it is stuck on

// The shortest way from `start` back to it, without `start` at its end. Empty if there is none.
std::vector<size_t> cycle_through(size_t start, const Edges& edges) {
  std::map<size_t, size_t> came_from;
  for (std::deque queue{start}; !queue.empty() && !came_from.contains(start); queue.pop_front()) {
    for (const auto& [next, wait] : edges[queue.front()]) {
      if (came_from.emplace(next, queue.front()).second) queue.push_back(next);
    }
  }
  if (!came_from.contains(start)) return {};
  std::vector<size_t> cycle{came_from[start]};
  while (cycle.back() != start) cycle.push_back(came_from[cycle.back()]);
  std::ranges::reverse(cycle);
  return cycle;
}

Cycle describe(std::vector<size_t> members, std::span<const Snapshot> snapshots, const Edges& edges) {
  constexpr size_t max_steps = 8;
  // So that all its members tell it alike.
  std::ranges::rotate(members, std::ranges::min_element(members));
  Cycle cycle;
  std::vector<std::string> steps;
  for (size_t step = 0; step < members.size(); ++step) {
    const Snapshot& member = snapshots[members[step]];
    cycle.pids.push_back(member.pid);
    const Wait& wait = *edges[members[step]].at(members[(step + 1) % members.size()]);
    if (step < max_steps)
      steps.push_back(fmt::format("{} waits for {}", process_name(member), wait_text(member, wait)));
  }
  if (members.size() > max_steps) steps.push_back(fmt::format("and {} more", members.size() - max_steps));
  cycle.finding = {
      Severity::warning, "cycle", "These wait in a cycle: " + joined(steps, "; ") + ".",
      "Unless one of them also awaits something else, this is a deadlock. Check that the tags and "
      "ranks match, and that each does not send or receive first."};
  return cycle;
}

}  // namespace

void relate(std::span<Snapshot> snapshots) {
  std::map<Place, size_t> owners;
  for (size_t index = 0; index < snapshots.size(); ++index) {
    for (const EndpointStats* endpoint : snapshots[index].endpoints())
      owners.emplace(place_of(snapshots[index], endpoint->address), index);
  }
  Edges edges(snapshots.size());
  for (size_t index = 0; index < snapshots.size(); ++index) {
    Snapshot& snapshot = snapshots[index];
    for (const EndpointStats* endpoint : snapshot.endpoints()) {
      for (const PeerStats& row : listed_peers(*endpoint))
        snapshot.waits.push_back(wait_of(snapshot, *endpoint, row));
      snapshot.waits.push_back(wait_of(snapshot, *endpoint, endpoint->any_source));
    }
    std::erase_if(snapshot.waits, [](const Wait& wait) { return wait.reason == WaitReason::nothing; });
    std::ranges::stable_sort(snapshot.waits, std::greater{}, &Wait::waited_ns);
    for (Wait& wait : snapshot.waits) {
      const auto owner = wait.peer ? owners.find(place_of(snapshot, *wait.peer)) : owners.end();
      if (owner == owners.end()) continue;
      wait.peer_pid = snapshots[owner->second].pid;
      wait.peer_rank = snapshots[owner->second].rank;
      if (wait.stuck) edges[index].emplace(owner->second, &wait);
    }
  }
  for (size_t index = 0; index < snapshots.size(); ++index) {
    const std::vector<size_t> members = cycle_through(index, edges);
    if (!members.empty()) snapshots[index].cycle = describe(members, snapshots, edges);
  }
}

std::string process_name(const Snapshot& snapshot) {
  return snapshot.rank ? fmt::format("rank {}", *snapshot.rank) : fmt::format("process {}", snapshot.pid);
}

std::string peer_name(const Wait& wait) {
  if (wait.peer_rank) return fmt::format("rank {}", *wait.peer_rank);
  if (wait.peer_pid) return fmt::format("process {}", *wait.peer_pid);
  return wait.peer ? wait.peer->text() : "anyone";
}

std::optional<uint64_t> mpi_tag(const Snapshot& snapshot, const Wait& wait) {
  if (!snapshot.rank || !wait.tag || (wait.tag->ignore & 1) != 0 || (wait.tag->bits & collective_bit) != 0)
    return std::nullopt;
  return wait.tag->bits & (collective_bit - 1);
}

std::string tag_text(const Snapshot& snapshot, const Wait& wait) {
  if (!wait.tag) return {};
  if (!snapshot.rank) {
    return fmt::format(" with tag {:#x}{}", wait.tag->bits,
                       wait.tag->ignore != 0 ? fmt::format(", ignoring {:#x}", wait.tag->ignore) : "");
  }
  if (const std::optional<uint64_t> tag = mpi_tag(snapshot, wait)) return fmt::format(" with tag {}", *tag);
  return (wait.tag->ignore & 1) != 0 ? " with any tag" : " in a collective";
}

std::string wait_text(const Snapshot& snapshot, const Wait& wait) {
  const char* what =
      enum_name(wait.reason, {"nothing from", "a message from", "a connection to", "credit from", "room at",
                              "a receive at", "an answer from", "a transfer with", "a fence with"});
  return fmt::format("{} {}{}", what, peer_name(wait), tag_text(snapshot, wait));
}

}  // namespace pinion
