// The five failures that Pinion exists to end: each is provoked, and the command must name its cause.
// Those in FailuresWithDevice go through the provider and the kernel's pinning. Their twins need no device,
// and put the same cache over an adapter that only counts.
#include <sys/mman.h>

#include "api/harness/rank.h"
#include "command.h"
#include "engine/engine.h"
#include "engine/peer/peer.h"
#include "memory/cache/registration_cache.h"
#include "observe/trace.h"
#include "unit/base/scratch.h"
#include "unit/engine/memory_link.h"

namespace pinion::test {
namespace {

class SmallAdapter final : public Registrar {
 public:
  explicit SmallAdapter(size_t keys) : free_keys_(keys) {}

  int pin(void* /*address*/, size_t /*length*/, Access /*access*/, MemoryKeys& /*keys*/) noexcept override {
    if (free_keys_ == 0) return ENOMEM;
    --free_keys_;
    return 0;
  }
  void unpin(const MemoryKeys& /*keys*/) noexcept override { ++free_keys_; }
  // Like a real one, it reports limits that other processes have already eaten into.
  [[nodiscard]] RegistrarLimits limits() const noexcept override {
    return {size_t{1} << 20, size_t{1} << 40};
  }

 private:
  size_t free_keys_;
};

// With `at`, new pages replace the old ones there, as happens between a free and the next malloc.
std::span<uint8_t> map_pages(size_t length, void* at = nullptr) {
  void* pages =
      mmap(at, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<uint8_t*>(pages), length};
}

class Failures : public testing::Test {
 protected:
  // Runs `use` on a traced cache in a process of its own, and returns what stat and trace then say.
  std::array<std::string, 2> reports_after(size_t memlock_bytes,
                                           const std::function<void(RegistrationCache&)>& use) {
    const Subject subject([&] {
      start_trace(trace_);
      limit_memlock(memlock_bytes);
      static SmallAdapter adapter(64);
      static RegistrationCache cache(adapter, {});
      use(cache);
    });
    return {stat_of(subject.pid()), run_pinion({"trace", trace_}).out};
  }

  Scratch scratch_;
  std::string trace_ = scratch_.path("trace");
};

TEST_F(Failures, CacheThrash) {
  const auto [stat, trace] = reports_after(8 * mib, [](RegistrationCache& cache) {
    const std::span<uint8_t> buffer = map_pages(mib);
    for (int round = 0; round < 220; ++round) {
      Pin pin;
      ASSERT_EQ(cache.acquire(map_pages(mib, buffer.data()).data(), mib, Access::local_read, pin), 0);
    }
  });
  EXPECT_TRUE(says(stat, {"missed 220 of 220 lookups",
                          "219 of them, a buffer missed because it is unmapped after each use"}));
  EXPECT_TRUE(says(trace, {"(1 MiB) missed 220 times: it is unmapped after each use", "Keep the buffer"}));
}

TEST_F(Failures, RegistrationExhaustion) {
  for (const std::string& report : reports_after(8 * mib, [](RegistrationCache& cache) {
         const std::span<uint8_t> buffers = map_pages(100 * 256 * kib);
         for (size_t index = 0; index < 100; ++index) {
           Pin pin;
           ASSERT_EQ(cache.acquire(&buffers[index * 256 * kib], 8 * kib, Access::local_read, pin), 0);
         }
       })) {
    EXPECT_TRUE(says(report, {"the adapter ran out of keys or translation-table entries", "log_num_mtt"}));
  }
}

TEST_F(Failures, MemlockCrash) {
  const auto [stat, trace] = reports_after(64 * kib, [](RegistrationCache& cache) {
    Pin pin;
    EXPECT_EQ(cache.acquire(map_pages(mib).data(), mib, Access::local_read, pin), -FI_ENOMEM);
  });
  EXPECT_TRUE(says(stat, {"Pinning 1 MiB was refused", "(memlock) was reached", "memlock limit: 64 KiB",
                          "ulimit -l", "LimitMEMLOCK", "slurm.conf"}));
  EXPECT_TRUE(says(trace, {"(memlock) was reached"}));
}

// Starts a window of puts on a real engine. With `lose_them`, their queue forgets them, as a bug would.
void start_puts(size_t count, bool lose_them) {
  const auto address_of = [](uint16_t port) {
    return Address{.ip = {192, 0, 2, 1}, .port = port, .family = AF_INET};
  };
  static MemoryNetwork network;
  static MemoryLink silent_target(network, address_of(2));
  static AddressTable addresses;
  static RegionTable regions;
  static CompletionQueue queue(0);
  static Bytes bytes(32 * kib);
  LinkSet links{address_of(1)};
  auto& link =
      static_cast<MemoryLink&>(*links.links.emplace_back(std::make_unique<MemoryLink>(network, links.name)));
  static const auto engine =
      std::make_unique<Engine>(std::move(links), Settings{}, addresses, regions, Bindings{&queue, &queue});

  const iovec buffer{bytes.data(), bytes.size()};
  const RmaOperation put{
      {&buffer, 1}, bytes.size(), addresses.insert(address_of(2)), FI_WRITE | FI_COMPLETION};
  for (size_t index = 0; index < count; ++index) ASSERT_EQ(engine->rma(engine->member(), put), 0);
  const Peer& peer = *static_cast<Peer*>(link.channels.at(0)->owner);
  if (lose_them) const_cast<TransmitQueue&>(peer.initiator->queue).clear();
  while (engine->stats().listed_peers.get() == 0) engine->progress();
}

TEST_F(Failures, RendezvousLeak) {
  const Subject leaking([] { start_puts(64, true); });
  EXPECT_TRUE(
      says(stat_of(leaking.pid()), {"This is a leak", "64 requests that no queue holds", "64 leaked"}));
  const Subject waiting([] { start_puts(2000, false); });
  EXPECT_TRUE(says(stat_of(waiting.pid()), {"This is a backlog, not a leak", "2,000 write", "0 leaked"}));
}

TEST_F(Failures, UnexpectedGrowth) {
  constexpr size_t count = 600;
  const Job job{.settings = {{"FI_PINION_UNEXPECTED_MAX", "2M"}, {"FI_PINION_UNEXPECTED_STRICT", "yes"}},
                .may_warn = {"FI_PINION_UNEXPECTED"}};
  run_ranks({.job = job}, [](Rank& r) {
    Bytes bytes(4 * kib);
    const auto await_report = [&r](const std::string& phrase) {
      std::string report;
      do {
        r.poll_for(200ms);
      } while (!contains(report = stat_of(getpid()), phrase));
      return report;
    };
    const std::string other = ":" + r.names[r.other].port();
    if (r.rank == 0) {
      for (size_t index = 0; index < count; ++index) r.start_send(1, bytes);
      EXPECT_TRUE(says(await_report("for credit from"),
                       {other + " (process ", "raise its FI_PINION_UNEXPECTED_MAX"}));
      r.barrier();
      r.complete_all(count);
      return;
    }
    EXPECT_TRUE(
        says(await_report("Senders are being held back"),
             {"This is a backlog, not a leak", "before any receive", "of a budget of 2 MiB", other + "."}));
    r.barrier();
    for (size_t index = 0; index < count; ++index) r.receive(0, bytes);
    const std::string drained = stat_of(getpid());
    EXPECT_TRUE(says(drained, {"0 B in 0 messages", "This is a pool, not a leak"}));
    EXPECT_TRUE(omits(drained, "backlog"));
  });
}

class FailuresWithDevice : public Failures {
 protected:
  void SetUp() override {
    if (!over_verbs()) GTEST_SKIP() << "needs an RDMA device and FI_PINION_LINK=verbs";
  }
};

TEST_F(FailuresWithDevice, CacheThrash) {
  constexpr size_t length = 256 * kib;
  run_ranks({.job = {.rank_settings = {{0, {{"FI_PINION_TRACE", trace_}}}}}}, [](Rank& r) {
    const std::span<uint8_t> buffer = map_pages(length);
    for (int round = 0; round < 20; ++round) {
      r.rank == 0 ? r.send(1, map_pages(length, buffer.data())) : void(r.receive(0, buffer));
    }
    const std::string report = stat_of(getpid());
    EXPECT_TRUE(r.rank == 0 ? says(report, {"unmapped after each use"}) : omits(report, "missed"));
  });
  EXPECT_TRUE(
      says(run_pinion({"trace", trace_}).out, {"(256 KiB) missed 20 times: it is unmapped after each use"}));
}

TEST_F(FailuresWithDevice, MemlockCrashInARunningJob) {
  run_processes({.ranks = 1, .must_warn = {"memlock"}, .may_warn = {"copied", "packets"}}, [](Process&) {
    limit_memlock(8 * mib);
    const Domain domain;
    const Region too_large(domain.domain.get(), map_pages(16 * mib));
    EXPECT_TRUE(
        says(stat_of(getpid()), {"Pinning 16 MiB was refused", "(memlock) was reached", "limit: 8 MiB"}));
  });
}

TEST_F(FailuresWithDevice, MemlockCrashBeforeTheJob) {
  const auto doctor_with = [](size_t limit) {
    return run_pinion({"doctor"}, {{{"SLURM_LOCALID", "0"}}, [limit] { limit_memlock(limit); }});
  };
  const Result tiny = doctor_with(64 * kib);
  EXPECT_EQ(tiny.status, 1);
  EXPECT_TRUE(says(tiny.out, {"PROBLEM  memlock", "The limit is 64 KiB under Slurm", "pinned 64 KiB",
                              "PropagateResourceLimitsExcept=MEMLOCK", "1 problem"}));
  EXPECT_TRUE(says(doctor_with(0).out, {"PROBLEM  memlock", "pinned nothing"}));
  const Result small = doctor_with(8 * mib);
  EXPECT_EQ(small.status, 0);
  EXPECT_TRUE(says(small.out, {"warning  memlock", "pinned 8 MiB", "intact over verbs"}));
}

}  // namespace
}  // namespace pinion::test
