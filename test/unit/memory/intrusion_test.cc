// The other contract of every monitor: the program behaves as it would without one.
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <thread>

#include "base/os/compat.h"
#include "memory/mappings.h"
#include "memory/monitor/syscall_patch.h"
#include "unit/memory/monitors.h"

namespace pinion::test {
namespace {

class NeverIntrusive : public MonitorTest {};

INSTANTIATE_TEST_SUITE_P(Monitor, NeverIntrusive, every_monitor, name_of_monitor);

void touch(RegistrationCache& cache, Span buffer) {
  Pin pin;
  must(cache.acquire(buffer.data(), buffer.size(), Access::local_write, pin));
}

int exit_status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST_P(NeverIntrusive, MremapWorksOnAMappingOfWhichASliceIsCached) {
  run([](Rig& rig) {
    const Span old = map_apart(16 * page);
    EXPECT_TRUE(rig.transfers(old.subspan(4 * page, 4 * page)));
    fill(old, 5);
    rig.announce(old);
    void* moved = mremap(old.data(), old.size(), 64 * page, MREMAP_MAYMOVE);
    ASSERT_NE(moved, MAP_FAILED) << "errno " << errno;
    const Span grown(static_cast<uint8_t*>(moved), 64 * page);
    EXPECT_TRUE(holds(grown.first(old.size()), 5));
    // Untouched pages fault as usual, whether the program or the kernel comes first.
    EXPECT_TRUE(all_zero(grown.subspan(20 * page, page)));
    const FileDescriptor zeros(open("/dev/zero", O_RDONLY | O_CLOEXEC));
    EXPECT_EQ(read(zeros.get(), &grown[30 * page], page), static_cast<ssize_t>(page));
    EXPECT_TRUE(rig.transfers(grown));
  });
}

TEST_P(NeverIntrusive, ReallocKeepsTheBytes) {
  run([](Rig& rig) {
    size_t bytes = 256 * kib;
    auto* block = static_cast<uint8_t*>(std::malloc(bytes));
    for (int round = 0; round < 6; ++round) {
      const Span slice(block + page, 8 * page);
      EXPECT_TRUE(rig.transfers(slice));
      rig.announce(slice);
      block = static_cast<uint8_t*>(std::realloc(block, bytes *= 2));
      EXPECT_TRUE(holds({block + page, 8 * page}, rig.seed));
    }
    std::free(block);
  });
}

TEST_P(NeverIntrusive, CallsKeepTheirResultsAndErrno) {
  run([](Rig& rig) {
    const Span buffer = map_apart(4 * page);
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(munmap(&buffer[1], page), -1);
    EXPECT_EQ(errno, EINVAL);
    EXPECT_EQ(mremap(buffer.data(), buffer.size(), 2 * buffer.size(), 0), MAP_FAILED);
    EXPECT_EQ(errno, ENOMEM);
    const FileDescriptor self(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
    EXPECT_EQ(syscall(SYS_process_madvise, self.get(), &buffer[0] - page, 1L, madv_guard_install, 0), -1);
    EXPECT_EQ(errno, EFAULT);
    errno = EDOM;
    EXPECT_EQ(madvise(buffer.data(), page, MADV_DONTNEED), 0);
    EXPECT_EQ(syscall(SYS_getpid), getpid());
    EXPECT_EQ(errno, EDOM);
  });
}

TEST_P(NeverIntrusive, DeregistrationMayFreeWatchedMemory) {
  with_real_pins(GetParam(), [] {
    FakeRegistrar registrar;
    RegistrationCache cache(registrar, with_monitor(GetParam()));
    const Span all = map_apart(512 * mib);
    registrar.after_unpin = [&] { must(madvise(all.last(page).data(), page, MADV_DONTNEED)); };
    const Span buffer = all.first(all.size() - page);
    touch(cache, buffer);
    if (GetParam() == MonitorChoice::external) report_unmap(buffer.data(), buffer.size());
    must(munmap(buffer.data(), buffer.size()));
    for (cache.collect(); registrar.keys_now != 0; cache.collect()) relax();
  });
}

TEST_P(NeverIntrusive, CyclingAlternatePagesAddsNoMappings) {
  with_real_pins(GetParam(), [] {
    FakeRegistrar registrar;
    Settings settings = with_monitor(GetParam());
    settings.cache_max_count = 100;
    RegistrationCache cache(registrar, settings);
    const size_t count = rounds(100'000);
    const Span all = map_apart(2 * count * page);
    const size_t before = count_mappings();
    for (size_t i = 0; i < count; ++i) touch(cache, all.subspan(2 * i * page, page));
    EXPECT_LE(count_mappings(), before + 32);
    EXPECT_EQ(registrar.keys_now, caches() ? 100U : 0U);
  });
}

TEST_P(NeverIntrusive, AGrowingHeapAddsNoMappings) {
  if (sanitized) GTEST_SKIP() << "needs the C library's malloc";
  with_real_pins(GetParam(), [] {
    FakeRegistrar registrar;
    RegistrationCache cache(registrar, with_monitor(GetParam()));
    const size_t before = count_mappings();
    std::vector<Bytes> blocks;
    for (int i = 0; i < 400; ++i) touch(cache, blocks.emplace_back(100 * kib));
    EXPECT_LE(count_mappings(), before + 32);
  });
}

TEST_P(NeverIntrusive, ForkSystemAndPopenLeaveTheParentWorking) {
  run([](Rig& rig) {
    const Span buffer = map_apart(4 * page);
    for (size_t round = 0; round < rounds(60); ++round) {
      ASSERT_TRUE(rig.transfers(buffer));
      if (round % 3 == 0) {
        const pid_t child = fork();
        if (child == 0) _exit(munmap(buffer.data(), buffer.size()));
        EXPECT_EQ(exit_status_of(child), 0);
      } else {
        EXPECT_EQ(round % 3 == 1 ? std::system("exit 0") : pclose(popen("exit 0", "r")), 0);
      }
      ASSERT_TRUE(rig.transfers(buffer));
      rig.announce(buffer);
      remap(buffer);
    }
    EXPECT_EQ(rig.cache.stats().hits.get(), caches() ? rounds(60) : 0);
  });
}

TEST_P(NeverIntrusive, AChildForgetsTheCacheAndCanStartItsOwn) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer allows no new thread after a fork";
#endif
  with_real_pins(GetParam(), [] {
    FakeRegistrar registrar;
    auto cache = std::make_unique<RegistrationCache>(registrar, with_monitor(GetParam()));
    const Span buffer = map_apart(4 * page);
    Pin held;
    must(cache->acquire(buffer.data(), buffer.size(), Access::local_write, held));
    const pid_t child = fork();
    if (child == 0) {
      Pin pin;
      const bool refused = cache->acquire(buffer.data(), buffer.size(), Access::local_write, pin) != 0;
      held.reset();
      cache.reset();
      const bool parents_key_lives = registrar.keys_now == 1 && pin_stats().pinned_bytes.get() == 0;
      Rig own(GetParam());
      const bool before = own.transfers(buffer);
      own.announce(buffer);
      remap(buffer);
      _exit(refused && parents_key_lives && before && own.transfers(buffer) ? 0 : 1);
    }
    EXPECT_EQ(exit_status_of(child), 0);
    EXPECT_EQ(pin_stats().pinned_bytes.get(), buffer.size());
  });
}

TEST_P(NeverIntrusive, UnmapsReturnAfterCloseThoughARawChildHoldsOurDescriptors) {
  if (sanitized) GTEST_SKIP() << "sanitizers do not follow a raw clone";
  with_real_pins(GetParam(), [] {
    const Span buffer = map_apart(4 * page);
    std::array<int, 2> alive{};
    must(pipe(alive.data()));
    pid_t child = 0;
    {
      Rig rig(GetParam());
      EXPECT_TRUE(rig.transfers(buffer));
      child = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
      if (child == 0) _exit(close(alive[1]) + static_cast<int>(read(alive[0], buffer.data(), 1)));
    }
    must(munmap(buffer.data(), buffer.size()));
    close(alive[1]);
    EXPECT_EQ(exit_status_of(child), 0);
  });
}

TEST_P(NeverIntrusive, StartsAndStopsWhileThreadsMapAndUnmap) {
  with_real_pins(GetParam(), [] {
    pin_stats();  // opens the statistics segment, which stays
    const size_t descriptors = open_descriptors();
    std::atomic<size_t> unmaps = 0;
    {
      std::vector<std::jthread> threads;
      for (int i = 0; i < 4; ++i)
        threads.emplace_back([&](const std::stop_token& stop) {
          while (!stop.stop_requested())
            must(munmap(mmap(nullptr, page, read_write, anonymous, -1, 0), page)), ++unmaps;
        });
      while (unmaps < 100) relax();
      for (size_t round = 0; round < rounds(20); ++round) {
        FakeRegistrar registrar;
        RegistrationCache cache(registrar, with_monitor(GetParam()));
        touch(cache, map_apart(page));
      }
    }
    EXPECT_EQ(open_descriptors(), descriptors);
  });
}

// Run by the test below, under each allocator.
TEST_P(NeverIntrusive, ThreadsSendFreshAllocations) {
  if (GetParam() == MonitorChoice::memhooks && sanitized)
    GTEST_SKIP() << "needs the C library's system calls";
  with_real_pins(GetParam(), [] {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < 4; ++i)
      threads.emplace_back([i] {
        Rig rig(GetParam());
        for (size_t round = 0; round < rounds(100); ++round) {
          const size_t bytes = (32 * kib << (round + i) % 9) + round;
          const std::unique_ptr<uint8_t[]> block(new uint8_t[bytes]);
          const Span slice(block.get() + bytes / 2, 3 * page);
          ASSERT_TRUE(rig.transfers(slice));
          rig.announce(slice);
        }
      });
  });
}

struct Allocator {
  const char* name;
  const char* library;
  const char* purge_at_once;

  friend void PrintTo(const Allocator& allocator, std::ostream* out) { *out << allocator.name; }
};

class UnderAllocator : public testing::TestWithParam<Allocator> {};

INSTANTIATE_TEST_SUITE_P(
    Preloaded, UnderAllocator,
    testing::Values(Allocator{"jemalloc", "libjemalloc.so.2",
                              "MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0,tcache:false"},
                    Allocator{"tcmalloc", "libtcmalloc_minimal.so.4", "TCMALLOC_AGGRESSIVE_DECOMMIT=true"},
                    Allocator{"mimalloc", "libmimalloc.so.2",
                              "MIMALLOC_PAGE_RESET=1 MIMALLOC_DECOMMIT_DELAY=0 MIMALLOC_PURGE_DELAY=0"},
                    Allocator{"one_that_always_unmaps", UNMAPPING_MALLOC, ""}),
    testing::PrintToStringParamName());

TEST_P(UnderAllocator, NothingDeadlocksOrGoesStale) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's malloc cannot be replaced";
  const std::string command = std::string("exec timeout 100 env -u GTEST_OUTPUT LD_PRELOAD=\"$LIBRARY\" ") +
                              GetParam().purge_at_once + " /proc/" + std::to_string(getpid()) +
                              "/exe --gtest_filter='*ThreadsSendFreshAllocations/*-*/none' 2>&1";
  setenv("LIBRARY", GetParam().library, 1);
  FILE* child = popen(command.c_str(), "r");
  std::string output;
  for (int c = 0; (c = std::fgetc(child)) != EOF;) output += static_cast<char>(c);
  const int status = pclose(child);
  if (contains(output, "cannot be preloaded")) GTEST_SKIP() << GetParam().library << " is not installed";
  EXPECT_EQ(status, 0) << output;
  if (contains(output, "SKIPPED")) GTEST_SKIP() << "a monitor is not allowed here";
  EXPECT_TRUE(contains(output, "] 3 tests.")) << output;
}

}  // namespace
}  // namespace pinion::test
