// Runs a test's body in forked processes, and brings their failures, skips and warnings back.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace pinion::test {

class Process;

using Environment = std::map<std::string, std::string>;

struct Job {
  int ranks = 2;
  Environment settings;                      // full names, such as FI_PINION_MR_CLOSE
  std::map<int, Environment> rank_settings;  // these win
  // Any warning fails the test, unless it contains one of these texts. "" is in every line.
  std::vector<std::string> must_warn;
  std::vector<std::string> may_warn;
  int deadline_s = 60;  // three times this over verbs
};

struct Failure {
  std::string file;
  int line;
  std::string text;
};

struct Outcome {
  std::vector<Failure> failures;
  std::string skipped;                // the reason, if a rank used GTEST_SKIP
  std::vector<std::string> warnings;  // of all ranks
  std::vector<std::string> output;    // each rank's whole standard error
  uint64_t operations = 0;            // that endpoints started on the expected link
};

// The body may use EXPECT, ASSERT and GTEST_SKIP. A failed ASSERT or a skip ends every rank. Call libfabric
// in bodies only: it reads its settings once, and children would inherit them.
Outcome run_processes(const Job& job, const std::function<void(Process&)>& body);

// The two halves of run_processes.
Outcome collect(const Job& job, const std::function<void(Process&)>& body);
void report(const Outcome& outcome);

// Whether FI_PINION_LINK=verbs. That means the emulated machine, so tests scale their counts down.
bool over_verbs();

template <class T>
T scaled(T local, T verbs) {
  return over_verbs() ? verbs : local;
}

}  // namespace pinion::test
