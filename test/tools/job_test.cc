// `pinion stat` on jobs: ranks, waits and cycles, and the processes of other users.
#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <random>
#include <set>

#include "api/harness/rank.h"
#include "base/os/system.h"
#include "command.h"
#include "tools/files.h"
#include "tools/job/waits.h"
#include "tools/json.h"
#include "tools/stat_report.h"

namespace pinion::test {
namespace {

constexpr uid_t nobody = 65534;

Address address_of_rank(uint16_t rank) {
  return {.ip = {192, 0, 2, 1}, .port = static_cast<uint16_t>(5000 + rank), .family = AF_INET};
}

// Rank N polls, and has long waited for a message with tag N from `awaited[N]`.
std::vector<Snapshot> waiting_ranks(const std::vector<uint16_t>& awaited) {
  std::vector<Snapshot> snapshots;
  const auto ranks = static_cast<uint16_t>(awaited.size());
  for (uint16_t rank = 0; rank < ranks; ++rank) {
    Snapshot snapshot{.pid = 100 + rank, .job = "7", .rank = rank, .taken_ns = 100 * second_ns};
    snapshot.segment->endpoints.states[0] = SlotState::live;
    EndpointStats& endpoint = snapshot.segment->endpoints.slots[0].stats;
    endpoint.address = address_of_rank(rank);
    endpoint.polled_ns.set(snapshot.taken_ns);
    endpoint.listed_peers.set(1);
    PeerStats& peer = endpoint.peer[0];
    peer.address = address_of_rank(awaited[rank]);
    peer.waiting_for.set(static_cast<uint64_t>(WaitReason::message));
    peer.waiting_since_ns.set(second_ns);
    peer.waiting_tagged.set(1);
    peer.waiting_tag.set(uint64_t{3} << 34 | rank);
    snapshots.push_back(std::move(snapshot));
  }
  return snapshots;
}

TEST(Job, ACycleHoldsOnlyThoseThatAreInIt) {
  std::vector<Snapshot> snapshots = waiting_ranks({1, 2, 3, 1, 9});
  relate(snapshots);
  EXPECT_FALSE(snapshots[0].cycle);
  EXPECT_EQ(snapshots[3].cycle.value().pids, (std::vector{101, 102, 103}));
  const std::string text = process_list_text(snapshots, {});
  EXPECT_TRUE(
      says(text, {"Job 7 of", "rank 3 waits for a message from rank 1 with tag 3.", "from 192.0.2.1:5009"}));
  EXPECT_EQ(text.find("These wait"), text.rfind("These wait"));
  EXPECT_TRUE(
      says(stat_json(snapshots), {R"("peer_rank":2,"tag":"0xc00000001","ignore":"0x0","mpi_tag":1)"}));
}

TEST(Job, NoCycleGoesThroughAProcessThatComputesOrAStranger) {
  const auto has_cycle = [](const auto& change) {
    std::vector<Snapshot> snapshots = waiting_ranks({1, 0});
    change(snapshots[1], snapshots[1].segment->endpoints.slots[0].stats);
    relate(snapshots);
    return snapshots[0].cycle.has_value();
  };
  EXPECT_FALSE(has_cycle([](Snapshot&, EndpointStats& endpoint) { endpoint.polled_ns.set(second_ns); }));
  EXPECT_TRUE(has_cycle([](Snapshot& snapshot, EndpointStats& endpoint) {
    endpoint.polled_ns.set(second_ns);
    snapshot.asleep = true;
  }));
  EXPECT_FALSE(has_cycle([](Snapshot& snapshot, EndpointStats& endpoint) {
    endpoint.peer[0].waiting_since_ns.set(snapshot.taken_ns - millisecond_ns);
  }));
  EXPECT_FALSE(has_cycle([](Snapshot& snapshot, EndpointStats&) { snapshot.uid = nobody; }));
}

TEST(Job, ARankShowsTheTagOfAReceiveFromAnyone) {
  const Environment slurm{{"SLURM_PROCID", "12"}, {"SLURM_JOB_ID", "345"}, {"SLURM_STEP_ID", "6"}};
  run_ranks({.job = {.ranks = 1, .settings = slurm}}, [](Rank& r) {
    Bytes bytes(8);
    ASSERT_EQ(fi_trecv(r.ep, bytes.data(), bytes.size(), nullptr, FI_ADDR_UNSPEC, 77, 0, &bytes), 0);
    std::string report;
    r.poll_until([&] { return contains(report = stat_of(getpid()), "Waiting for"); });
    EXPECT_TRUE(says(report, {"rank 12 of job 345.6", "a message from anyone with tag 77"}));
    ASSERT_EQ(fi_tinject(r.ep, bytes.data(), bytes.size(), 0, 77), 0);
    r.complete(&bytes);
  });
}

TEST(Job, RootSeesEveryUserAndOthersOnlyThemselves) {
  if (geteuid() != 0) GTEST_SKIP() << "starting a process of another user needs root";
  const auto use_pinion = [] { static const StatsSlot<CacheStats> cache; };
  const Subject roots(use_pinion);
  const Subject nobodys([&] {
    ASSERT_EQ(setuid(nobody), 0);
    prctl(PR_SET_DUMPABLE, 1);
    use_pinion();
  });
  EXPECT_TRUE(
      says(run_pinion({"stat", "--prometheus"}).out, {"pid=\"" + nobodys.id() + "\",user=\"nobody\""}));
  const Subject onlooker([&] {
    ASSERT_EQ(setuid(nobody), 0);
    prctl(PR_SET_DUMPABLE, 1);
    EXPECT_THROW(take_snapshot(roots.pid()), std::runtime_error);
    const std::vector<Snapshot> seen = take_all_snapshots();
    EXPECT_EQ(std::ranges::count(seen, nobodys.pid(), &Snapshot::pid), 1);
    EXPECT_EQ(std::ranges::count(seen, roots.pid(), &Snapshot::pid), 0);
  });
}

// Random words, of which many are small so that they pass for states and counts.
void publish_nonsense(uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(sizeof(StatsSegment) / sizeof(uint64_t));
  for (uint64_t& word : words) word = random() >> (random() % 2 == 0 ? 61 : random() % 64);
  const FileDescriptor file(memfd_create(stats_segment_name, 0));
  ASSERT_EQ(write(file.get(), words.data(), sizeof(StatsSegment)), sizeof(StatsSegment));
  auto* segment = static_cast<StatsSegment*>(
      mmap(nullptr, sizeof(StatsSegment), PROT_READ | PROT_WRITE, MAP_SHARED, dup(file.get()), 0));
  segment->magic = stats_magic;
  segment->version = stats_version;
  segment->size_bytes = sizeof(StatsSegment);
  segment->generation = 0;
  segment->job.is_rank.set(1);
  segment->job.name.fill('\n');
  std::ranges::copy(std::string_view("\"}\033[2J\xff\\"), segment->job.name.begin());
  std::fill_n(segment->endpoints.states.begin(), 4, SlotState::live);
  for (PeerStats& peer : segment->endpoints.slots[0].stats.peer) peer.address = address_of_rank(1);
  segment->endpoints.slots[0].stats.listed_peers.set(UINT64_MAX);
}

TEST(Job, NonsenseInTheCountersStaysWithinItsOwnLines) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    const Subject subject([seed] { publish_nonsense(seed); });
    EXPECT_TRUE(omits(stat_of(subject.pid()), "\033"));
    EXPECT_EQ(split(run_pinion({"stat", subject.id(), "--json"}).out, '\n').size(), 1);
    std::set<std::string> series;
    for (const std::string& line : split(run_pinion({"stat", subject.id(), "--prometheus"}).out, '\n')) {
      if (line.starts_with("# ")) continue;
      ASSERT_TRUE(line.starts_with("pinion_")) << line;
      ASSERT_TRUE(omits(line, "\033"));
      ASSERT_TRUE(series.insert(line.substr(0, line.rfind(' '))).second) << line;
    }
    EXPECT_GT(series.size(), 100);
  }
}

}  // namespace
}  // namespace pinion::test
