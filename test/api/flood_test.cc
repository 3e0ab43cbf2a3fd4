// The budget for unexpected messages: it holds, it deadlocks nothing, and the memory goes back.
#include <sched.h>
#include <sys/mount.h>

#include <algorithm>
#include <fstream>

#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr const char* budget_setting = "FI_PINION_UNEXPECTED_MAX";
constexpr size_t smallest_budget = 64 * kib;

Job with_budget(size_t bytes, int ranks = 2) {
  return {
      .ranks = ranks, .settings = {{budget_setting, std::to_string(bytes)}}, .may_warn = {budget_setting}};
}

// Sends messages that start with their number, from a ring of buffers.
class Flood {
 public:
  Flood(Rank& r, fi_addr_t peer, size_t size)
      : r_(r), peer_(peer), ring_(256, pattern(size, 0)), busy_(256) {}

  // Returns false when the peer, or the ring, takes no more for now.
  bool offer() {
    r_.poll();
    std::erase_if(r_.completions, [&](const Completion& done) { return release(done); });
    const size_t slot = sent % ring_.size();
    if (busy_[slot]) return false;
    copy_bytes(ring_[slot].data(), &sent, sizeof sent);
    const ssize_t result =
        fi_tsend(r_.ep, ring_[slot].data(), ring_[slot].size(), nullptr, peer_, 1, &ring_[slot]);
    if (result == -FI_EAGAIN) return false;
    must(result);
    busy_[slot] = true;
    ++sent;
    return true;
  }
  void send(uint64_t count, Where where = {}) {
    while (sent < count) {
      if (!offer()) relax(where);
    }
  }
  void finish(Where where = {}) {
    r_.poll_until(
        [&] {
          std::erase_if(r_.completions, [&](const Completion& done) { return release(done); });
          return std::ranges::count(busy_, true) == 0;
        },
        where);
  }

  uint64_t sent = 0;

 private:
  bool release(const Completion& done) {
    if ((done.flags & FI_SEND) == 0 || done.err != 0) return false;
    busy_.at(static_cast<Bytes*>(done.op_context) - ring_.data()) = false;
    return true;
  }

  Rank& r_;
  fi_addr_t peer_;
  std::vector<Bytes> ring_;
  std::vector<bool> busy_;
};

void drain(Rank& r, fi_addr_t peer, uint64_t count, size_t size, Where where = {}) {
  Bytes expected = pattern(size, 0);
  Bytes in(size);
  for (uint64_t number = 0; number < count; ++number) {
    copy_bytes(expected.data(), &number, sizeof number);
    must(fi_trecv(r.ep, in.data(), size, nullptr, peer, 1, 0, nullptr), where);
    fi_cq_tagged_entry entry{};
    while (fi_cq_read(r.cq, &entry, 1) != 1) relax(where);
    if (!same(in, expected))
      abandon("message " + std::to_string(number) + " is wrong or out of order", where);
  }
}

// Every rank but 0 floods it until told to stop, and says how much it sent.
void flood_until_told(Rank& r, size_t size) {
  Flood flood(r, 0, size);
  while (!r.has_news(0)) {
    for (int i = 0; i < 64 && flood.offer();) ++i;
    relax();
  }
  r.hear(0);
  r.tell(0, flood.sent);
  flood.finish();
}

void drain_floods(Rank& r, size_t size) {
  for (int peer = 1; peer < r.size; ++peer) r.tell(peer);
  for (int peer = 1; peer < r.size; ++peer) drain(r, peer, r.hear<uint64_t>(peer), size);
  EXPECT_EQ(r.stats().unexpected_bytes, 0U);
}

// Makes this process alone see a node that has a mebibyte left.
bool pretend_memory_is_short() {
  if (unshare(CLONE_NEWNS) != 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0)
    return false;
  const std::string path = testing::TempDir() + "meminfo-" + std::to_string(getpid());
  std::ofstream(path) << "MemAvailable: 1024 kB\n";
  const bool mounted = mount(path.c_str(), "/proc/meminfo", nullptr, MS_BIND, nullptr) == 0;
  unlink(path.c_str());
  return mounted;
}

TEST(Flood, LoansEndAtTheEndpointsShareOfAQuarterOfFreeMemoryAndTheStallIsReported) {
  const auto prepare = [](Process& process) {
    if (process.rank == 0 && !pretend_memory_is_short()) GTEST_SKIP() << "mount namespaces are not allowed";
  };
  run_ranks({.job = with_budget(smallest_budget), .prepare = prepare}, [](Rank& r) {
    r.connect_all();
    if (r.rank == 1) return flood_until_told(r, kib);
    r.poll_until([] { return contains(Process::output(), "is stalled"); });
    r.poll_for(500ms);
    // There are two endpoints at least, and what one has on loan counts as free.
    const uint64_t loaned = r.stats().loaned_bytes;
    EXPECT_GT(loaned, 0U);
    EXPECT_LE(loaned, (mib + loaned) / 4 / 2);
    drain_floods(r, kib);
  });
}

TEST(Regression, unexpected_growth) {
  constexpr size_t kept_bytes = 5 * mib;  // the pools' spare memory, whatever the budget
  const size_t budget = scaled(64 * mib, 8 * mib);
  Job job = over_verbs() ? with_budget(budget) : Job{};
  job.must_warn = {budget_setting};
  run_ranks({.job = job}, [&](Rank& r) {
    r.connect_all();
    if (r.rank == 1) return flood_until_told(r, 4 * kib);
    EXPECT_EQ(r.stats().unexpected_budget_bytes, budget);
    const size_t resident = resident_bytes();
    r.poll_for(3s);
    EXPECT_LE(r.stats().unexpected_peak_bytes, budget * 3 / 2);
    expect_resident_within(resident, budget * 3 / 2 + scaled<size_t>(0, 2 * mib));
    r.poll_until([&] { return r.stats().loaned_bytes > 0; });
    EXPECT_GE(r.stats().unexpected_bytes, budget * 3 / 4);
    drain_floods(r, 4 * kib);
    const auto limit = Clock::now() + 3s;
    const auto returned = [&] {
      return r.stats().pool_pooled_bytes <= kept_bytes && r.stats().loaned_bytes == 0;
    };
    r.poll_until([&] { return returned() || Clock::now() > limit; });
    EXPECT_TRUE(returned()) << r.stats().pool_pooled_bytes << " pooled, " << r.stats().loaned_bytes
                            << " on loan";
    expect_resident_within(resident, 16 * mib);
    ASSERT_EQ(r.warnings().size(), 1U);
    EXPECT_PRED2(contains, r.warnings()[0], r.names[1].port());
  });
}

TEST(Budget, StrictModeLendsNothingAndReportsTheStall) {
  constexpr size_t floor_per_peer = 32 * kib;
  const size_t budget = scaled(8 * mib, 256 * kib);
  Job job = with_budget(budget, scaled(5, 3));
  job.settings["FI_PINION_UNEXPECTED_STRICT"] = "yes";
  job.must_warn = {budget_setting};
  run_ranks({.job = job}, [&](Rank& r) {
    r.connect_all();
    if (r.rank != 0) return flood_until_told(r, 8);
    const size_t resident = resident_bytes();
    while (r.warnings().empty()) r.poll_for(50ms);
    r.poll_for(300ms);
    EXPECT_GE(r.stats().unexpected_bytes, budget * 3 / 4);
    EXPECT_EQ(r.stats().loaned_bytes, 0U);
    expect_resident_within(resident, budget * 5 / 4 + 2 * mib);
    drain_floods(r, 8);
    EXPECT_LE(r.stats().unexpected_peak_bytes, budget + floor_per_peer * (r.size - 1));
  });
}

TEST(Budget, AReceiveForTheLastOfAMillionAndOneCompletes) {
  const uint64_t count = scaled(1'000'000, 4000);
  Job job = over_verbs() ? with_budget(256 * kib) : Job{.may_warn = {budget_setting}};
  job.deadline_s = 120;
  run_ranks({.job = job}, [&](Rank& r) {
    Bytes last = pattern(8, r.rank);
    if (r.rank == 0) {
      for (uint64_t number = 0; number < count; ++number) {
        r.post([&] { return fi_tinject(r.ep, &number, sizeof number, 1, 1); });
      }
      return r.send(1, last, 2);
    }
    r.receive(0, last, 2);
    EXPECT_TRUE(holds(last, 0));
    EXPECT_EQ(r.stats().unexpected_messages, count);
    drain(r, 0, count, 8);
  });
}

// Rank 0 floods 1 and then sends to 2, while 1 waits for 2, who waits for 0.
TEST(Budget, TheThreeRankCycleCompletes) {
  const size_t budget = scaled(64 * mib, 2 * mib);
  Job job = over_verbs() ? with_budget(budget, 3) : Job{.ranks = 3};
  job.must_warn = {budget_setting};
  run_ranks({.job = job}, [&](Rank& r) {
    const uint64_t count = budget / (4 * kib) + 1;
    Bytes token(8);
    if (r.rank == 0) {
      Flood flood(r, 1, 4 * kib);
      flood.send(count);
      flood.finish();
      r.send(2, token);
    } else if (r.rank == 2) {
      r.receive(0, token);
      r.send(1, token);
    } else {
      r.receive(2, token);
      drain(r, 0, count, 4 * kib);
    }
  });
}

TEST(Budget, AMutualFloodFinishesOnTheSmallestOne) {
  Job job = with_budget(smallest_budget);
  job.settings["FI_PINION_UNEXPECTED_STRICT"] = "yes";
  run_ranks({.job = job}, [](Rank& r) {
    std::deque<Bytes> out;
    for (size_t i = 0; i < scaled(800U, 120U); ++i) {
      r.start_send(r.other, out.emplace_back(pattern(size_classes()[i % 7] + 1, i)));
    }
    r.poll_for(quiet_time());
    for (const Bytes& expected : out) {
      Bytes in(expected.size());
      r.receive(r.other, in);
      ASSERT_TRUE(same(in, expected));
    }
    r.complete_all(out.size());
  });
}

TEST(Budget, RmaAndOtherPeersGoOnWhileASenderIsStarved) {
  Job job = with_budget(256 * kib, 3);
  job.settings["FI_PINION_UNEXPECTED_STRICT"] = "yes";
  run_ranks({.job = job}, [](Rank& r) {
    constexpr size_t count = 200;
    Bytes bytes = pattern(4 * kib, r.rank);
    Bytes window(64);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[0];
    r.connect_all();
    if (r.rank == 1) {
      for (size_t i = 0; i < count; ++i) r.start_send(0, bytes, 1);
      r.poll_for(quiet_time());
      EXPECT_LT(r.completions.size(), count);
      must(fi_tinject(r.ep, bytes.data(), 1, 0, 1));
      EXPECT_EQ(r.write(0, pattern(64, 7), target), 0);
    }
    r.barrier();
    if (r.rank != 1) expect_messages_flow(r, 2 - r.rank);
    if (r.rank == 1) r.complete_all(count);
    if (r.rank != 0) return;
    EXPECT_TRUE(holds(window, 7));
    for (size_t i = 0; i < count; ++i) ASSERT_EQ(r.receive(1, bytes, 1).len, bytes.size());
    EXPECT_EQ(r.receive(1, bytes, 1).len, 1U) << "an inject may not overtake";
  });
}

TEST(Budget, CreditOfAnIdlePeerGoesToABusyOne) {
  constexpr size_t budget = mib;
  Job job = with_budget(budget, 3);
  job.settings["FI_PINION_UNEXPECTED_STRICT"] = "yes";
  run_ranks({.job = job}, [](Rank& r) {
    constexpr uint64_t count = budget * 3 / 4 / (4 * kib);
    for (const int sender : {1, 2}) {
      if (r.rank == sender) {
        Flood flood(r, 0, 4 * kib);
        flood.send(count);
        flood.finish();
      } else if (r.rank == 0) {
        await_unexpected(r, count);
        drain(r, sender, count, 4 * kib);
      }
      r.barrier();
    }
  });
}

TEST(Budget, AFullQueueOfSendsGivesEagainAndThenClears) {
  Job job = with_budget(smallest_budget);
  run_ranks({.job = job}, [](Rank& r) {
    Bytes bytes(8);
    r.connect_all();
    if (r.rank == 0) {
      size_t accepted = 0;
      ssize_t result = 0;
      while (accepted < 1'000'000 && (result = fi_tsend(r.ep, bytes.data(), 8, nullptr, 1, 0, &r)) == 0)
        ++accepted;
      EXPECT_EQ(result, -FI_EAGAIN);
      EXPECT_GE(accepted, r.info->tx_attr->size);
      r.tell(1, accepted);
      r.start_send(1, bytes);
      return r.complete_all(accepted + 1);
    }
    const size_t count = r.hear<size_t>(0, Progress::no) + 1;
    for (size_t i = 0; i < count; ++i) r.start_receive(0, bytes);
    r.complete_all(count);
  });
}

}  // namespace
}  // namespace pinion::test
