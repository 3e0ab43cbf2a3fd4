// The harness must notice what it promises to notice, or every other test passes for free.
#include <unistd.h>

#include <csignal>

#include "api/harness/rank.h"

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

}  // namespace
}  // namespace pinion::test
