// The harness must notice what it promises to notice, or every other test passes for free.
#include <unistd.h>

#include <csignal>

#include "api/transfers.h"

namespace pinion::test {
namespace {

testing::AssertionResult failed_with(const Outcome& outcome, std::string_view text) {
  auto otherwise = testing::AssertionFailure() << outcome.failures.size() << " other failures";
  for (const Failure& failure : outcome.failures) {
    if (contains(failure.text, text)) return testing::AssertionSuccess();
    otherwise << "\n" << failure.text;
  }
  return otherwise;
}

TEST(Harness, RanksTalkOutOfBand) {
  run_processes({.ranks = 3}, [](Process& p) {
    EXPECT_EQ(p.exchange(p.rank * 10), (std::vector{0, 10, 20}));
    p.tell((p.rank + 1) % 3, p.rank);
    EXPECT_EQ(p.hear<int>((p.rank + 2) % 3), (p.rank + 2) % 3);
    p.barrier();
    if (p.rank == 2) p.await_death();
    if (p.rank == 0) p.kill(2);
    EXPECT_EQ(p.exchange(7), (std::vector{7, 7, 0}));
  });
}

TEST(Harness, AFailedAssertionEndsEveryRank) {
  const Outcome outcome = collect({}, [](Process& p) {
    ASSERT_EQ(p.rank, 0) << "on purpose";
    p.hear(1);
  });
  EXPECT_TRUE(failed_with(outcome, "on purpose"));
  EXPECT_EQ(outcome.failures.size(), 1U);
}

TEST(Harness, ASkipReachesTheParent) {
  const Outcome outcome = collect({}, [](Process& p) {
    if (p.rank == 1) GTEST_SKIP() << "on purpose";
    p.hear(1);
  });
  // Newer GoogleTests end the reason with a newline.
  EXPECT_TRUE(outcome.skipped == "on purpose" || outcome.skipped == "on purpose\n") << outcome.skipped;
  EXPECT_TRUE(outcome.failures.empty());
}

TEST(Harness, ADeathFailsTheTest) {
  EXPECT_TRUE(failed_with(collect({}, [](Process&) { std::ignore = raise(SIGKILL); }), "died of signal 9"));
}

TEST(Harness, TheDeadlineEndsAWait) {
  EXPECT_TRUE(failed_with(collect({.deadline_s = 0}, [](Process& p) { p.await_death(); }), "deadline"));
}

TEST(Harness, WarningsAreThoseExpected) {
  const auto warn = [](Process&) { std::ignore = std::fputs("pinion [host:1]: trouble\n", stderr); };
  EXPECT_TRUE(failed_with(collect({}, warn), "unexpected warning"));
  EXPECT_TRUE(failed_with(collect({.must_warn = {"other"}, .may_warn = {""}}, warn), "no rank warned"));
  EXPECT_TRUE(collect({.must_warn = {"trouble"}}, warn).failures.empty());
}

// The controls of the runs with device buffers. They choose the mode for themselves.
Job with_buffers(const char* choice, int ranks = 2) {
  return {.ranks = ranks, .settings = {{"PINION_TEST_BUFFERS", choice}}};
}

void exit_on_fault() {
  std::ignore = std::signal(SIGSEGV, [](int) { _exit(7); });
}

TEST(DeviceBuffers, FaultWhenTheCpuTouchesThem) {
  const auto touch = [](Process&) {
    const Bytes bytes = pattern(64, 1);
    ASSERT_TRUE(holds(bytes, 1));
    exit_on_fault();
    EXPECT_EQ(*static_cast<const volatile uint8_t*>(bytes.data()), value_of(bytes[0]));
  };
  EXPECT_TRUE(failed_with(collect(with_buffers("device", 1), touch), "exited with status 7"));
  EXPECT_TRUE(collect(with_buffers("host", 1), touch).failures.empty());
}

TEST(DeviceBuffers, FaultInAProviderThatTakesThemForTheHosts) {
  const Options unaware{.hints = [](fi_info& hints) { hints.caps &= ~FI_HMEM; }};
  const Outcome outcome = collect_ranks({.job = with_buffers("device", 1), .options = unaware}, [](Rank& r) {
    Bytes bytes(64);
    exit_on_fault();
    r.send(0, bytes);
    r.receive(0, bytes);
  });
  EXPECT_TRUE(failed_with(outcome, "exited with status 7"));
}

TEST(DeviceBuffers, TakeThePathThatTheModeNames) {
  for (const bool staged : {false, true}) {
    run_ranks({.job = with_buffers(staged ? "staged" : "device")}, [staged](Rank& r) {
      Bytes bytes = pattern(rendezvous_bytes, r.rank);
      if (r.rank == 0) return r.send(1, bytes);
      r.receive(0, bytes);
      EXPECT_TRUE(holds(bytes, 0));
      fi_pinion_gpu_stats stats{};
      must(r.home->ops->gpu_stats(&stats, sizeof stats));
      EXPECT_EQ(staged ? stats.staged_bytes : scaled(stats.ipc_bytes, stats.direct_bytes), bytes.size());
    });
  }
}

TEST(DeviceBuffers, AJobThatPostsNoneFails) {
  const Outcome outcome = collect_ranks({.job = with_buffers("device", 1)}, [](Rank& r) {
    const Bytes unused(8);
    uint64_t on_the_stack = 0;
    r.send(0, bytes_in(on_the_stack));
    r.receive(0, bytes_in(on_the_stack));
  });
  EXPECT_TRUE(failed_with(outcome, "met no device buffer"));
}

}  // namespace
}  // namespace pinion::test
