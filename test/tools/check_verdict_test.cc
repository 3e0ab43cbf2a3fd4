// The plan and the verdict of `pinion check`, on made-up clusters.
#include <fmt/core.h>

#include "command.h"
#include "tools/check/plan.h"
#include "tools/check/report.h"
#include "tools/check/schedule.h"
#include "tools/files.h"

namespace pinion::test {
namespace {

using check::Fault;
using CheckRun = check::Run;

constexpr uint64_t port_bytes_per_second = 12'500'000'000;

CheckRun cluster(uint32_t nodes, uint32_t processes_each = 1) {
  CheckRun run{.expected = nodes * processes_each, .min_rate_percent = 25};
  for (uint32_t rank = 0; rank < run.expected; ++rank) {
    run.members.push_back({.rank = rank,
                           .host = fmt::format("node{}", rank / processes_each),
                           .rails = {{"mlx5_0", "ib0", "10.0.0.0/16", 8 * port_bytes_per_second},
                                     {"mlx5_1", "ib1", "10.1.0.0/16", 8 * port_bytes_per_second}}});
  }
  return run;
}

// `change` gets the port of each side of each test, and of its partner, with a healthy outcome.
using Change = std::function<void(const std::string& port, const std::string& partner, check::Outcome&)>;

check::Verdict simulate(
    CheckRun& run, const Change& change = [](auto&&...) {}) {
  check::plan_tests(run, 32);
  for (check::Schedule schedule(run); !schedule.is_over();) {
    std::set<std::string> busy;
    for (const check::Schedule::Turn& turn : schedule.start_turns()) {
      const auto& sides = run.tests[turn.test].sides;
      for (const std::string& host : std::set{run.host_of(sides[0]), run.host_of(sides[1])})
        EXPECT_TRUE(busy.insert(host).second) << host << " is in two tests at once";
      std::array<check::Outcome, 2> outcomes;
      for (size_t side = 0; side < 2; ++side) {
        outcomes.at(side) = {.latency_ns = 1200,
                             .bytes_per_second = port_bytes_per_second / 100 * (90 + turn.test % 7)};
        change(run.port_of(sides.at(side)), run.port_of(sides.at(1 - side)), outcomes.at(side));
      }
      schedule.finish(turn, outcomes);
    }
  }
  return check::judge(run);
}

std::string text_of(const CheckRun& run, const check::Verdict& verdict) {
  return check::report_text(run, verdict, {});
}

TEST(CheckVerdict, AHealthyClusterPasses) {
  CheckRun run = cluster(4, 2);
  const check::Verdict verdict = simulate(run);
  EXPECT_EQ(verdict.summary, "Passed.");
  EXPECT_TRUE(says(text_of(run, verdict), {"all 28 pairs", "rail 1", "24 of 24", "4 of 4", "% of 100 Gb/s"}));
}

TEST(CheckVerdict, ARunOnOneNodeSaysThatNoCableWasTested) {
  CheckRun alone = cluster(1, 4), spread = cluster(2, 2);
  const check::Verdict verdict = simulate(alone);
  EXPECT_EQ(verdict.summary, "Passed.");
  EXPECT_TRUE(says(text_of(alone, verdict), {"no cable or switch was tested", "--map-by node"}));
  EXPECT_TRUE(omits(text_of(spread, simulate(spread)), "no cable"));
}

TEST(CheckVerdict, NamesOnlyTheSlowPort) {
  for (const uint32_t nodes : {3U, 40U}) {
    CheckRun run = cluster(nodes);
    const check::Verdict verdict =
        simulate(run, [](const std::string& port, const std::string&, check::Outcome& outcome) {
          if (port == "node1 mlx5_1") outcome.bytes_per_second /= 3;
        });
    EXPECT_EQ(verdict.summary, "Failed, with 1 problem. Look at node1 mlx5_1.");
  }
}

TEST(CheckVerdict, APairThatIsSlowOnceIsMeasuredAgain) {
  CheckRun run = cluster(3);
  int turns = 0;
  const check::Verdict verdict =
      simulate(run, [&](const std::string&, const std::string&, check::Outcome& outcome) {
        if (turns++ == 0) outcome.bytes_per_second /= 10;
      });
  EXPECT_EQ(verdict.summary, "Passed.");
}

TEST(CheckVerdict, SpeedIsHeldAgainstThePortsRate) {
  for (const auto& [divisor, phrase] :
       {std::pair(2U, "Passed, with 2 warnings"), {5U, "Every pair on rail 0 is slow"}}) {
    CheckRun run = cluster(4);
    const check::Verdict verdict =
        simulate(run, [by = divisor](const std::string&, const std::string&, check::Outcome& outcome) {
          outcome.bytes_per_second /= by;
        });
    EXPECT_TRUE(says(text_of(run, verdict), {phrase}));
  }
}

TEST(CheckVerdict, APortThatIsCutOffCostsFewTimeouts) {
  const Change cut = [](const std::string& port, const std::string& partner, check::Outcome& outcome) {
    if (port == "node0 mlx5_0" || partner == "node0 mlx5_0") outcome = {Fault::transfer, "nothing completed"};
  };
  CheckRun large = cluster(12);
  EXPECT_EQ(simulate(large, cut).summary, "Failed, with 1 problem. Look at node0 mlx5_0.");
  const auto failed_on_one_rail = [](const check::Test& each) { return each.failed() && each.sides[0].rail; };
  EXPECT_EQ(std::ranges::count_if(large.tests, failed_on_one_rail), 3);
  CheckRun pair = cluster(2, 2);
  EXPECT_EQ(simulate(pair, cut).summary, "Failed, with 1 problem. Look at node0 mlx5_0, node1 mlx5_0.");
}

TEST(CheckVerdict, StalePagesAreTheFaultOfTheirOwner) {
  CheckRun run = cluster(2);
  const check::Verdict verdict =
      simulate(run, [](const std::string& port, const std::string& partner, check::Outcome& outcome) {
        if (port == "node1 mlx5_0") outcome = {Fault::stale, "old pages", "external"};
        if (partner == "node1 mlx5_0") outcome = {Fault::transfer, "the peer has gone"};
      });
  EXPECT_EQ(verdict.summary, "Failed, with 1 problem. Look at node1 mlx5_0.");
  EXPECT_TRUE(omits(text_of(run, verdict), "never stale"));
}

TEST(CheckVerdict, NamesANodeThatLacksARailOrHasASlowerOne) {
  CheckRun run = cluster(4);
  run.members[0].rails.erase(run.members[0].rails.begin());
  run.members[2].rails[1].bits_per_second /= 4;
  std::swap(run.members[3].rails[0].name, run.members[3].rails[1].name);
  const check::Verdict verdict = simulate(run);
  EXPECT_TRUE(says(text_of(run, verdict),
                   {"node0 has no usable port on rail 0", "node2 mlx5_1 has come up at 25 Gb/s"}));
  for (const check::Test& each : run.tests) {
    if (each.sides[0].rail) {
      EXPECT_EQ(each.sides[0].rail->subnet, each.sides[1].rail->subnet);
    }
  }
}

TEST(CheckVerdict, ALargeJobGetsASampleThatCoversEveryNode) {
  for (const auto& [nodes, each, limit] : {std::tuple(100U, 16U, 32U), {2, 64, 32}, {1, 64, 32}, {7, 1, 1}}) {
    const CheckRun run = cluster(nodes, each);
    std::map<std::string, uint32_t> pairs_of;
    std::set<uint32_t> tested;
    for (const auto& [one, other] : check::choose_pairs(run.members, limit)) {
      for (const std::string& host : std::set{run.members[one].host, run.members[other].host})
        ++pairs_of[host];
      tested.insert({one, other});
    }
    EXPECT_EQ(pairs_of.size(), nodes);
    for (const auto& [host, pairs] : pairs_of) EXPECT_LE(pairs, std::max(limit, 2U)) << host;
    EXPECT_GE(tested.size(), nodes * std::min(each, limit));
  }
  CheckRun run = cluster(40);
  const check::Verdict verdict = simulate(run);
  EXPECT_TRUE(says(text_of(run, verdict), {"a sample of ", " of 780 pairs"}));
}

TEST(CheckVerdict, NamesStayTextInThePage) {
  CheckRun run = cluster(2);
  run.members[1].host = "<b>\"x\xff";
  const check::Verdict verdict =
      simulate(run, [](const std::string& port, const std::string&, check::Outcome& outcome) {
        if (port.starts_with("<b>")) outcome = {Fault::setup, "`<script>"};
      });
  const std::string page = check::report_html(run, verdict);
  EXPECT_TRUE(says(page, {"&#60;b&#62;&#34;x\xef\xbf\xbd", "class=\"failed\"><title>"}));
  for (const char* markup : {"<b>", "<script"}) EXPECT_TRUE(omits(page, markup));
}

}  // namespace
}  // namespace pinion::test
