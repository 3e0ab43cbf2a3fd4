// The report of `pinion stat` in Prometheus's text exposition format.
#include <fmt/core.h>

#include <map>
#include <set>

#include "tools/json.h"
#include "tools/stat_gauges.h"
#include "tools/stat_rails.h"
#include "tools/stat_report.h"
#include "tools/text.h"

namespace pinion {
namespace {

// The format allows control characters, but the output may go to a terminal, and other users chose the names.
std::string label(const char* name, const std::string& value) {
  return fmt::format("{}={}", name, double_quoted(valid_utf8(printable(value))));
}

std::string with(const std::string& labels, const char* name, const std::string& value) {
  return labels + "," + label(name, value);
}

// The format wants all samples of a metric together, under one heading.
class Exposition {
 public:
  void gauge(const std::string& name, const char* help, const std::string& labels, uint64_t value) {
    add(name, "gauge", help, labels, value == UINT64_MAX ? "+Inf" : std::to_string(value));
  }
  void seconds(const std::string& name, const char* help, const std::string& labels, uint64_t ns) {
    add(name + "_seconds", "gauge", help, labels, fmt::format("{:.3f}", static_cast<double>(ns) / 1e9));
  }
  void counter(const std::string& name, const char* help, const std::string& labels, const Stat& value) {
    add(name + "_total", "counter", help, labels, std::to_string(value.get()));
  }
  void gauges(const std::string& prefix, const auto& fields, const std::string& labels, const auto& stats) {
    for (const auto& field : fields)
      gauge(prefix + field.name, field.help, labels, (stats.*field.member).get());
  }
  void counters(const std::string& prefix, const auto& fields, const std::string& labels, const auto& stats) {
    for (const auto& field : fields) counter(prefix + field.name, field.help, labels, stats.*field.member);
  }

  [[nodiscard]] std::string text() const {
    std::string all;
    for (const auto& [name, lines] : metrics_) all += lines;
    return all;
  }

 private:
  void add(const std::string& name, const char* type, const char* help, const std::string& labels,
           const std::string& value) {
    // One process that lists a peer twice must not make the collector refuse everybody's figures.
    if (!series_.insert(name + labels).second) return;
    std::string& lines = metrics_[name];
    if (lines.empty())
      lines = fmt::format("# HELP pinion_{0} {1}.\n# TYPE pinion_{0} {2}\n", name, help, type);
    lines += fmt::format("pinion_{}{{{}}} {}\n", name, labels, value);
  }

  std::map<std::string, std::string> metrics_;
  std::set<std::string> series_;
};

void add_pool(Exposition& out, const std::string& labels, const PoolStats& pool) {
  out.gauge("pool_in_use_bytes", "Pool memory in use", labels, pool.in_use_bytes.get());
  out.gauge("pool_pooled_bytes", "Pool memory kept for reuse", labels, pooled_bytes(pool));
  out.gauge("pool_peak_bytes", "The most memory that the pool has held", labels, pool.peak_bytes.get());
}

void add_rails(Exposition& out, const std::string& labels, const EndpointStats& endpoint) {
  for (const RailStats& rail : listed_rails(endpoint)) {
    const std::string of_rail =
        with(with(labels, "rail", std::to_string(&rail - endpoint.rail)), "port", rail_name(rail));
    out.gauge("rail_state", "1 for the state that the rail is in", with(of_rail, "state", rail_state(rail)),
              1);
    out.counters("rail_", rail_counters, of_rail, rail);
  }
}

void add_endpoint(Exposition& out, const Snapshot& snapshot, const std::string& labels,
                  const EndpointStats& endpoint) {
  out.gauges("", endpoint_gauges, labels, endpoint);
  out.seconds("unpolled", "Time since the endpoint was polled", labels,
              snapshot.ns_since(endpoint.polled_ns));
  add_rails(out, labels, endpoint);
  add_pool(out, with(labels, "pool", "unexpected"), endpoint.unexpected_pool);
  add_pool(out, with(labels, "pool", "request"), endpoint.request_pool);
  for (size_t kind = 0; kind < request_kind_count; ++kind) {
    out.gauge("live_requests", "Unfinished requests",
              with(labels, "kind", name_of(static_cast<RequestKind>(kind))),
              endpoint.live_requests[kind].get());
  }
  for (const PeerStats& peer : listed_peers(endpoint)) {
    const std::string of_peer = with(labels, "peer", peer.address.text());
    out.gauges("peer_", peer_gauges, of_peer, peer);
    if (waiting_for(peer) == WaitReason::nothing) continue;
    out.seconds("peer_wait", "The age of the oldest wait on the peer",
                with(of_peer, "reason", name_of(waiting_for(peer))),
                snapshot.ns_since(peer.waiting_since_ns));
  }
}

void add_gpu(Exposition& out, const std::string& labels, const GpuStats& stats) {
  for (const auto& path : gpu_paths)
    out.counter("gpu_bytes", "Bytes of device memory moved", with(labels, "path", path.name),
                stats.*path.member);
  for (const auto& [name, cache] : gpu_caches) {
    const std::string of_cache = with(labels, "cache", name);
    out.gauges("gpu_cache_", gpu_cache_gauges, of_cache, stats.*cache);
    out.counters("gpu_cache_", gpu_cache_fields, of_cache, stats.*cache);
  }
}

void add_process(Exposition& out, const Snapshot& snapshot) {
  const std::string labels = with(label("host", snapshot.host), "pid", std::to_string(snapshot.pid));
  out.gauge("process_info", "1 for each process that uses Pinion",
            with(with(labels, "command", snapshot.command), "monitor", monitor_name(snapshot.pins())), 1);
  out.gauge("process_owner_info", "1 for each process, with its user, job and rank",
            joined({labels, label("user", snapshot.user), label("job_id", snapshot.job),
                    label("rank", snapshot.rank ? std::to_string(*snapshot.rank) : "")},
                   ","),
            1);
  out.gauge("process_in_cycle", "1 while the process waits in a cycle of processes on its node", labels,
            snapshot.cycle ? 1 : 0);
  out.gauges("", pin_gauges, labels, snapshot.pins());
  add_gpu(out, labels, snapshot.segment->gpu);

  const CacheStats& cache = snapshot.cache();
  out.gauge("cache_regions", "Regions registered now", labels, cache.regions.get());
  out.counters("cache_", cache_fields, labels, cache);
  for (size_t reason = 0; reason < miss_reason_count; ++reason) {
    out.counter("cache_misses", "Lookups that had to register",
                with(labels, "reason", name_of(static_cast<MissReason>(reason))), cache.misses[reason]);
  }

  out.counter("received_messages", "Messages received", labels, snapshot.totals().received_messages);
  for (size_t link = 0; link < link_kind_count; ++link) {
    out.counters("link_", traffic_fields, with(labels, "link", name_of(static_cast<LinkKind>(link))),
                 snapshot.totals().traffic[link]);
  }
  for (const EndpointStats* endpoint : snapshot.endpoints()) {
    // Accepted connections can share an address, and Prometheus refuses duplicate series.
    const auto* slot = reinterpret_cast<const decltype(StatsSegment::endpoints)::Slot*>(endpoint);
    const std::string number = std::to_string(slot - snapshot.segment->endpoints.slots.data());
    add_endpoint(out, snapshot, with(with(labels, "endpoint", endpoint->address.text()), "slot", number),
                 *endpoint);
  }
}

}  // namespace

std::string prometheus_text(std::span<const Snapshot> snapshots) {
  Exposition out;
  for (const Snapshot& snapshot : snapshots) add_process(out, snapshot);
  return out.text();
}

}  // namespace pinion
