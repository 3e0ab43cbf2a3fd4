// The output that programs read: JSON, the timeline and Prometheus's format.
#include <sys/prctl.h>

#include <nlohmann/json.hpp>
#include <set>

#include "api/harness/process.h"
#include "command.h"
#include "tools/files.h"
#include "tools/json.h"
#include "tools/stat_report.h"
#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

using Json = nlohmann::json;

constexpr const char* fixture = PINION_SOURCE_DIR "/test/tools/version-1.trace";
constexpr const char* awkward = "a\"b\\c\nd}\xff";
constexpr const char* awkward_as_utf8 = "a\"b\\c\nd}\xef\xbf\xbd";

void count_a_few_things() {
  prctl(PR_SET_NAME, awkward);
  static const StatsSlot<CacheStats> cache;
  static const std::array<StatsSlot<EndpointStats>, 2> endpoints;
  StatsSlot<CacheStats>()->hits.add(40);
  cache->hits.add(2);
  cache->misses[static_cast<size_t>(MissReason::evicted)].add(3);
  pin_stats().memlock_bytes.set(UINT64_MAX);
  for (const auto& endpoint : endpoints) {
    endpoint->traffic[static_cast<size_t>(LinkKind::local)].messages.add(5);
    endpoint->peer[0].address = {.ip = {127, 0, 0, 1}, .port = 9, .family = AF_INET};
    endpoint->peer[0].unexpected_bytes.set(77);
    endpoint->unexpected_bytes.set(77);
    endpoint->unexpected_budget_bytes.set(1 << 20);
    endpoint->listed_peers.set(1);
  }
}

TEST(Json, StatHasTheCountersAndKeepsNamesAsText) {
  const Subject subject(count_a_few_things);
  const Json process = Json::parse(run_pinion({"stat", subject.id(), "--json"}).out)["processes"].at(0);
  EXPECT_EQ(process["pid"], subject.pid());
  EXPECT_EQ(process["command"], awkward_as_utf8);
  EXPECT_EQ(process["cache"]["hits"], 42);
  EXPECT_EQ(process["cache"]["misses"]["evicted"], 3);
  EXPECT_TRUE(process["pinning"]["memlock_bytes"].is_null());
  EXPECT_EQ(process["links"]["local"]["messages"], 10);
  EXPECT_EQ(process["endpoints"].at(1)["peers"].at(0)["unexpected_bytes"], 77);
  EXPECT_EQ(process["findings"].at(0)["topic"], "memory");
}

TEST(Rails, AreInEveryReportAndTheirNamesStayText) {
  const Subject subject([] {
    static const StatsSlot<EndpointStats> endpoint;
    std::string_view("mlx5_0:1").copy(endpoint->rail[0].name.data(), 8);
    endpoint->rail[0].state.set(static_cast<uint64_t>(RailState::broken));
    endpoint->rail[0].bytes.add(4096);
    endpoint->rail[0].breaks.add(3);
    endpoint->rail[1].name.fill('"');
    endpoint->rail[1].state.set(99);
  });
  const Json rails =
      Json::parse(run_pinion({"stat", subject.id(), "--json"}).out)["processes"][0]["endpoints"][0]["rails"];
  ASSERT_EQ(rails.size(), 2U);
  EXPECT_EQ(rails[0].dump(),
            R"({"breaks":3,"bytes":4096,"name":"mlx5_0:1","resumptions":0,"state":"broken"})");
  EXPECT_EQ(rails[1]["name"], std::string(RailStats{}.name.size(), '"'));
  EXPECT_EQ(rails[1]["state"], "unknown");
  EXPECT_TRUE(says(run_pinion({"stat", subject.id()}).out, {"RAIL", "mlx5_0:1", "broken", "4 KiB"}));
  const std::string metrics = run_pinion({"stat", subject.id(), "--prometheus"}).out;
  EXPECT_PRED2(contains, metrics, R"(rail="0",port="mlx5_0:1",state="broken"} 1)");
  EXPECT_PRED2(contains, metrics, R"(rail="0",port="mlx5_0:1"} 3)");
  EXPECT_PRED2(contains, metrics, R"(rail="1",port="\"\")");
}

TEST(Json, TraceKeepsItsPathAsText) {
  const Scratch scratch;
  const Json report =
      Json::parse(run_pinion({"trace", "--json", scratch.write(awkward, contents_of(fixture))}).out);
  EXPECT_EQ(report["file"], scratch.path(awkward_as_utf8));
  EXPECT_EQ(report["finished"], true);
  EXPECT_EQ(report["buffers"].at(0)["misses"]["unmapped"], 19);
}

TEST(Json, DoctorGivesEachProblemWithItsCure) {
  const Result run = run_pinion({"doctor", "--json"}, {{{"FI_PINION_CACHE_MAX_SIZE", awkward}}});
  EXPECT_EQ(run.status, 1);
  const Json report = Json::parse(run.out);
  EXPECT_EQ(report["healthy"], false);
  const Json& finding = report["findings"].at(0);
  EXPECT_EQ(finding["severity"], "problem");
  EXPECT_TRUE(says(finding["text"], {awkward_as_utf8}));
  EXPECT_TRUE(finding["cure"].is_string());
}

TEST(Json, TheTimelineClosesEverySliceThatItOpens) {
  const Scratch scratch;
  ASSERT_EQ(run_pinion({"trace", fixture, "--perfetto", scratch.path("out.json")}).status, 0);
  const Json timeline = Json::parse(contents_of(scratch.path("out.json")));
  std::map<std::string, std::string> open;
  std::set<std::string> names;
  for (const Json& event : timeline["traceEvents"]) {
    names.insert(event["name"].get<std::string>());
    if (event["ph"] == "b") {
      EXPECT_TRUE(open.emplace(event["id2"].dump(), event["name"]).second) << event;
    } else if (event["ph"] == "e") {
      EXPECT_EQ(open[event["id2"].dump()], event["name"].get<std::string>());
      open.erase(event["id2"].dump());
    }
  }
  EXPECT_TRUE(open.empty());
  for (const char* name : {"miss unmapped", "registered", "send done"})
    EXPECT_TRUE(names.contains(name)) << name;
}

TEST(Prometheus, SamplesAreGroupedTypedAndDistinct) {
  const Subject first(count_a_few_things);
  const Subject second(count_a_few_things);
  const std::string text = run_pinion({"stat", "--prometheus"}).out;
  std::string metric;
  std::set<std::string> seen;
  for (const std::string& line : split(text, '\n')) {
    if (line.starts_with("# HELP ")) continue;
    if (line.starts_with("# TYPE ")) {
      metric = split(line, ' ').at(2);
      EXPECT_TRUE(seen.insert(metric).second) << line;
      EXPECT_EQ(metric.ends_with("_total"), line.ends_with(" counter")) << line;
    } else {
      EXPECT_TRUE(line.starts_with(metric + "{")) << line;
      EXPECT_TRUE(seen.insert(line.substr(0, line.rfind(' '))).second) << line;
    }
  }
  for (const Subject* subject : {&first, &second}) {
    const std::string pid = "pid=\"" + subject->id() + "\"";
    EXPECT_TRUE(says(text, {pid + "} 42\n", pid + ",reason=\"evicted\"} 3\n", pid + "} +Inf\n"}));
  }
}

TEST(Formats, AHostNameStaysText) {
  const Snapshot snapshot{.pid = 1, .host = awkward, .command = "job"};
  EXPECT_EQ(Json::parse(stat_json({&snapshot, 1}))["processes"].at(0)["host"], awkward_as_utf8);
  EXPECT_TRUE(says(prometheus_text({&snapshot, 1}),
                   {"pinion_pinned_bytes{host=\"a\\\"b\\\\c?d}\xef\xbf\xbd\",pid=\"1\"} 0\n"}));
  EXPECT_TRUE(says(process_text(snapshot, {}), {"on a\"b\\c?d}"}));
}

}  // namespace
}  // namespace pinion::test
