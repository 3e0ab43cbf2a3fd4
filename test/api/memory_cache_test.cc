// The registration cache, end to end over real verbs.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/wait.h>

#include <cstring>
#include <random>

#include "api/adapter.h"
#include "api/harness/rank.h"
#include "api/memory_privileges.h"

namespace pinion::test {
namespace {

using Span = std::span<uint8_t>;

constexpr int read_write = PROT_READ | PROT_WRITE;
constexpr int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;

class Pinning : public testing::Test {
  void SetUp() override {
    if (!over_verbs()) GTEST_SKIP() << "only the verbs link pins memory";
  }
};

Span map(size_t bytes, void* address = nullptr, int flags = anonymous, int fd = -1) {
  void* pages = mmap(address, bytes, read_write, flags, fd, 0);
  if (pages == MAP_FAILED) abandon("mmap failed");
  return {static_cast<uint8_t*>(pages), bytes};
}

// Pinning goes by pages, so a mark in each shows a stale or missing one, and is quick under emulation.
constexpr size_t mark_bytes = 4 * kib;

void mark(Span bytes, uint64_t seed) {
  for (size_t at = 0; at + sizeof seed <= bytes.size(); at += mark_bytes, seed += uint64_t{1} << 32)
    std::memcpy(bytes.data() + at, &seed, sizeof seed);
}

size_t wrong_marks(Span bytes, uint64_t seed) {
  size_t wrong = 0;
  for (size_t at = 0; at + sizeof seed <= bytes.size(); at += mark_bytes, seed += uint64_t{1} << 32)
    wrong += std::memcmp(bytes.data() + at, &seed, sizeof seed) != 0 ? 1 : 0;
  return wrong;
}

// Both ranks call it, each with its own buffer.
void transfer(Rank& r, Span buffer, uint64_t seed, int from = 0) {
  if (r.rank == from) {
    mark(buffer, seed);
    return r.send(r.other, buffer);
  }
  r.receive(r.other, buffer);
  if (const size_t wrong = wrong_marks(buffer, seed))
    abandon(std::to_string(wrong) + " pages are wrong in transfer " + std::to_string(seed));
}

TEST_F(Pinning, AHundredSendsMakeOneRegistrationAndARemapBringsNewBytes) {
  run_ranks([](Rank& r) {
    const Span buffer = map(mib);
    for (uint64_t i = 1; i <= 100; ++i) transfer(r, buffer, i);
    EXPECT_EQ(r.home->cache_stats().registrations, 1U);
    EXPECT_STREQ(r.home->cache_stats().monitor, "userfaultfd");
    EXPECT_EQ(r.link_stats().zero_copy_bytes, r.rank == 0 ? 0 : 100 * mib);
    must(munmap(buffer.data(), mib));
    transfer(r, map(mib, buffer.data(), anonymous | MAP_FIXED_NOREPLACE), 101);
    EXPECT_EQ(r.home->cache_stats().misses_unmapped, 1U);
    must(r.home->ops->cache_flush(r.domain));
    EXPECT_EQ(r.home->cache_stats().regions, 0U);
  });
}

TEST_F(Pinning, CacheThrashWritesFromSlicesOfOneBufferPinItAFewTimes) {
  run_ranks([](Rank& r) {
    const Span buffer = map(mib);
    const Region region(r.domain, r.rank == 1 ? buffer : map(mark_bytes));
    const Target target = r.exchange(region.target)[1];
    fill(buffer, r.rank);
    r.barrier();
    std::mt19937 random(1);
    for (size_t written = 0; r.rank == 0 && written < 62 * mib;) {
      const size_t length = 100 * kib + random() % (400 * kib);
      const size_t offset =
          std::clamp<size_t>(random() % mib, length / 2, mib - length + length / 2) - length / 2;
      ASSERT_EQ(r.write(1, buffer.subspan(offset, length), target + offset), 0);
      written += length;
    }
    r.barrier();
    EXPECT_TRUE(holds(buffer, 0));
    EXPECT_LE(r.home->cache_stats().registrations, 16U);
  });
}

TEST_F(Pinning, CacheThrashFreshBuffersStayWithinTheBudget) {
  run_ranks({.job = {.settings = {{"FI_PINION_CACHE_MAX_SIZE", "8 MiB"}}}}, [](Rank& r) {
    r.connect_all();
    const uint64_t queues = r.home->cache_stats().pinned_bytes;
    for (uint64_t i = 1; i <= 32; ++i) transfer(r, map(mib), i);
    const fi_pinion_cache_stats stats = r.home->cache_stats();
    EXPECT_LE(stats.peak_pinned_bytes, queues + 8 * mib);
    EXPECT_EQ(stats.evictions, 24U);
  });
}

TEST_F(Pinning, NoMonitorLetsReplacedPagesGoStale) {
  const std::vector<void (*)(Span)> replacements{
      [](Span pages) { map(pages.size(), pages.data(), anonymous | MAP_FIXED); },
      [](Span pages) { must(madvise(pages.data(), pages.size(), MADV_DONTNEED)); },
      [](Span pages) {
        mremap(map(pages.size()).data(), pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
               pages.data());
      },
      [](Span pages) {
        const int id = shmget(IPC_PRIVATE, pages.size(), 0600);
        EXPECT_EQ(shmat(id, pages.data(), SHM_REMAP), pages.data());
        shmctl(id, IPC_RMID, nullptr);
      }};
  for (const char* monitor : {"userfaultfd", "memhooks", "external", "none"}) {
    run_ranks({.job = {.settings = {{"FI_MR_CACHE_MONITOR", monitor}}}}, [&](Rank& r) {
      EXPECT_STREQ(r.home->cache_stats().monitor, monitor);
      uint64_t seed = 0;
      for (const auto replace : replacements) {
        const Span buffer = map(256 * kib);
        for (const int from : {0, 1}) transfer(r, buffer, ++seed, from);
        if (std::string_view(monitor) == "external") r.home->ops->report_unmap(buffer.data(), buffer.size());
        replace(buffer);
        for (const int from : {0, 1}) transfer(r, buffer, ++seed, from);
      }
      EXPECT_EQ(r.home->cache_stats().invalidations,
                std::string_view(monitor) == "none" ? 0 : replacements.size());
    });
  }
}

// Rank 0 sends from and receives into a buffer, replaces its pages, and does both again. Says how many pages
// were wrong the second time, at this rank.
size_t stale_pages_after(Rank& r, void (*replace)(Span)) {
  const Span buffer = map(256 * kib);
  for (const int from : {0, 1}) transfer(r, buffer, 1, from);
  if (r.rank == 0) replace(buffer);
  size_t stale = 0;
  for (const int from : {0, 1}) {
    if (r.rank == from) {
      transfer(r, buffer, 2 + from, from);
    } else {
      r.receive(r.other, buffer);
    }
    stale += wrong_marks(buffer, 2 + from);
  }
  return stale;
}

#if defined(__x86_64__) || defined(__aarch64__)
void discard_by_a_raw_instruction(Span pages) {
  long result = SYS_madvise;
#ifdef __aarch64__
  asm volatile("mov x8, %0; mov x0, %1; mov x1, %2; mov x2, %3; svc #0; mov %0, x0"
               : "+r"(result)
               : "r"(pages.data()), "r"(pages.size()), "i"(MADV_DONTNEED)
               : "x0", "x1", "x2", "x8", "memory");
#else
  asm volatile("syscall"
               : "+a"(result)
               : "D"(pages.data()), "S"(pages.size()), "d"(MADV_DONTNEED)
               : "rcx", "r11", "memory");
#endif
  must(result);
}

TEST_F(Pinning, WithoutUserfaultfdARawCallLeavesNothingStaleUnlessHooksAreNamed) {
  for (const bool named : {false, true}) {
    const Job job =
        named ? Job{.settings = {{"FI_PINION_MONITOR", "memhooks"}}} : Job{.must_warn = {"not cached"}};
    run_ranks({.job = job, .prepare = [](Process&) { deny_userfaultfd(); }}, [named](Rank& r) {
      EXPECT_EQ(stale_pages_after(r, discard_by_a_raw_instruction) != 0, named);
      EXPECT_EQ(r.link_stats().zero_copy_bytes, 512 * kib);
    });
  }
}
#endif

TEST_F(Pinning, GuardPagesLeaveNothingStaleUnlessTheMonitorIsBlind) {
  constexpr int guard_install = 102;
  constexpr int guard_remove = 103;
  if (madvise(nullptr, 0, guard_install) != 0) GTEST_SKIP() << "guard pages need Linux 6.13";
  for (const bool blind : {false, true}) {
    run_ranks({.job = {.settings = {{"FI_PINION_MONITOR", blind ? "external" : "auto"}}}}, [blind](Rank& r) {
      const auto guard_for_a_moment = [](Span pages) {
        for (const int advice : {guard_install, guard_remove})
          must(madvise(pages.data(), pages.size(), advice));
      };
      EXPECT_EQ(stale_pages_after(r, guard_for_a_moment) != 0, blind);
      EXPECT_STREQ(r.home->cache_stats().monitor, blind ? "external" : "userfaultfd");
    });
  }
}

TEST_F(Pinning, AChildHasItsHeapThoughAnotherLibraryCalledForkInit) {
  const auto call_fork_init = [](Process&) {
    must(reinterpret_cast<int (*)()>(dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_fork_init"))());
  };
  run_ranks({.prepare = call_fork_init}, [](Rank& r) {
    const Span buffer = map(256 * kib);
    transfer(r, buffer, 1);
    const Region region(r.domain, buffer.first(mark_bytes));
    const pid_t child = fork();
    if (child == 0) _exit(wrong_marks(buffer, 1) == 0 ? 0 : 1);
    int status = -1;
    EXPECT_TRUE(waitpid(child, &status, 0) == child && status == 0);
    transfer(r, buffer, 2);
  });
}

TEST_F(Pinning, ABlindedMonitorDoesSendStaleData) {
  run_ranks({.job = {.settings = {{"FI_PINION_MONITOR", "external"}}}}, [](Rank& r) {
    const Span buffer = map(256 * kib);
    transfer(r, buffer, 1);
    if (r.rank == 0) return transfer(r, map(buffer.size(), buffer.data(), anonymous | MAP_FIXED), 2);
    r.receive(0, buffer);
    EXPECT_EQ(wrong_marks(buffer, 1), 0U);
  });
}

TEST_F(Pinning, ATruncatedMemfdGoesUncached) {
  run_ranks([](Rank& r) {
    const int file = memfd_create("pages", MFD_CLOEXEC);
    const Span buffer = map(256 * kib, nullptr, MAP_SHARED, file);
    for (uint64_t round = 1; round <= 3; ++round) {
      must(ftruncate(file, 0) | ftruncate(file, 256 * kib));
      transfer(r, buffer, round);
    }
    EXPECT_EQ(r.home->cache_stats().misses_unwatchable, 3U);
  });
}

TEST_F(Pinning, ReadOnlyMemoryIsSentAndLaterReceivedInto) {
  run_ranks([](Rank& r) {
    const Span buffer = map(mib);
    if (r.rank == 0) {
      // Half of it is still the shared page of zeros, which the first write replaces.
      fill(buffer.first(mib / 2), 1);
      must(mprotect(buffer.data(), mib, PROT_READ));
      r.send(1, buffer);
      must(mprotect(buffer.data(), mib, read_write));
    } else {
      r.receive(0, buffer);
      EXPECT_TRUE(holds(buffer.first(mib / 2), 1));
      EXPECT_EQ(r.link_stats().zero_copy_bytes, mib);
    }
    transfer(r, buffer, 2);
    transfer(r, buffer, 3, 1);
    EXPECT_EQ(r.home->cache_stats().misses_more_rights, 1U);
  });
}

TEST_F(Pinning, ForkSystemAndPopenDuringTrafficChangeNothing) {
  for (const Environment& settings : {Environment{}, Environment{{"RDMAV_FORK_SAFE", "1"}}}) {
    run_ranks({.job = {.settings = settings}}, [](Rank& r) {
      const Span buffer = map(512 * kib).subspan(100, 256 * kib);
      for (uint64_t round = 1; round <= 6; ++round) {
        mark(buffer, r.rank == 0 ? round : 0);
        r.rank == 0 ? r.start_send(1, buffer) : r.start_receive(0, buffer);
        if (round % 3 != 0) {
          EXPECT_EQ(round % 3 == 1 ? std::system("exit 0") : pclose(popen("exit 0", "r")), 0);
        } else if (const pid_t child = fork()) {
          int status = -1;
          EXPECT_TRUE(waitpid(child, &status, 0) == child && status == 0);
        } else {
          _exit(munmap(buffer.data() - 100, 512 * kib));
        }
        r.complete(buffer.data());
        EXPECT_EQ(wrong_marks(buffer, round), 0U);
      }
      EXPECT_EQ(r.home->cache_stats().registrations, 1U);
    });
  }
}

TEST_F(Pinning, RegistrationExhaustionLosesNothingAndSaysLittle) {
  const RankJob job{.job = {.may_warn = {"adapter keys"}, .deadline_s = 150},
                    .prepare = [](Process&) { limit_adapter(64, 32 * mib); }};
  const Outcome outcome = run_ranks(job, [](Rank& r) {
    constexpr size_t count = 10'000;
    constexpr size_t bytes = 36 * kib;  // just enough for a rendezvous
    const Span all = map(count * bytes);
    for (size_t i = 0; i < count; ++i) transfer(r, all.subspan(i * bytes, bytes), i + 1);
    transfer(r, all.first(256 * mib), count + 1);
    EXPECT_GT(refused_registrations(), 0U);
    EXPECT_GE(r.home->cache_stats().registrations, count);
  });
  EXPECT_LE(outcome.warnings.size(), 10U);
}

std::function<void(Process&)> as_user_with_memlock(size_t bytes) {
  return [bytes](Process&) {
    const rlimit limit{bytes, bytes};
    must(setrlimit(RLIMIT_MEMLOCK, &limit));
    drop_privileges();
  };
}

TEST_F(Pinning, MemlockCrashEightMebibytesMoveSixtyFourWithoutACopy) {
  run_ranks({.prepare = as_user_with_memlock(8 * mib)}, [](Rank& r) {
    const Span buffer = map(64 * mib);
    transfer(r, buffer, 1);
    EXPECT_EQ(r.link_stats().zero_copy_bytes, r.rank == 0 ? 0 : 64 * mib);
    EXPECT_LE(r.home->cache_stats().budget_bytes, 8 * mib);
    EXPECT_STREQ(r.home->cache_stats().monitor, "userfaultfd");
  });
}

TEST_F(Pinning, MemlockCrashSixtyFourKibibytesStillWork) {
  run_ranks({.job = {.may_warn = {"memlock limit"}}, .prepare = as_user_with_memlock(64 * kib)}, [](Rank& r) {
    for (const int from : {0, 1}) transfer(r, map(mib), 1, from);
    EXPECT_LE(r.home->cache_stats().peak_pinned_bytes, 64 * kib);
  });
}

TEST_F(Pinning, MemlockCrashALimitOfZeroFailsWithTheCure) {
  const Job job{.ranks = 1,
                .must_warn = {"soft 0 bytes, hard 0 bytes", "ulimit -l", "LimitMEMLOCK", "slurm.conf"},
                .may_warn = {""}};
  const Outcome outcome = run_processes(job, [](Process& process) {
    as_user_with_memlock(0)(process);
    const Domain home;
    fid_ep* ep = nullptr;
    EXPECT_EQ(fi_endpoint(home.domain.get(), home.info.get(), &ep, nullptr), -FI_ENOMEM);
  });
  EXPECT_LE(outcome.warnings.size(), 2U);
}

}  // namespace
}  // namespace pinion::test
