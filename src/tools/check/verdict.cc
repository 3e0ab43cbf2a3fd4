#include "tools/check/verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "tools/check/blame.h"
#include "tools/check/plan.h"
#include "tools/check/report.h"

namespace pinion::check {
namespace {

constexpr uint64_t good_rate_percent = 70;

// Tests that should be equally fast. A port that talks to itself does not use its cable.
using Kind = std::tuple<Path::Kind, bool, uint64_t>;

Kind kind_of(const Run& run, const Test& test) {
  return {test.path.kind, run.port_of(test.sides[0]) == run.port_of(test.sides[1]),
          test.rate_bytes_per_second()};
}

// The upper quartile of each kind, which a few bad nodes do not move.
std::map<Kind, uint64_t> usual_speeds(const Run& run) {
  std::map<Kind, std::vector<uint64_t>> speeds;
  for (const Test& test : run.tests) {
    if (!test.passed()) continue;
    for (const Side& side : test.sides) speeds[kind_of(run, test)].push_back(side.outcome.bytes_per_second);
  }
  std::map<Kind, uint64_t> usual;
  for (auto& [kind, all] : speeds) {
    std::ranges::sort(all);
    usual[kind] = all[all.size() * 3 / 4];
  }
  return usual;
}

const char* cure_for(Fault fault, Path::Kind path) {
  switch (fault) {
    case Fault::stale:
      return "Do not run jobs there as it is. Unset FI_PINION_MONITOR and FI_MR_CACHE_MONITOR. If they are "
             "unset, "
             "set FI_PINION_MONITOR=none and report this as a fault in Pinion.";
    case Fault::live_key:
      return "Unset FI_PINION_MR_CLOSE. If it is unset, report this as a fault in Pinion or the adapter's "
             "driver.";
    case Fault::damaged:
      return "Do not run jobs there. Check the node's memory, the adapter's firmware and `dmesg`, and report "
             "it "
             "as a fault in Pinion if they are sound.";
    case Fault::transfer:
    case Fault::stopped:
      if (path != Path::Kind::local) {
        return "Check the cable, the switch port, the address and the MTU. `rping` between the two addresses "
               "tries the same path without Pinion.";
      }
      [[fallthrough]];
    default:
      return "Run `pinion doctor` there, under the same launcher.";
  }
}

class Judge {
 public:
  explicit Judge(const Run& run) : run_(run), usual_(usual_speeds(run)) {}

  Verdict decide() {
    verdict_.slow = slow_tests(run_);
    judge_attendance();
    judge_nodes();
    judge_rails();
    judge_own_faults();
    std::map<Path, std::vector<size_t>> by_path;
    for (size_t index = 0; index < run_.tests.size(); ++index)
      by_path[run_.tests[index].path].push_back(index);
    for (const auto& [path, tests] : by_path) {
      judge_failures(path, tests);
      judge_speed(path, tests);
    }
    add_reassurance();
    std::ranges::stable_sort(verdict_.findings, std::greater{}, &Finding::severity);
    summarise();
    return verdict_;
  }

 private:
  // The ranks of a node find the same things.
  void add(Severity severity, const std::string& topic, const std::string& text,
           const std::string& cure = {}) {
    if (said_.insert(text).second) verdict_.findings.push_back({severity, topic, text, cure});
  }

  void accuse(const Side& side, const char* topic) {
    verdict_.culprits.insert({run_.host_of(side), side.rail ? side.rail->name : "", topic});
  }

  void judge_attendance() {
    std::vector<std::string> missing;
    auto member = run_.members.begin();
    for (uint32_t rank = 0; rank < run_.expected && missing.size() < 10; ++rank) {
      const bool came = member != run_.members.end() && member->rank == rank;
      came ? void(++member) : missing.push_back(std::to_string(rank));
    }
    if (const size_t absent = run_.expected - run_.members.size(); absent > 0) {
      add(Severity::problem, "missing",
          fmt::format("{} of {} never joined: rank {}{}.", count_text(absent),
                      counted(run_.expected, "process"), joined(missing),
                      absent > missing.size() ? " and more" : ""),
          "Each says why in its error output. They must reach the first process by TCP and, under most "
          "launchers, share its home directory or --directory.");
    }
    if (const auto left = std::ranges::count(run_.tests, Test::State::pending, &Test::state); left > 0) {
      add(Severity::problem, "deadline",
          fmt::format("The deadline came with {} of {} still to do.", left,
                      counted(run_.tests.size(), "test")),
          "Raise --deadline, or lower --pairs.");
    }
  }

  void judge_nodes() {
    for (const Member& member : run_.members) {
      for (const Finding& finding : member.findings) {
        add(finding.severity, finding.topic, member.host + ": " + finding.text, finding.cure);
        if (finding.severity == Severity::problem) verdict_.culprits.insert({member.host, "", finding.topic});
      }
      if (!member.lost) continue;
      add(Severity::problem, "lost",
          fmt::format("Rank {} on {} died or stopped answering.", member.rank, member.host),
          "Look at that node's `dmesg`, and at its connection to the first process's node.");
      verdict_.culprits.insert({member.host, "", "lost"});
    }
  }

  void judge_rails() {
    const RailTable table = match_rails(run_.members);
    const auto is_elsewhere = [this](const Member& member) { return member.host != run_.members[0].host; };
    if (std::ranges::none_of(run_.members, is_elsewhere)) {
      // Launchers fill one node before they use the next.
      add(Severity::note, "scope", "Every process ran on one node, so no cable or switch was tested.",
          "Spread them with `mpirun --map-by node`, `mpiexec -ppn 1` or `srun --ntasks-per-node 1`.");
    } else if (table[0].empty()) {
      add(Severity::problem, "rail", "No node has a usable RDMA port, so they cannot reach each other.",
          "Run `pinion doctor` under the same launcher.");
    }
    for (size_t number = 0; number < table[0].size(); ++number) {
      const auto rate = [number](const auto& rails) {
        return rails[number] ? rails[number]->bits_per_second + 1 : 0;
      };
      const auto best = std::ranges::max_element(table, {}, rate);
      const Rail& model = *(*best)[number];
      const std::string& model_host = run_.members[static_cast<size_t>(best - table.begin())].host;
      for (uint32_t index = 0; index < table.size(); ++index) {
        const Side side{index, table[index][number]};
        if (!side.rail) {
          add(Severity::problem, "rail",
              fmt::format("{} has no usable port on rail {}, where {} has {}.", run_.host_of(side), number,
                          model_host, model.name),
              "Run `pinion doctor` there: the port may be down, or lack an address.");
          accuse(side, "rail");
        } else if (side.rail->bits_per_second < model.bits_per_second) {
          add(Severity::problem, "rate",
              fmt::format("{} has come up at {}, where {} has {}.", run_.port_of(side),
                          speed_text(side.rail->bits_per_second / 8), model_host,
                          speed_text(model.bits_per_second / 8)),
              "Reseat or replace the cable, and check the switch port's speed and width.");
          accuse(side, "rate");
        }
      }
    }
  }

  void judge_own_faults() {
    for (const Test& test : run_.tests) {
      for (const Side& side : test.sides) {
        const Outcome& outcome = side.outcome;
        if (outcome.monitor == "none") {
          add(Severity::warning, "monitor",
              run_.host_of(side) + " has no memory monitor, so it registers each large buffer anew.",
              "`pinion doctor` there says how to get one.");
        }
        if (outcome.fault < Fault::setup) continue;
        const bool monitored = outcome.fault == Fault::stale && !outcome.monitor.empty();
        add(Severity::problem, name_of(outcome.fault),
            fmt::format("Rank {} on {}: {}{}.", run_.members[side.member].rank, run_.port_of(side),
                        outcome.detail, monitored ? " (monitor: " + outcome.monitor + ")" : ""),
            cure_for(outcome.fault, test.path.kind));
        accuse(side, name_of(outcome.fault));
      }
    }
  }

  // Calls `report` with the start of a sentence and a bad test, for each culprit.
  void blame(const Path& path, const std::vector<size_t>& tests, const auto& is_bad, const auto& report) {
    std::vector<Meeting> meetings;
    std::vector<size_t> met;
    for (const size_t index : tests) {
      const Test& test = run_.tests[index];
      if (!is_bad(index) && !test.passed()) continue;
      meetings.push_back({run_.port_of(test.sides[0]), run_.port_of(test.sides[1]), is_bad(index)});
      met.push_back(index);
    }
    for (const Blame& each : assign_blame(meetings)) {
      const Test& test = run_.tests[met[each.example]];
      std::vector<const Side*> blamed;
      for (const Side& side : test.sides) {
        if (std::ranges::count(each.ports, run_.port_of(side)) > 0) blamed.push_back(&side);
      }
      std::string who = "Every pair on " + path.name();
      if (each.ports.size() == 2)
        who = fmt::format("The path between {} and {} ({})", each.ports[0], each.ports[1], path.name());
      if (each.ports.size() == 1) {
        const std::string share =
            fmt::format(", with {} of {}", each.bad_partners, counted(each.partners, "partner"));
        who = fmt::format("{} ({}{})", each.ports[0], path.name(), each.partners > 1 ? share : "");
      }
      report(who, test, blamed);
    }
  }

  void judge_failures(const Path& path, const std::vector<size_t>& tests) {
    const auto worse = [](const Test& test) -> const Outcome& {
      return std::ranges::max_element(test.sides, {}, [](const Side& side) { return side.outcome.fault; })
          ->outcome;
    };
    const auto is_bad = [&](size_t index) {
      const Test& test = run_.tests[index];
      const auto is_lost = [this](const Side& side) { return run_.members[side.member].lost; };
      return test.failed() && worse(test).fault < Fault::setup && std::ranges::none_of(test.sides, is_lost);
    };
    blame(path, tests, is_bad, [&](const std::string& who, const Test& test, const auto& blamed) {
      const Outcome& outcome = worse(test);
      const char* topic = outcome.fault == Fault::damaged ? "damaged" : "transfer";
      add(Severity::problem, topic,
          fmt::format("{} fails: {}.", who,
                      outcome.fault == Fault::stopped ? "the test did not end" : outcome.detail),
          cure_for(outcome.fault, path.kind));
      for (const Side* side : blamed) accuse(*side, topic);
    });
  }

  void judge_speed(const Path& path, const std::vector<size_t>& tests) {
    // The placement of processes decides the speed of the other paths.
    const bool one_rail = path.kind == Path::Kind::rail;
    const auto is_slow = [this](size_t index) { return verdict_.slow.contains(index); };
    blame(path, tests, is_slow, [&](const std::string& who, const Test& test, const auto& blamed) {
      const size_t sender = test.sides[0].outcome.bytes_per_second == test.slower_direction() ? 0 : 1;
      const auto name_of_side = [&](size_t side) {
        const Member& member = run_.members[test.sides.at(side).member];
        const bool one_host = run_.host_of(test.sides[0]) == run_.host_of(test.sides[1]);
        return one_host ? fmt::format("rank {}", member.rank) : member.host;
      };
      const uint64_t rate = test.rate_bytes_per_second();
      add(one_rail ? Severity::problem : Severity::warning, "slow",
          fmt::format("{} is slow: {} from {} to {}, and {} back. Usual is {}{}.", who,
                      speed_text(test.slower_direction()), name_of_side(sender), name_of_side(1 - sender),
                      speed_text(test.sides.at(1 - sender).outcome.bytes_per_second),
                      speed_text(usual_.at(kind_of(run_, test))),
                      rate > 0 ? ", and the port's rate " + speed_text(rate) : ""),
          one_rail
              ? "Look for errors, discards and pauses in the port's counters, check its cable, and compare "
                "LnkSta with LnkCap in `lspci -vv`."
              : "Look for other work on the node, and bind each process to a core of its own.");
      for (const Side* side : blamed) {
        if (one_rail) accuse(*side, "slow");
      }
    });
    const PathFigures figures = figures_of(run_, path);
    if (figures.rate > 0 && figures.passed > 0 &&
        figures.median_speed * 100 < figures.rate * good_rate_percent &&
        std::ranges::none_of(tests, is_slow)) {
      add(Severity::warning, "rate",
          fmt::format("On {}, the median pair reaches {} of {}.", path.name(),
                      speed_text(figures.median_speed), speed_text(figures.rate)),
          "Check the width of the PCIe link, the MTU, and that the processes run near the adapter.");
    }
  }

  // Only what was tried, and never went wrong.
  void add_reassurance() {
    const auto never = [this](Fault fault) {
      return std::ranges::none_of(run_.tests, [fault](const Test& test) {
        return test.sides[0].outcome.fault == fault || test.sides[1].outcome.fault == fault;
      });
    };
    const auto passed = std::ranges::count_if(run_.tests, &Test::passed);
    std::set<uint32_t> examined;
    for (const Test& test : run_.tests) {
      if (test.passed() && test.depth == Depth::thorough)
        examined.insert({test.sides[0].member, test.sides[1].member});
    }
    if (passed > 0 && never(Fault::damaged)) {
      add(Severity::ok, "data",
          fmt::format("Messages, RMA and atomics arrived intact in {}.",
                      counted(static_cast<uint64_t>(passed), "test")));
    }
    const std::string processes = counted(examined.size(), "process");
    if (!examined.empty() && never(Fault::stale))
      add(Severity::ok, "stale", fmt::format("Replaced pages were never stale, in {}.", processes));
    if (!examined.empty() && never(Fault::live_key))
      add(Severity::ok, "live_key", fmt::format("Closed keys were dead, in {}.", processes));
    if (const auto skipped = std::ranges::count(run_.tests, Test::State::skipped, &Test::state);
        skipped > 0) {
      add(Severity::note, "skipped",
          fmt::format("{} left out, of ports or processes that had already failed.",
                      counted(static_cast<uint64_t>(skipped), "test")));
    }
  }

  void summarise() {
    const auto count = [this](Severity severity) {
      return static_cast<uint64_t>(std::ranges::count(verdict_.findings, severity, &Finding::severity));
    };
    if (verdict_.passed()) {
      const uint64_t warnings = count(Severity::warning);
      verdict_.summary = warnings > 0 ? "Passed, with " + counted(warnings, "warning") + "." : "Passed.";
      return;
    }
    std::set<std::string> names;
    for (const Culprit& each : verdict_.culprits)
      names.insert(each.host + (each.device.empty() ? "" : " " + each.device));
    std::vector<std::string> shown(names.begin(), names.end());
    if (shown.size() > 8) {
      shown.resize(8);
      shown.push_back(fmt::format("and {} more", names.size() - 8));
    }
    verdict_.summary = fmt::format("Failed, with {}.{}", counted(count(Severity::problem), "problem"),
                                   shown.empty() ? "" : " Look at " + joined(shown) + ".");
  }

  const Run& run_;
  std::map<Kind, uint64_t> usual_;
  std::set<std::string> said_;
  Verdict verdict_;
};

}  // namespace

std::set<size_t> slow_tests(const Run& run) {
  const std::map<Kind, uint64_t> usual = usual_speeds(run);
  std::set<size_t> slow;
  for (size_t index = 0; index < run.tests.size(); ++index) {
    const Test& test = run.tests[index];
    if (!test.passed()) continue;
    // Where a CPU moves the data, speeds differ more.
    const uint64_t rate = test.rate_bytes_per_second();
    const uint64_t least =
        std::max(usual.at(kind_of(run, test)) / (rate > 0 ? 2 : 4), rate / 100 * run.min_rate_percent);
    if (test.slower_direction() < least) slow.insert(index);
  }
  return slow;
}

Verdict judge(const Run& run) { return Judge(run).decide(); }

}  // namespace pinion::check
