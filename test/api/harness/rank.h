// The usual test: each rank has one endpoint, and rank N is fi_addr_t N.
//
//   TEST(Messages, Arrive) {
//     run_ranks([](Rank& r) {
//       Bytes bytes = pattern(100, r.rank);
//       if (r.rank == 0) return r.send(1, bytes);
//       r.receive(0, bytes);
//       EXPECT_TRUE(holds(bytes, 0));
//     });
//   }
//
// After the body, the ranks meet at a barrier and close their endpoints with every check. Buffers and regions
// of the body are gone by then, so a body that is the target of RMA ends with a barrier of its own.
// PINION_TEST_VERBOSE=1 shows the ranks' standard error for tests that pass, too.
#pragma once

#include <gtest/gtest.h>

#include "api/harness/bytes.h"
#include "api/harness/endpoint.h"
#include "api/harness/job.h"
#include "api/harness/process.h"

namespace pinion::test {

using namespace std::chrono_literals;

class Rank : public Process, public Endpoint {
 public:
  Rank(const Process& process, const Options& options);

  // Collective. Makes every connection, so that a test starts from a known state.
  void connect_all(Where where = {});

  const int other;  // the next rank, which in a pair is the peer
  std::vector<Name> names;
};

struct RankJob {
  Job job;
  Options options;
  std::map<int, Options> rank_options;    // used instead of `options`
  bool traffic = true;                    // whether the link must have carried something, given two ranks
  std::function<void(Process&)> prepare;  // runs in each rank before libfabric does
};

Outcome run_ranks(const RankJob& setup, const std::function<void(Rank&)>& body);
inline Outcome run_ranks(const std::function<void(Rank&)>& body) { return run_ranks({}, body); }
// Leaves the verdict to the caller.
Outcome collect_ranks(const RankJob& setup, const std::function<void(Rank&)>& body);

}  // namespace pinion::test
