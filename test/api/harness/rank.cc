#include "api/harness/rank.h"

namespace pinion::test {

Rank::Rank(const Process& process, const Options& options)
    : Process(process), Endpoint(options), other((rank + 1) % size), names(exchange(name(), Progress::no)) {
  for (size_t peer = 0; peer < names.size(); ++peer) {
    if (insert(names[peer]) != peer) abandon("addresses are not numbered in the order of insertion");
  }
}

void Rank::connect_all(Where where) {
  constexpr uint64_t tag = 0xc011'ec7e'd000'0000;
  char context = 0;
  for (int distance = 1; distance < size; ++distance) {
    const fi_msg_tagged from{.addr = FI_ADDR_UNSPEC, .tag = tag, .context = &context};
    post([&] { return fi_trecvmsg(ep, &from, FI_COMPLETION); }, where);
    post([&] { return fi_tinject(ep, nullptr, 0, (rank + distance) % size, tag); }, where);
  }
  for (int distance = 1; distance < size; ++distance) complete(&context, where);
  barrier(Progress::yes, where);
}

Outcome collect_ranks(const RankJob& setup, const std::function<void(Rank&)>& body) {
  Outcome outcome = collect(setup.job, [&](Process& process) {
    if (setup.prepare) setup.prepare(process);
    const auto own = setup.rank_options.find(process.rank);
    Rank rank(process, own != setup.rank_options.end() ? own->second : setup.options);
    body(rank);
    Process::barrier();
    if (rank.home) rank.settle();
    Process::barrier();
    rank.close();
  });
  const bool ran = outcome.failures.empty() && outcome.skipped.empty();
  if (ran && setup.traffic && setup.job.ranks > 1 && outcome.operations == 0) {
    outcome.failures.push_back({__FILE__, __LINE__, "the expected link carried nothing"});
  }
  return outcome;
}

Outcome run_ranks(const RankJob& setup, const std::function<void(Rank&)>& body) {
  Outcome outcome = collect_ranks(setup, body);
  report(outcome);
  return outcome;
}

}  // namespace pinion::test
