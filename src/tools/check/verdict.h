// What the results of a run mean: whether it passed, and if not, whose fault that is.
#pragma once

#include <set>

#include "tools/check/model.h"

namespace pinion::check {

struct Culprit {
  std::string host;
  std::string device;  // empty if the fault is not one port's
  std::string topic;

  friend auto operator<=>(const Culprit&, const Culprit&) = default;
};

struct Verdict {
  Findings findings;  // gravest first
  std::set<Culprit> culprits;
  std::set<size_t> slow;  // indexes of Run::tests
  std::string summary;    // one line

  [[nodiscard]] bool passed() const { return findings.empty() || findings[0].severity != Severity::problem; }
};

// Those that passed, but far more slowly than their like or than their port's rate.
std::set<size_t> slow_tests(const Run& run);
Verdict judge(const Run& run);

}  // namespace pinion::check
