// The contract of every monitor: whatever replaces pages, transfers use the new ones.
#include <malloc.h>
#include <pthread.h>
#include <sys/shm.h>

#include <array>
#include <csignal>
#include <fstream>
#include <semaphore>
#include <thread>

#include "base/os/compat.h"
#include "memory/monitor/unmap_log.h"
#include "unit/memory/monitors.h"
#include "unit/memory/replacements.h"

namespace pinion::test {
namespace {

class NeverStale : public MonitorTest {
 protected:
  // Memory that no monitor vouches for gives right data, without a hit or a warning.
  static void expect_uncached(Rig& rig, Span buffer, const std::function<void()>& replace) {
    EXPECT_TRUE(rig.transfers(buffer));
    replace();
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(rig.cache.stats().regions.get(), 0U);
    EXPECT_EQ(misses(rig.cache, caches() ? MissReason::unwatchable : MissReason::no_monitor),
              rig.cache.stats().registrations.get());
  }
};

INSTANTIATE_TEST_SUITE_P(Monitor, NeverStale, every_monitor, name_of_monitor);

TEST_P(NeverStale, AfterAnyReplacementOfPages) {
  run([](Rig& rig) {
    for (const Replacement& way : replacements()) {
      if (way.route == Replacement::raw_call && rig.monitor == MonitorChoice::memhooks) continue;
      const uint64_t invalidations = rig.cache.stats().invalidations.get();
      EXPECT_TRUE(survives(rig, way));
      EXPECT_EQ(rig.cache.stats().invalidations.get() - invalidations, caches() ? 1U : 0U) << way.name;
    }
  });
}

// The control below and the test above include these ways too, but say nothing where the kernel lacks them.
TEST_P(NeverStale, AfterGuardPagesWhileOtherBuffersStayCached) {
  if (!has_guard_pages()) GTEST_SKIP() << "guard pages need Linux 6.13";
  run([](Rig& rig) {
    const Span other = map_apart(4 * page);
    EXPECT_TRUE(rig.transfers(other));
    for (const Replacement& way : guard_page_replacements()) EXPECT_TRUE(survives(rig, way));
    const uint64_t hits = rig.cache.stats().hits.get();
    EXPECT_TRUE(rig.transfers(other));
    EXPECT_EQ(rig.cache.stats().hits.get() - hits, caches() ? 1U : 0U);
  });
}

TEST(BlindedMonitor, SendsStaleDataAfterEveryReplacement) {
  with_real_pins(MonitorChoice::external, [] {
    Rig rig(MonitorChoice::external);
    for (const Replacement& way : replacements()) EXPECT_FALSE(survives(rig, way, true)) << way.name;
    EXPECT_FALSE(survives_negative_sbrk(rig, true));
  });
}

TEST_P(NeverStale, WhenANeighbourIsWatchedAfterAnUnreportedReplacement) {
  run([](Rig& rig) {
    const Span both = map_apart(8 * page);
    const Span buffer = both.first(4 * page);
    EXPECT_TRUE(rig.transfers(buffer));
    rig.announce(both);
    replacements().back().replace(both);
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(rig.transfers(both.last(2 * page)));
    EXPECT_TRUE(rig.transfers(buffer));
  });
}

TEST_P(NeverStale, ForOverlappingRegionsWhileOneIsInFlight) {
  run([](Rig& rig) {
    const Span all = map_apart(16 * page);
    const std::array slices{all.subspan(0, 4 * page + 8), all.subspan(4 * page + 8, 100),
                            all.subspan(4 * page + 200, 6 * page)};
    for (const Span slice : slices) EXPECT_TRUE(rig.transfers(slice));
    fill(slices[0], 77);
    Pin in_flight;
    must(rig.cache.acquire(slices[0].data(), slices[0].size(), Access::local_write, in_flight));
    rig.announce(all.subspan(4 * page, page));
    remap(all.subspan(4 * page, page));
    rig.cache.collect();
    Bytes wire(slices[0].size());
    rig.registrar.send(in_flight.keys(), slices[0].data(), wire);
    EXPECT_TRUE(holds(wire, 77));
    for (const Span slice : slices) EXPECT_TRUE(rig.transfers(slice));
  });
}

TEST_P(NeverStale, WhenAnEvictedRegionSharedAPageWithALiveOne) {
  run([](Rig& rig) {
    const Span all = map_apart(8 * page);
    const Span low = all.first(3 * page + 10);
    const Span high = all.subspan(low.size());
    EXPECT_TRUE(rig.transfers(high));
    Pin keep;
    must(rig.cache.acquire(low.data(), low.size(), Access::local_write, keep));
    rig.cache.flush();
    keep.reset();
    rig.announce(all.subspan(3 * page, page));
    must(madvise(&all[3 * page], page, MADV_DONTNEED));
    EXPECT_TRUE(rig.transfers(low));
  });
}

TEST_P(NeverStale, AfterLazyFreeAndPageOutButHarmlessAdviceCostsNothing) {
  run([](Rig& rig) {
    const Span buffer = map_apart(8 * page);
    EXPECT_TRUE(rig.transfers(buffer));
    must(madvise(buffer.data(), buffer.size(), MADV_WILLNEED));
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(rig.cache.stats().hits.get(), caches() ? 1U : 0U);
    rig.announce(buffer);
    must(madvise(buffer.data(), buffer.size(), MADV_FREE));
    must(madvise(buffer.data(), buffer.size(), MADV_PAGEOUT));
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(misses(rig.cache, MissReason::unmapped), caches() ? 1U : 0U);
  });
}

TEST_P(NeverStale, AfterFreeOfALargeBlock) {
  if (sanitized) GTEST_SKIP() << "needs the C library's malloc";
  run([](Rig& rig) {
    for (int round = 0; round < 4; ++round) {
      const Span buffer(static_cast<uint8_t*>(std::malloc(64 * mib)), 4 * page);
      EXPECT_TRUE(rig.transfers(buffer));
      rig.announce(buffer);
      std::free(buffer.data());
    }
    EXPECT_EQ(misses(rig.cache, MissReason::unmapped) != 0, caches()) << "malloc never reused the address";
  });
}

TEST_P(NeverStale, AfterTheHeapIsTrimmed) {
  if (sanitized) GTEST_SKIP() << "needs the C library's malloc";
  run([](Rig& rig) {
    mallopt(M_MMAP_THRESHOLD, 16 * mib);
    for (int round = 0; round < 4; ++round) {
      auto* block = static_cast<uint8_t*>(std::malloc(4 * mib));
      const Span buffer(block + 3 * mib, 4 * page);
      EXPECT_TRUE(rig.transfers(buffer));
      rig.announce(buffer);
      std::free(block);
      malloc_trim(0);
    }
    EXPECT_EQ(misses(rig.cache, MissReason::unmapped) != 0, caches()) << "malloc never reused the address";
  });
}

TEST_P(NeverStale, AfterNegativeSbrk) {
  run([](Rig& rig) { EXPECT_TRUE(survives_negative_sbrk(rig)); });
}

TEST_P(NeverStale, WhenOneCachedBufferIsMovedOntoAnother) {
  run([](Rig& rig) {
    const Span from = map_apart(4 * page);
    const Span to = map_apart(4 * page);
    for (const Span buffer : {from, to}) {
      EXPECT_TRUE(rig.transfers(buffer));
      rig.announce(buffer);
    }
    ASSERT_EQ(mremap(from.data(), from.size(), to.size(), MREMAP_MAYMOVE | MREMAP_FIXED, to.data()),
              to.data());
    map_into_hole(from);
    for (const Span buffer : {to, from}) EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(rig.cache.stats().invalidations.get(), caches() ? 2U : 0U);
  });
}

TEST_P(NeverStale, WhenAMemfdIsTruncatedOrPunched) {
  run([](Rig& rig) {
    const FileDescriptor file(memfd_create("pages", MFD_CLOEXEC));
    const auto bytes = static_cast<off_t>(4 * page);
    must(ftruncate(file.get(), bytes));
    for (const int sharing : {MAP_SHARED, MAP_PRIVATE}) {
      const Span buffer(static_cast<uint8_t*>(mmap(nullptr, 4 * page, read_write, sharing, file.get(), 0)),
                        4 * page);
      expect_uncached(rig, buffer, [&] { must(ftruncate(file.get(), 0) | ftruncate(file.get(), bytes)); });
      if (sharing == MAP_SHARED)
        expect_uncached(rig, buffer, [&] { must(madvise(buffer.data(), buffer.size(), MADV_REMOVE)); });
    }
  });
}

TEST_P(NeverStale, WhenASystemVSegmentIsExchanged) {
  if (!can_pin_system_v()) GTEST_SKIP() << "this kernel's io_uring cannot pin System V memory";
  run([](Rig& rig) {
    const auto attach = [](void* address) {
      const int id = shmget(IPC_PRIVATE, 4 * page, 0600);
      void* attached = shmat(id, address, 0);
      shmctl(id, IPC_RMID, nullptr);
      return static_cast<uint8_t*>(attached);
    };
    const Span buffer(attach(nullptr), 4 * page);
    expect_uncached(rig, buffer, [&] {
      must(shmdt(buffer.data()));
      ASSERT_EQ(attach(buffer.data()), buffer.data());
    });
  });
}

TEST_P(NeverStale, WhenAnAddressChangesItsKindOfMapping) {
  run([](Rig& rig) {
    const Span buffer = map_apart(4 * page);
    EXPECT_TRUE(rig.transfers(buffer));
    const auto become = [&](int flags) {
      rig.announce(buffer);
      must(munmap(buffer.data(), buffer.size()));
      map_into_hole(buffer, flags);
      EXPECT_TRUE(rig.transfers(buffer));
      EXPECT_TRUE(rig.transfers(buffer));
    };
    become(MAP_SHARED | MAP_ANONYMOUS);
    EXPECT_EQ(rig.cache.stats().hits.get(), 0U);
    become(anonymous);
    EXPECT_EQ(rig.cache.stats().hits.get(), caches() ? 1U : 0U);
  });
}

TEST_P(NeverStale, ForABufferThatSpansTwoMappings) {
  run([](Rig& rig) {
    const Span buffer = map_apart(11 * page);
    const Span tail = buffer.last(4 * page);
    must(madvise(tail.data(), tail.size(), MADV_DONTDUMP));
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(rig.cache.stats().hits.get(), caches() ? 1U : 0U);
    rig.announce(tail);
    remap(tail);
    EXPECT_TRUE(rig.transfers(buffer));
  });
}

TEST_P(NeverStale, ForAnUnalignedSliceOfHugePages) {
  run([](Rig& rig) {
    void* huge = mmap(nullptr, 2 * mib, read_write, anonymous | MAP_HUGETLB, -1, 0);
    if (huge == MAP_FAILED) GTEST_SKIP() << "no huge pages are reserved";
    const Span whole(static_cast<uint8_t*>(huge), 2 * mib);
    const Span slice = whole.subspan(12345, 100 * kib);
    for (int round = 0; round < 2; ++round) {
      EXPECT_TRUE(rig.transfers(slice));
      EXPECT_TRUE(rig.transfers(slice));
      rig.announce(whole);
      must(munmap(huge, whole.size()));
      map_into_hole(whole, anonymous | MAP_HUGETLB);
    }
    EXPECT_EQ(rig.cache.stats().hits.get(), caches() ? 2U : 0U);
  });
}

TEST_P(NeverStale, WhenMoreUnmapsHappenThanTheLogHolds) {
  run([](Rig& rig) {
    const Span buffer = map_apart(4 * page);
    EXPECT_TRUE(rig.transfers(buffer));
    rig.announce(buffer);
    remap(buffer);
    const Span other = map_apart(page);
    for (uint64_t i = 0; i < unmap_log_capacity; ++i) report_unmap(other.data(), other.size());
    EXPECT_TRUE(rig.transfers(buffer));
  });
}

// The monitor's thread, if there is one, then runs only when no other wants the core.
void starve_monitor() {
  for (const pid_t thread : threads_of_process()) {
    std::string name;
    std::ifstream("/proc/self/task/" + std::to_string(thread) + "/comm") >> name;
    const sched_param priority{};
    if (name == "pinion-unmaps") must(sched_setscheduler(thread, SCHED_IDLE, &priority));
  }
}

TEST_P(NeverStale, InRacesWithAnotherThreadsUnmap) {
  run([](Rig& rig) {
    const Span buffer = map_apart(page);
    const size_t count = rounds(rig.monitor == MonitorChoice::userfaultfd ? 10'000 : 1000);
    starve_monitor();
    std::counting_semaphore<> go(0);
    std::atomic<bool> done = false;
    std::thread unmapper([&] {
      for (size_t round = 0; round < count; ++round) {
        go.acquire();
        rig.announce(buffer);
        must(munmap(buffer.data(), buffer.size()));
      }
      done = true;
    });
    size_t stale = 0;
    for (size_t round = 0; round < count; ++round) {
      stale += rig.transfers(buffer) ? 0 : 1;
      go.release();
      while (mmap(buffer.data(), page, read_write, anonymous | MAP_FIXED_NOREPLACE, -1, 0) == MAP_FAILED)
        usleep(1);
    }
    while (!done) stale += rig.transfers(buffer) ? 0 : 1;
    unmapper.join();
    EXPECT_EQ(stale, 0U);
  });
}

TEST_P(NeverStale, WhileAProfilerSignalsEveryThread) {
  run([](Rig& rig) {
    struct sigaction action {};
    action.sa_handler = [](int) {};
    must(sigaction(SIGPROF, &action, nullptr));
    const std::vector<pid_t> threads = threads_of_process();
    const std::jthread profiler([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); usleep(200))
        for (const pid_t thread : threads) syscall(SYS_tgkill, getpid(), thread, SIGPROF);
    });
    const Span buffer = map_apart(2 * page);
    for (size_t round = 0; round < rounds(2000); ++round) {
      ASSERT_TRUE(rig.transfers(buffer));
      rig.announce(buffer);
      remap(buffer);
    }
  });
}

TEST_P(NeverStale, OnTheStacksOfThreadsThatComeAndGo) {
  run([](Rig& rig) {
    for (int round = 0; round < 4; ++round) {
      std::thread([&] {
        std::array<uint8_t, 128 * kib> stack;
        EXPECT_TRUE(rig.transfers(stack));
        rig.announce(stack);
      }).join();
    }
    std::array<uint8_t, 128 * kib> stack;
    EXPECT_TRUE(rig.transfers(stack));
  });
}

}  // namespace
}  // namespace pinion::test
