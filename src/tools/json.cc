#include "tools/json.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "tools/check/verdict.h"
#include "tools/doctor_report.h"
#include "tools/job/waits.h"
#include "tools/stat_gauges.h"
#include "tools/stat_rails.h"
#include "tools/stat_report.h"
#include "tools/trace_report.h"

namespace pinion {
namespace {

using Json = nlohmann::ordered_json;

// Raised only when a field is removed or changes its meaning.
constexpr int schema_version = 1;

std::string dump(const Json& json) { return json.dump(-1, ' ', true, Json::error_handler_t::replace); }

// Null stands for "unlimited", which as a number would not survive most JSON readers.
Json level_json(uint64_t value) { return value == UINT64_MAX ? Json() : Json(value); }

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

double seconds(uint64_t ns) { return static_cast<double>(ns) / 1e9; }

template <class T, size_t Count>
Json fields_json(const std::array<StatField<T>, Count>& fields, const T& stats, Json json = Json::object()) {
  for (const auto& field : fields) json[field.name] = level_json((stats.*field.member).get());
  return json;
}

template <class Enum, class Counters, class Read>
Json by_name(const Counters& counters, Read read) {
  Json json = Json::object();
  for (size_t index = 0; index < std::size(counters); ++index) {
    json[name_of(static_cast<Enum>(index))] = std::invoke(read, counters[index]);
  }
  return json;
}

template <class Items, class Convert>
Json array_json(const Items& items, Convert convert) {
  Json json = Json::array();
  for (const auto& item : items) json.push_back(convert(item));
  return json;
}

Json findings_json(const Findings& findings) {
  return array_json(findings, [](const Finding& finding) -> Json {
    return {{"severity", name_of(finding.severity)},
            {"topic", finding.topic},
            {"text", finding.text},
            {"cure", text_or_null(finding.cure)}};
  });
}

Json links_json(const EndpointStats& endpoint) {
  return by_name<LinkKind>(endpoint.traffic,
                           [](const TrafficStats& traffic) { return fields_json(traffic_fields, traffic); });
}

Json pool_json(const PoolStats& pool) {
  return {{"in_use_bytes", pool.in_use_bytes.get()},
          {"pooled_bytes", pooled_bytes(pool)},
          {"peak_bytes", pool.peak_bytes.get()}};
}

Json peer_json(const Snapshot& snapshot, const PeerStats& peer) {
  Json json = fields_json(peer_gauges, peer, {{"address", peer.address.text()}});
  const bool waiting = waiting_for(peer) != WaitReason::nothing;
  json["waiting_for"] = name_of(waiting_for(peer));
  json["waiting_seconds"] = waiting ? seconds(snapshot.ns_since(peer.waiting_since_ns)) : 0;
  return json;
}

Json endpoint_json(const Snapshot& snapshot, const EndpointStats& endpoint) {
  Json json = fields_json(endpoint_gauges, endpoint, {{"address", endpoint.address.text()}});
  json["received_messages"] = endpoint.received_messages.get();
  json["unpolled_seconds"] = seconds(snapshot.ns_since(endpoint.polled_ns));
  json["live_requests"] = by_name<RequestKind>(endpoint.live_requests, &Stat::get);
  json["pools"] = {{"unexpected", pool_json(endpoint.unexpected_pool)},
                   {"request", pool_json(endpoint.request_pool)}};
  json["links"] = links_json(endpoint);
  json["rails"] = array_json(listed_rails(endpoint), [](const RailStats& rail) {
    return fields_json(rail_counters, rail, {{"name", rail_name(rail)}, {"state", rail_state(rail)}});
  });
  json["peers"] =
      array_json(listed_peers(endpoint), [&](const PeerStats& peer) { return peer_json(snapshot, peer); });
  return json;
}

Json gpu_json(const GpuStats& stats) {
  Json json{{"bytes", fields_json(gpu_paths, stats)}};
  for (const auto& [name, cache] : gpu_caches) {
    json[std::string(name) + "_cache"] =
        fields_json(gpu_cache_gauges, stats.*cache, fields_json(gpu_cache_fields, stats.*cache));
  }
  return json;
}

template <class T>
Json optional_json(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// Tags are text, since 64 bits would not survive most JSON readers.
Json wait_json(const Snapshot& snapshot, const Wait& wait) {
  return {{"waiting_for", name_of(wait.reason)},
          {"seconds", seconds(wait.waited_ns)},
          {"peer", wait.peer ? Json(wait.peer->text()) : Json()},
          {"peer_pid", optional_json(wait.peer_pid)},
          {"peer_rank", optional_json(wait.peer_rank)},
          {"tag", wait.tag ? Json(fmt::format("{:#x}", wait.tag->bits)) : Json()},
          {"ignore", wait.tag ? Json(fmt::format("{:#x}", wait.tag->ignore)) : Json()},
          {"mpi_tag", optional_json(mpi_tag(snapshot, wait))}};
}

Json process_json(const Snapshot& snapshot) {
  const PinStats& pins = snapshot.pins();
  Json cache = fields_json(cache_fields, snapshot.cache(), {{"monitor", monitor_name(pins)}});
  cache["regions"] = snapshot.cache().regions.get();
  cache["misses"] = by_name<MissReason>(snapshot.cache().misses, &Stat::get);
  Json pinning = fields_json(pin_gauges, pins);
  pinning["last_failure"] = name_of(static_cast<PinFailure>(pins.last_failure.get()));
  pinning["last_wanted_bytes"] = pins.last_wanted_bytes.get();
  const auto convert = [&](const EndpointStats* endpoint) { return endpoint_json(snapshot, *endpoint); };
  return {{"host", snapshot.host},
          {"pid", snapshot.pid},
          {"command", snapshot.command},
          {"user", snapshot.user},
          {"job", text_or_null(snapshot.job)},
          {"rank", optional_json(snapshot.rank)},
          {"waits", array_json(snapshot.waits, [&](const Wait& wait) { return wait_json(snapshot, wait); })},
          {"cycle", snapshot.cycle ? Json(snapshot.cycle->pids) : Json()},
          {"stopped", snapshot.stopped},
          {"resident_bytes", snapshot.resident_bytes},
          {"cache", cache},
          {"pinning", pinning},
          {"gpu", gpu_json(snapshot.segment->gpu)},
          {"links", links_json(snapshot.totals())},
          {"endpoints", array_json(snapshot.endpoints(), convert)},
          {"findings", findings_json(diagnose(snapshot))}};
}

Json lookups_json(const Lookups& lookups, Json json = Json::object()) {
  json["hits"] = lookups.hits;
  json["misses"] = by_name<MissReason>(lookups.misses, std::identity{});
  return json;
}

Json buffer_json(const BufferHistory& buffer) {
  return lookups_json(buffer.lookups,
                      {{"address", fmt::format("{:#x}", buffer.address)}, {"bytes", buffer.length}});
}

template <class Enum, class Value, class Convert = std::identity>
Json map_json(const std::map<Enum, Value>& entries, Convert convert = {}) {
  Json json = Json::object();
  for (const auto& [key, value] : entries) json[name_of(key)] = std::invoke(convert, value);
  return json;
}

Json requests_json(const RequestHistory& history) {
  return {{"done", history.done},
          {"failed", history.failed},
          {"cancelled", history.cancelled},
          {"unfinished", map_json(history.unfinished)},
          {"longest_seconds", seconds(history.longest_ns)}};
}

Json member_json(const check::Member& member) {
  const auto rail_json = [](const check::Rail& rail) -> Json {
    return {{"device", rail.name},
            {"interface", rail.interface},
            {"bits_per_second", rail.bits_per_second},
            {"software", rail.software}};
  };
  return {{"rank", member.rank},
          {"host", member.host},
          {"rails", array_json(member.rails, rail_json)},
          {"lost", member.lost}};
}

Json test_json(const check::Run& run, const check::Test& test, bool slow) {
  const auto measured = [&test](auto value) { return test.passed() ? Json(value) : Json(); };
  const auto side_json = [&](const check::Side& side) -> Json {
    return {{"rank", run.members[side.member].rank},
            {"device", side.rail ? Json(side.rail->name) : Json()},
            {"fault", side.outcome.fault != check::Fault::none ? Json(name_of(side.outcome.fault)) : Json()},
            {"detail", side.outcome.detail},
            {"sent_bytes_per_second", measured(side.outcome.bytes_per_second)}};
  };
  const auto point_json = [](const check::CurvePoint& point) -> Json {
    return {{"bytes", point.bytes},
            {"latency_seconds", seconds(point.latency_ns)},
            {"bytes_per_second", point.bytes_per_second}};
  };
  const char* result = test.state != check::Test::State::done ? "left_out"
                       : test.failed()                        ? "failed"
                       : slow                                 ? "slow"
                                                              : "passed";
  return {{"path", enum_name(test.path.kind, {"local", "rail", "all_rails"})},
          {"rail", test.path.kind == check::Path::Kind::rail ? Json(test.path.rail) : Json()},
          {"result", result},
          {"sides", array_json(test.sides, side_json)},
          {"latency_seconds", measured(seconds(test.sides[0].outcome.latency_ns))},
          {"curve", array_json(test.sides[0].outcome.curve, point_json)}};
}

std::string report_line(const Json& fields) {
  Json json{{"schema", schema_version}};
  json.update(fields);
  return dump(json) + "\n";
}

}  // namespace

std::string check_json(const check::Run& run, const check::Verdict& verdict) {
  const auto culprit_json = [](const check::Culprit& culprit) -> Json {
    return {{"host", culprit.host}, {"device", text_or_null(culprit.device)}, {"topic", culprit.topic}};
  };
  const auto convert = [&](const check::Test& test) {
    return test_json(run, test, verdict.slow.contains(static_cast<size_t>(&test - run.tests.data())));
  };
  return report_line({{"version", PACKAGE_VERSION},
                      {"passed", verdict.passed()},
                      {"seconds", seconds(run.elapsed_ns)},
                      {"expected_processes", run.expected},
                      {"pairs", run.pairs},
                      {"possible_pairs", run.possible_pairs()},
                      {"culprits", array_json(verdict.culprits, culprit_json)},
                      {"findings", findings_json(verdict.findings)},
                      {"processes", array_json(run.members, member_json)},
                      {"tests", array_json(run.tests, convert)}});
}

std::string doctor_json(const DoctorReport& report) {
  return report_line({{"version", PACKAGE_VERSION},
                      {"host", report.host},
                      {"launcher", text_or_null(report.launcher)},
                      {"healthy", report.count(Severity::problem) == 0},
                      {"scope", report.ports.empty() ? "one_node" : "verbs"},
                      {"ports", report.ports},
                      {"memlock",
                       {{"soft_bytes", level_json(report.memlock.soft_bytes)},
                        {"hard_bytes", level_json(report.memlock.hard_bytes)},
                        {"exempt", report.memlock.exempt}}},
                      {"findings", findings_json(report.findings)}});
}

std::string stat_json(std::span<const Snapshot> snapshots) {
  return report_line({{"processes", array_json(snapshots, process_json)}});
}

std::string trace_json(const TraceFile& trace, const TraceReport& report) {
  return report_line({{"file", trace.path},
                      {"format", trace.header.version},
                      {"host", trace.host},
                      {"pid", trace.header.pid},
                      {"start_unix_seconds", seconds(trace.header.start_unix_ns)},
                      {"seconds", seconds(report.duration_ns)},
                      {"finished", trace.header.finished != 0},
                      {"records",
                       {{"read", trace.records.size()},
                        {"overwritten", trace.overwritten},
                        {"half_written", trace.half_written},
                        {"cut_off", trace.cut_off}}},
                      {"events", map_json(report.events)},
                      {"cache", lookups_json(report.lookups)},
                      {"buffers", array_json(report.buffers, buffer_json)},
                      {"pin_failures", map_json(report.pin_failures, &PinFailures::count)},
                      {"requests", map_json(report.requests, requests_json)},
                      {"findings", findings_json(report.findings)}});
}

std::string json_string(const std::string& text) { return dump(text); }

std::string valid_utf8(const std::string& text) { return Json::parse(dump(text)).get<std::string>(); }

}  // namespace pinion
