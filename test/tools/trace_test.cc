// `pinion trace` on whole, cut and foreign files.
#include <sys/stat.h>

#include <cstring>
#include <random>

#include "api/harness/rank.h"
#include "command.h"
#include "observe/stats.h"
#include "observe/trace_format.h"
#include "test/unit/engine/node.h"
#include "tools/json.h"
#include "tools/trace_report.h"
#include "unit/base/scratch.h"

namespace pinion::test {
namespace {

constexpr const char* fixture = PINION_SOURCE_DIR "/test/tools/version-1.trace";

void miss(uint64_t address, MissReason reason) {
  trace(TraceEvent::miss, address, 1 << 20, static_cast<uint16_t>(reason));
}

class TraceCommand : public testing::Test {
 protected:
  // The recording process is killed, as in a crash, unless `events` finishes the trace.
  std::string record(const std::function<void()>& events) {
    const Subject subject([&] {
      start_trace(scratch_.path("trace"));
      events();
    });
    return scratch_.path("trace");
  }

  Result read_altered(const std::function<void(TraceHeader&)>& alter) {
    std::string bytes = contents_of(fixture);
    TraceHeader header{};
    std::memcpy(&header, bytes.data(), sizeof header);
    alter(header);
    std::memcpy(bytes.data(), &header, sizeof header);
    return run_pinion({"trace", scratch_.write("altered", bytes)});
  }

  Scratch scratch_;
};

TEST_F(TraceCommand, StillReadsVersion1) {
  const Result run = run_pinion({"trace", fixture});
  EXPECT_EQ(run.status, 0);
  EXPECT_TRUE(
      says(run.out, {"(256 KiB) missed 20 times: it is unmapped after each use", "20 registrations"}));
}

TEST_F(TraceCommand, ReadsACrashedProcessUpToTheCut) {
  const std::string path = record([] {
    for (int i = 0; i < 4000; ++i) miss(0x7000, MissReason::unmapped);
    trace(TraceEvent::request, 1, 64,
          static_cast<uint16_t>(RequestKind::write) << 8 | static_cast<uint16_t>(RequestState::awaiting_ack));
  });
  const Result run = run_pinion({"trace", path});
  EXPECT_EQ(run.status, 0);
  EXPECT_TRUE(
      says(run.out, {"4,001 events", "0x7000 (1 MiB) missed 4,000 times: it is unmapped after each use",
                     "1 write in state awaiting_ack", "crashed, was killed or is still running"}));
}

TEST_F(TraceCommand, ACallThatIsRefusedOrTriedAgainLeavesNoFailedOrUnfinishedRequest) {
  const std::string path = record([] {
    MemoryNetwork network;
    network.faults.queued_packets = 0;
    Node a(network, 0, {});
    Node b(network, 1, {});
    Data bytes(100000);
    const iovec piece{bytes.data(), bytes.size()};
    const auto& region = b.regions.insert(reinterpret_cast<uintptr_t>(bytes.data()), bytes.size(),
                                          Access::remote_read, {}, false);
    for (const uint64_t fence : {uint64_t{0}, uint64_t{FI_FENCE}, uint64_t{0}})
      ASSERT_EQ(a.engine->send(a.engine->member(), {{}, 0, 1, FI_MSG | FI_INJECT | fence}), -FI_EAGAIN);
    ASSERT_EQ(a.engine->send(a.engine->member(), {{&piece, 1}, bytes.size(), 1, FI_MSG | FI_COMPLETION}), 0);
    ASSERT_EQ(a.engine->rma(a.engine->member(),
                            {{&piece, 1}, 8, 1, FI_READ | FI_COMPLETION, region.address, region.key}),
              0);
    ASSERT_EQ(b.engine->receive(b.engine->inbox(), {{}, 0, 0, FI_MSG | FI_PEEK | FI_DISCARD}), 0);
    network.faults = {};
    while (a.done.size() < 2) {
      a.poll();
      ASSERT_EQ(b.engine->receive(b.engine->inbox(), {{}, 0, 0, FI_MSG | FI_PEEK | FI_DISCARD}), 0);
    }
  });
  std::map<uint64_t, RequestState> last;
  for (const TraceRecord& event : read_trace(path).records) {
    last[event.subject] = static_cast<RequestState>(event.detail & 0xff);
    EXPECT_NE(last[event.subject], RequestState::failed);
  }
  EXPECT_EQ(last.size(), 4U) << "the send, its source, the read and its sink";
  for (const auto& [request, state] : last) EXPECT_EQ(state, RequestState::done);
}

TEST_F(TraceCommand, SkipsAHalfWrittenRecord) {
  std::string bytes = contents_of(fixture);
  const size_t whole = read_trace(fixture).records.size();
  std::fill(bytes.end() - sizeof(TraceRecord::stamp), bytes.end(), 0);
  const TraceFile trace = read_trace(scratch_.write("torn", bytes));
  EXPECT_EQ(trace.half_written, 1);
  EXPECT_EQ(trace.records.size(), whole - 1);
}

TEST_F(TraceCommand, AFullRingIsReadOldestFirst) {
  const TraceFile trace = read_trace(record([] {
    for (uint64_t i = 0; i < (1 << 19) + 10; ++i) pinion::trace(TraceEvent::eviction, i, 1);
  }));
  EXPECT_EQ(trace.records.front().subject, 10);
  EXPECT_EQ(trace.records.back().subject, (1 << 19) + 9);
  EXPECT_TRUE(says(analyse(trace).findings.back().text, {"the oldest 10 events"}));
}

TEST_F(TraceCommand, FindsThrashingThatIsSpreadOverManyBuffers) {
  const std::string path = record([] {
    for (uint64_t i = 0; i < 300; ++i)
      miss(i % 100 << 20, i < 100 ? MissReason::first_use : MissReason::evicted);
    finish_trace();
  });
  const std::string report = run_pinion({"trace", path}).out;
  EXPECT_TRUE(says(report, {"300 misses", "evicted before its next use", "and 90 more buffers"}));
  EXPECT_TRUE(omits(report, "crashed"));
}

TEST(Thrashing, IsNotHiddenByOtherBuffersHitsOrFirstUses) {
  EXPECT_EQ((Lookups{5000, {3000, 1000}}).thrash_reason(notable_misses), MissReason::unmapped);
  EXPECT_EQ((Lookups{10, {3000, 2}}).thrash_reason(notable_misses), MissReason::first_use);
  EXPECT_EQ((Lookups{1'000'000, {3000, 1000}}).thrash_reason(notable_misses), std::nullopt);
  EXPECT_EQ((Lookups{0, {3, 2}}).thrash_reason(notable_misses), std::nullopt);
}

TEST_F(TraceCommand, HasNoComplaintAboutAReusedBuffer) {
  const std::string path = record([] {
    miss(0x7000, MissReason::first_use);
    for (int i = 0; i < 100; ++i) trace(TraceEvent::hit, 0x7000, 1 << 20);
    finish_trace();
  });
  EXPECT_TRUE(says(run_pinion({"trace", path}).out, {"No buffer keeps missing"}));
}

TEST_F(TraceCommand, ATruncatedFileIsNamedAndReadAsFarAsItGoes) {
  const std::string bytes = contents_of(fixture);
  const size_t cut = sizeof(TraceHeader) + 10 * sizeof(TraceRecord) + 7;
  const Result run = run_pinion({"trace", scratch_.write("cut", bytes.substr(0, cut))});
  EXPECT_TRUE(says(run.out, {"10 events", "What is left was read"}));
  EXPECT_TRUE(refused({run.status, "", run.err}, 1, "is truncated: it holds 10 of"));
  for (const size_t length : {3, 127}) {
    EXPECT_TRUE(
        refused(run_pinion({"trace", scratch_.write("cut", bytes.substr(0, length))}), 3, "is truncated"));
  }
}

TEST_F(TraceCommand, AJobOutlivesTheEmptyingOfItsTrace) {
  run_ranks({.job = {.settings = {{"FI_PINION_TRACE", scratch_.path("%p")}}}}, [this](Rank& r) {
    const std::string path = scratch_.path(std::to_string(getpid()));
    Bytes bytes(mib);
    const auto transfer = [&] { r.rank == 0 ? r.send(1, bytes) : void(r.receive(0, bytes)); };
    transfer();
    const uint64_t before = read_trace(path).header.events;
    ASSERT_EQ(truncate(path.c_str(), 0), 0);
    transfer();
    const TraceFile trace = read_trace(path);
    EXPECT_EQ(trace.cut_off, before);
    EXPECT_EQ(analyse(trace).requests[r.rank == 0 ? RequestKind::send : RequestKind::receive].done, 1);
    EXPECT_TRUE(says(run_pinion({"trace", path}).out, {"emptied during the job"}));
  });
}

TEST_F(TraceCommand, ACancelledReceiveIsNoFailure) {
  const std::string path = scratch_.path("trace");
  run_ranks({.job = {.ranks = 1, .settings = {{"FI_PINION_TRACE", path}}}}, [](Rank& r) {
    Bytes bytes(8);
    r.start_receive(0, bytes);
    ASSERT_EQ(fi_cancel(&r.ep->fid, bytes.data()), 0);
    EXPECT_EQ(r.result(bytes.data()).err, FI_ECANCELED);
  });
  TraceReport report = analyse(read_trace(path));
  EXPECT_EQ(report.requests[RequestKind::receive].cancelled, 1);
  EXPECT_EQ(report.requests[RequestKind::receive].failed, 0);
  EXPECT_EQ(report.findings.front().severity, Severity::ok);
}

TEST_F(TraceCommand, AFailedRequestIsAFinding) {
  const std::string path = record([] {
    trace(TraceEvent::request, 1, 64,
          static_cast<uint16_t>(RequestKind::send) << 8 | static_cast<uint16_t>(RequestState::failed));
  });
  EXPECT_TRUE(says(run_pinion({"trace", path}).out, {"warning", "Ended in an error: 1 send."}));
}

TEST_F(TraceCommand, AForeignFileGetsOneLineThatNamesTheCause) {
  ASSERT_EQ(mkfifo(scratch_.path("pipe").c_str(), 0600), 0);
  for (const auto& [path, cause] : {std::pair{scratch_.write("text", "hello\n"), "is not a Pinion trace"},
                                    {scratch_.write("empty", ""), "is empty"},
                                    {scratch_.root(), "is a directory"},
                                    {scratch_.path("pipe"), "not a regular file"},
                                    {scratch_.path("two\nlines"), "No such file"}}) {
    EXPECT_TRUE(refused(run_pinion({"trace", path}), 3, cause));
  }
  EXPECT_TRUE(refused(read_altered([](TraceHeader& header) { header.version = 2; }), 3, "format version 2"));
  EXPECT_TRUE(refused(read_altered([](TraceHeader& header) { header.version = 1 << 24; }), 3, "byte order"));
  EXPECT_TRUE(refused(read_altered([](TraceHeader& header) { header.capacity = 0; }), 3, "is damaged"));
  EXPECT_TRUE(
      refused(read_altered([](TraceHeader& header) { header.capacity = 1ULL << 60; }), 3, "is damaged"));
}

TEST_F(TraceCommand, DamagedRecordsNeverStopTheReport) {
  std::mt19937 random(1);
  const std::string whole = contents_of(fixture);
  for (int round = 0; round < 30; ++round) {
    std::string bytes = whole;
    for (int i = 0; i < 200; ++i) {
      bytes[sizeof(TraceHeader) + random() % (bytes.size() - sizeof(TraceHeader))] =
          static_cast<char>(random());
    }
    const TraceFile trace = read_trace(scratch_.write("damaged", bytes));
    EXPECT_EQ(trace.records.size() + trace.half_written, trace.header.events);
    EXPECT_TRUE(says(trace_json(trace, analyse(trace)), {"findings"}));
    export_timeline(trace, scratch_.path("timeline"));
  }
}

TEST_F(TraceCommand, TheTimelineNeverOverwritesATrace) {
  const std::string copy = scratch_.write("copy", contents_of(fixture));
  EXPECT_TRUE(refused(run_pinion({"trace", fixture, "--perfetto", copy}), 3, "would overwrite it"));
  EXPECT_EQ(contents_of(copy), contents_of(fixture));
  EXPECT_TRUE(refused(run_pinion({"trace", fixture, "--perfetto", "/dev/full"}), 3, "No space left"));
}

}  // namespace
}  // namespace pinion::test
