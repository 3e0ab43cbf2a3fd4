// The report of `pinion stat` for people.
#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "observe/stats_fields.h"
#include "tools/job/waits.h"
#include "tools/stat_gauges.h"
#include "tools/stat_rails.h"
#include "tools/stat_report.h"

namespace pinion {
namespace {

std::string line(const char* label, const std::string& text) {
  return fmt::format("  {:12}{}\n", label, text);
}

// "12 live (10 send, 2 write)"
template <class Enum, size_t Count>
std::string breakdown(const Stat (&counters)[Count], const char* suffix = "") {
  uint64_t total = 0;
  std::vector<std::string> parts;
  for (size_t index = 0; index < Count; ++index) {
    const uint64_t count = counters[index].get();
    total += count;
    if (count > 0) parts.push_back(count_text(count) + " " + name_of(static_cast<Enum>(index)));
  }
  return count_text(total) + suffix + (total > 0 ? " (" + joined(parts) + ")" : "");
}

std::string cache_text(const Snapshot& snapshot, const Style& style) {
  const CacheStats& cache = snapshot.cache();
  const PinStats& pins = snapshot.pins();
  const std::string heading = style.bold("Registration cache");
  if (snapshot.segment->caches.high_water.get() == 0) return heading + ": none, as only verbs pins memory\n";
  return fmt::format("{} (monitor: {})\n", heading, monitor_name(pins)) +
         line("hits", count_text(cache.hits)) + line("misses", breakdown<MissReason>(cache.misses)) +
         line("regions", fmt::format("{} now; {} registered, {} evicted, {} unmapped, {} failed",
                                     count_text(cache.regions), count_text(cache.registrations),
                                     count_text(cache.evictions), count_text(cache.invalidations),
                                     count_text(cache.failures))) +
         line("pinned",
              fmt::format("{}, budget {} (peak {}, queues {}, memlock {})", bytes_text(pins.pinned_bytes),
                          bytes_text(pins.budget_bytes), bytes_text(pins.peak_bytes),
                          bytes_text(pins.queue_bytes), bytes_text(pins.memlock_bytes)));
}

// Empty for a process that has moved no device memory.
std::string gpu_text(const GpuStats& stats, const Style& style) {
  bool used = false;
  std::vector<std::string> paths;
  for (const auto& path : gpu_paths) {
    used |= (stats.*path.member).get() != 0;
    paths.push_back(bytes_text(stats.*path.member) + " " + path.help);
  }
  std::vector<Row> rows{{"CACHE", "HITS", "MISSES", "FREED", "EVICTED", "ENTRIES", "HOLDS"}};
  for (const auto& [name, member] : gpu_caches) {
    const GpuCacheStats& cache = stats.*member;
    used |= cache.misses.get() != 0;
    Row& row = rows.emplace_back(Row{name});
    for (const auto& field : gpu_cache_fields) row.push_back(count_text(cache.*field.member));
    row.insert(row.end(), {count_text(cache.entries), bytes_text(cache.bytes)});
  }
  if (!used) return "";
  return "\n" + style.bold("GPU memory") + ": " + joined(paths) + "\n" + table_text("lrrrrrr", rows, style);
}

std::string links_text(const EndpointStats& endpoint, const Style& style) {
  std::vector<Row> rows{{"LINK", "SENT", "BYTES", "READS", "WRITES", "ATOMICS", "ZERO-COPY", "COPIED"}};
  for (size_t link = 0; link < link_kind_count; ++link) {
    const TrafficStats& traffic = endpoint.traffic[link];
    bool used = false;
    for (const auto& field : traffic_fields) used |= (traffic.*field.member).get() > 0;
    if (!used) continue;
    rows.push_back({name_of(static_cast<LinkKind>(link)), count_text(traffic.messages),
                    bytes_text(traffic.message_bytes.get() + traffic.rma_bytes.get()),
                    count_text(traffic.reads), count_text(traffic.writes), count_text(traffic.atomics),
                    bytes_text(traffic.zero_copy_bytes), bytes_text(traffic.copied_bytes)});
  }
  return rows.size() > 1 ? "\n" + table_text("lrrrrrrr", rows, style) : "";
}

std::string rails_text(const EndpointStats& endpoint, const Style& style) {
  std::vector<Row> rows{{"RAIL", "STATE", "BYTES", "BREAKS", "RESUMED"}};
  for (const RailStats& rail : listed_rails(endpoint)) {
    rows.push_back({printable(rail_name(rail)), rail_state(rail), bytes_text(rail.bytes),
                    count_text(rail.breaks), count_text(rail.resumptions)});
  }
  return rows.size() > 1 ? "\n" + table_text("llrrr", rows, style) : "";
}

Row pool_row(const char* name, const PoolStats& pool) {
  return {name, bytes_text(pool.in_use_bytes), bytes_text(pooled_bytes(pool)), bytes_text(pool.peak_bytes)};
}

std::string peers_text(const Snapshot& snapshot, const EndpointStats& endpoint, const Style& style) {
  std::vector<Row> rows{{"PEER", "UNEXPECTED", "PEAK", "REQUESTS", "WAITING FOR"}};
  uint64_t unlisted = total_requests(endpoint);
  for (const PeerStats& peer : listed_peers(endpoint)) {
    unlisted -= std::min(unlisted, peer.live_requests.get());
    std::vector<std::string> waits;
    if (waiting_for(peer) != WaitReason::nothing) {
      waits.push_back(fmt::format("{} ({})", name_of(waiting_for(peer)),
                                  duration_text(snapshot.ns_since(peer.waiting_since_ns))));
    }
    if (peer.starved.get() != 0) waits.emplace_back("(it waits for our credit)");
    rows.push_back({peer.address.text(), bytes_text(peer.unexpected_bytes),
                    bytes_text(peer.unexpected_peak_bytes), count_text(peer.live_requests),
                    waits.empty() ? "-" : joined(waits, " ")});
  }
  // While the list has room, what it leaves out can only be receives that name no peer.
  const uint64_t wildcards =
      std::min(unlisted, endpoint.live_requests[static_cast<size_t>(RequestKind::receive)].get());
  if (wildcards > 0 && listed_peers(endpoint).size() < std::size(endpoint.peer)) {
    rows.push_back({"any", "-", "-", count_text(wildcards), name_of(WaitReason::message)});
  }
  return rows.size() > 1 ? "\n" + table_text("lrrrl", rows, style) : "";
}

std::string endpoint_text(const Snapshot& snapshot, const EndpointStats& endpoint, const Style& style) {
  return style.bold("Endpoint " + endpoint.address.text()) + "\n" +
         line("peers", fmt::format("{} known, {} connected, {} failed", count_text(endpoint.peers),
                                   count_text(endpoint.connected_peers), count_text(endpoint.failed_peers))) +
         line("received", counted(endpoint.received_messages.get(), "message")) +
         line("unexpected",
              fmt::format("{} in {}, budget {} (peak {}, lent {})", bytes_text(endpoint.unexpected_bytes),
                          counted(endpoint.unexpected_messages.get(), "message"),
                          bytes_text(endpoint.unexpected_budget_bytes),
                          bytes_text(endpoint.unexpected_peak_bytes), bytes_text(endpoint.loaned_bytes))) +
         line("requests",
              fmt::format("{}, {} leaked", breakdown<RequestKind>(endpoint.live_requests, " live"),
                          count_text(endpoint.orphaned_requests))) +
         links_text(endpoint, style) + rails_text(endpoint, style) + "\n" +
         table_text("lrrr",
                    {{"POOL", "IN USE", "POOLED", "PEAK"},
                     pool_row("unexpected", endpoint.unexpected_pool),
                     pool_row("request", endpoint.request_pool)},
                    style) +
         peers_text(snapshot, endpoint, style);
}

std::string waits_text(const Snapshot& snapshot, const Style& style) {
  if (snapshot.waits.empty()) return {};
  std::string text = "\n" + style.bold("Waiting for") + "\n";
  for (const Wait& wait : snapshot.waits)
    text += line(duration_text(wait.waited_ns).c_str(), wait_text(snapshot, wait));
  return text;
}

std::string oldest_wait_text(const Snapshot& snapshot) {
  if (snapshot.waits.empty()) return "-";
  const Wait& wait = snapshot.waits.front();
  const size_t more = snapshot.waits.size() - 1;
  return fmt::format("{} ({}{})", wait_text(snapshot, wait), duration_text(wait.waited_ns),
                     more > 0 ? fmt::format(", and {} more", more) : "");
}

Row list_row(const Snapshot& snapshot) {
  uint64_t unexpected = 0;
  uint64_t requests = 0;
  for (const EndpointStats* endpoint : snapshot.endpoints()) {
    unexpected += endpoint->unexpected_bytes.get();
    requests += total_requests(*endpoint);
  }
  const Finding gravest = diagnose(snapshot).front();
  return {snapshot.rank ? std::to_string(*snapshot.rank) : "-",
          std::to_string(snapshot.pid),
          snapshot.command,
          bytes_text(snapshot.pins().pinned_bytes),
          count_text(snapshot.cache().hits),
          count_text(total_misses(snapshot.cache())),
          bytes_text(unexpected),
          count_text(requests),
          gravest.severity == Severity::ok ? "-" : gravest.topic,
          oldest_wait_text(snapshot)};
}

// Of the processes of one job, or of one user's that are in none.
std::string job_text(std::span<const Snapshot> snapshots, const Style& style) {
  const Snapshot& first = snapshots.front();
  std::vector<Row> rows{{"RANK", "PID", "COMMAND", "PINNED", "HITS", "MISSES", "UNEXPECTED", "REQUESTS",
                         "FINDING", "WAITING FOR"}};
  Findings cycles;
  std::set<std::vector<pid_t>> seen;
  for (const Snapshot& snapshot : snapshots) {
    rows.push_back(list_row(snapshot));
    if (snapshot.cycle && seen.insert(snapshot.cycle->pids).second) cycles.push_back(snapshot.cycle->finding);
  }
  return style.bold(printable((first.job.empty() ? "Processes" : "Job " + first.job) + " of " + first.user)) +
         "\n" + table_text("rrlrrrrrll", rows, style) + "\n" +
         (cycles.empty() ? "" : findings_text(cycles, style) + "\n");
}

}  // namespace

std::string process_text(const Snapshot& snapshot, const Style& style) {
  std::string text = style.bold(fmt::format("Process {} ({}) on {}", snapshot.pid,
                                            printable(snapshot.command), printable(snapshot.host)));
  if (snapshot.rank) text += fmt::format(", rank {} of job {}", *snapshot.rank, printable(snapshot.job));
  text += fmt::format(", {} resident\n\n", bytes_text(snapshot.resident_bytes));
  text += cache_text(snapshot, style) + gpu_text(snapshot.segment->gpu, style);
  for (const EndpointStats* endpoint : snapshot.endpoints()) {
    text += "\n" + endpoint_text(snapshot, *endpoint, style);
  }
  text += waits_text(snapshot, style);
  return text + "\n" + style.bold("Findings") + "\n" + findings_text(diagnose(snapshot), style);
}

std::string process_list_text(std::span<const Snapshot> snapshots, const Style& style) {
  if (snapshots.empty()) return "None of your processes on this node is using Pinion.\n";
  std::string text;
  for (auto first = snapshots.begin(); first != snapshots.end();) {
    const auto end = std::find_if(first, snapshots.end(), [&first](const Snapshot& each) {
      return each.uid != first->uid || each.job != first->job;
    });
    text += job_text({std::exchange(first, end), end}, style);
  }
  return text + "`pinion stat PID` explains one of them.\n";
}

}  // namespace pinion
