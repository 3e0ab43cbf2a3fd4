// `pinion stat` on live, stopped, foreign and missing processes.
#include <sys/mman.h>
#include <sys/stat.h>

#include <thread>

#include "api/harness/rank.h"
#include "base/os/system.h"
#include "command.h"
#include "observe/stats_segment.h"
#include "tools/files.h"
#include "tools/stat_report.h"

namespace pinion::test {
namespace {

void use_pinion() {
  static const StatsSlot<CacheStats> cache;
  cache->hits.add(12345);
}

TEST(Stat, ShowsAndListsAStoppedProcess) {
  const Subject subject(use_pinion);
  subject.stop();
  EXPECT_TRUE(
      says(stat_of(subject.pid()), {"12,345", "The process is stopped", "kill -CONT " + subject.id()}));
  EXPECT_TRUE(says(run_pinion({"stat"}).out, {" " + subject.id() + "  tools_test", "stopped"}));
  EXPECT_TRUE(field_of(read_text("/proc/" + subject.id() + "/status"), "State").starts_with('T'));
}

TEST(Stat, WatchRefreshesUntilTheProcessEnds) {
  Subject subject(use_pinion);
  Command watch({"stat", subject.id(), "--watch", "--interval", "0.02", "--json"});
  const auto deadline = Clock::now() + 60s;
  while (split(watch.out_so_far(), '\n').size() < 3 && Clock::now() < deadline)
    std::this_thread::sleep_for(10ms);
  subject.kill();
  const Result run = watch.wait();
  EXPECT_EQ(run.status, 0);
  EXPECT_GE(split(run.out, '\n').size(), 3);
  EXPECT_TRUE(says(run.err, {"has ended"}));
}

TEST(Stat, AWrongProcessGetsOneLineThatNamesTheCause) {
  EXPECT_TRUE(refused(run_pinion({"stat", "2147483647"}), 3, "there is no process 2147483647"));
  EXPECT_TRUE(refused(run_pinion({"stat", "2147483647", "--watch"}), 3, "there is no process"));
  const Subject idle([] {});
  EXPECT_TRUE(refused(run_pinion({"stat", idle.id()}), 3, "is not using Pinion"));
}

TEST(Stat, AnotherLayoutIsRefused) {
  const Subject subject([] {
    const std::array<uint64_t, 2> start{stats_magic, stats_version + 1};
    ASSERT_EQ(write(memfd_create(stats_segment_name, 0), &start, sizeof start), sizeof start);
  });
  EXPECT_TRUE(refused(run_pinion({"stat", subject.id()}), 3, "another version of Pinion"));
}

TEST(Stat, SaysWhatAStalledEndpointWaitsFor) {
  run_ranks([](Rank& r) {
    r.connect_all();
    Bytes bytes(mib);
    if (r.rank == 1) {
      r.hear(0);
      r.receive(0, bytes);
      return;
    }
    r.start_send(1, bytes);
    r.poll_for(1300ms);
    std::string report;
    r.poll_until([&] { return contains(report = stat_of(getpid()), "stall"); });
    EXPECT_TRUE(says(report, {"for a matching receive at", ":" + r.names[1].port() + " (process "}));
    r.tell(1);
    r.complete(bytes.data());
  });
}

TEST(Stat, ShowsNoWaitThatHasEndedSinceTheLastRefresh) {
  const Subject subject([] {
    static const StatsSlot<EndpointStats> endpoint;
    endpoint->listed_peers.set(1);
    endpoint->peer[0].live_requests.set(1);
    endpoint->peer[0].waiting_for.set(static_cast<uint64_t>(WaitReason::match));
    endpoint->peer[0].waiting_since_ns.set(1);
  });
  EXPECT_TRUE(omits(stat_of(subject.pid()), "match"));
}

TEST(Stat, SaysThatABusyProcessIsNotPolling) {
  run_ranks([](Rank& r) {
    r.connect_all();
    r.poll_for(200ms);
    std::this_thread::sleep_for(1100ms);
    EXPECT_TRUE(says(stat_of(getpid()), {"has not polled", "FI_PINION_PROGRESS=manual"}));
    r.barrier();
  });
}

TEST(Stat, AdvisesNoProgressThreadForAnEndpointWithoutPeers) {
  const Snapshot snapshot{.taken_ns = 100 * second_ns};
  auto& table = snapshot.segment->endpoints;
  const auto findings = [&] { return findings_text(diagnose(snapshot), {}); };
  table.states[0] = SlotState::live;
  table.slots[0].stats.polled_ns.set(second_ns);
  EXPECT_TRUE(says(findings(), {"has not polled", "No peer has connected"}));
  EXPECT_TRUE(omits(findings(), "PROGRESS"));
  // As under Open MPI, which polls its endpoint for messages and not the one for windows.
  table.states[1] = SlotState::live;
  table.slots[1].stats.polled_ns.set(snapshot.taken_ns);
  EXPECT_TRUE(omits(findings(), "polling"));
  table.slots[0].stats.connected_peers.set(1);
  EXPECT_TRUE(says(findings(), {"FI_PINION_PROGRESS=manual"}));
}

TEST(Stat, NobodyCanTruncateTheCounters) {
  const Subject subject(use_pinion);
  const std::string directory = "/proc/" + subject.id() + "/fd/";
  int refusals = 0;
  for (const std::string& number : list_directory(directory)) {
    if (contains(read_link(directory + number), stats_segment_name))
      refusals += truncate((directory + number).c_str(), 0) != 0 ? 1 : 0;
  }
  EXPECT_EQ(refusals, 1);
  EXPECT_TRUE(says(stat_of(subject.pid()), {"12,345"}));
}

TEST(Stat, TheSummaryIsPrintedAtCloseOnRequest) {
  const auto send_three = [](Rank& r) {
    Bytes bytes(10);
    for (int i = 0; i < 3; ++i) r.rank == 0 ? r.send(1, bytes) : void(r.receive(0, bytes));
  };
  const std::string link = over_verbs() ? "verbs" : "local";
  const Outcome asked = run_ranks({.job = {.settings = {{"FI_PINION_STATS", "yes"}}}}, send_three);
  EXPECT_TRUE(says(asked.output.at(0), {"link=" + link + " messages=3 message_bytes=30 ", "record=pool"}));
  EXPECT_TRUE(says(asked.output.at(1), {"received_messages=3 ", "live_requests=0 leaked_requests=0"}));
  EXPECT_TRUE(omits(run_ranks(send_three).output.at(0), "pinion-stats"));
}

}  // namespace
}  // namespace pinion::test
