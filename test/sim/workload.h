// A random job: a few ranks on mixed adapters, doing everything at once while things break.
#pragma once

#include <cstdint>
#include <string>

#include "test/sim/ledger.h"

namespace pinion::sim {

struct Outcome {
  uint64_t digest;
  Totals fabric;
  Ledger::Tally operations;
  uint64_t resumptions;
};

// The seed decides everything: adapters, settings, the mix of operations and the faults. Returns what went
// wrong, or nothing.
std::string run_workload(uint64_t seed, Outcome& outcome);
// The same for a short job whose rails fail.
std::string run_outage_workload(uint64_t seed, Outcome& outcome);

}  // namespace pinion::sim
