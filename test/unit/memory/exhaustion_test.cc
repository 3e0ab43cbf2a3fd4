// What happens when pinning fails, and what the user is told.
#include <fcntl.h>
#include <rdma/fi_errno.h>
#include <sys/file.h>

#include "base/os/system.h"
#include "memory/budget/free_ram.h"
#include "memory/mappings.h"
#include "observe/log.h"
#include "unit/memory/books.h"

namespace pinion::test {
namespace {

using enum Access;

int try_prefix(Books& books, Span buffer) {
  Pin pin;
  return books.cache.acquire_prefix(buffer.data(), buffer.size(), remote_read, pin);
}

TEST(RegistrationExhaustion, ASmallAdapterCarriesEverythingWithoutAWarning) {
  without_memlock([] {
    Books books(1024 * mib);
    books.registrar.max_keys = 64;
    books.registrar.max_bytes = 32 * mib;
    const Span all = map_apart(size_t{10'000} * 64 * kib);
    const Span reused = map_apart(mib);
    books.send(reused);
    for (size_t at = 0; at < all.size(); at += 64 * kib) {
      books.send(all.subspan(at, 40 * kib));
      books.send(reused);
    }
    EXPECT_EQ(books.registrar.pins, 10'000U + 1);
    const Span huge = map_apart(256 * mib);
    for (int i = 0; i < 2; ++i) EXPECT_GE(books.send(huge), 8U);
    EXPECT_GT(books.cache.stats().evictions.get(), 9000U);
    EXPECT_EQ(books.cache.stats().failures.get(), 0U);
  });
}

TEST(RegistrationExhaustion, ChunksShrinkToWhatTheAdapterHasLeft) {
  without_memlock([] {
    Books books;
    books.registrar.max_bytes = 100 * kib;
    EXPECT_GE(books.send(map_apart(mib)), 11U);
    EXPECT_GT(books.cache.stats().chunked.get(), 0U);
  });
}

TEST(RegistrationExhaustion, NoRegionExceedsTheAdaptersLargest) {
  without_memlock([] {
    FakeRegistrar registrar;
    registrar.advertised.max_region_bytes = 256 * kib;
    RegistrationCache cache(registrar, Books::sized(64 * mib));
    const Span buffer = map_apart(mib);
    Pin pin;
    must(cache.acquire_prefix(buffer.data(), buffer.size(), remote_read, pin));
    EXPECT_EQ(pin.covered_from(buffer.data(), remote_read), 256 * kib);
  });
}

TEST(RegistrationExhaustion, AMillionFailuresTakeAFewLinesAndEndWithTheirCount) {
  const size_t count = rounds(1'000'000) + 7;
  const Outcome outcome = without_memlock(
      [&] {
        Books books;
        books.registrar.max_keys = 0;
        const Span buffer = map_apart(4 * page);
        size_t refused = 0;
        for (size_t i = 0; i < count; ++i) refused += try_prefix(books, buffer) == -FI_ENOMEM ? 1 : 0;
        EXPECT_EQ(refused, count);
        log_repeat_counts();
      },
      {"adapter keys", "Cannot allocate memory", std::to_string(4 * page) + " more are wanted",
       "seen " + std::to_string(count) + " times"});
  EXPECT_LE(outcome.warnings.size(), 10U);
}

TEST(RegistrationExhaustion, MakeRoomEvictsAndThenReports) {
  without_memlock(
      [] {
        Books books;
        books.send(map_apart(mib));
        EXPECT_TRUE(books.cache.make_room(page));
        EXPECT_EQ(books.registrar.keys_now, 0U);
        EXPECT_TRUE(Process::warnings().empty());
        EXPECT_FALSE(books.cache.make_room(page));
      },
      {"adapter keys"});
}

TEST(RegistrationExhaustion, RunningOutOfMappingsNamesTheSysctl) {
  if (sanitized || max_mappings() > 100'000) GTEST_SKIP() << "cannot use up vm.max_map_count here";
  without_memlock(
      [] {
        Books books;
        const Span all = map_apart(2 * max_mappings() * page);
        for (size_t at = page; mprotect(&all[at], page, PROT_READ) == 0;) at += 2 * page;
        books.registrar.before_pin = [](Range, Access) { return EAGAIN; };
        EXPECT_EQ(try_prefix(books, all.first(page)), -FI_ENOMEM);
        must(munmap(all.data(), all.size()));
      },
      {"vm.max_map_count"});
}

TEST(RegistrationExhaustion, ABudgetThatIsAllInUseNamesItsSetting) {
  without_memlock(
      [] {
        Books books(mib);
        const Span all = map_apart(2 * mib);
        std::vector<Pin> held;
        for (Pin pin;
             books.cache.acquire_prefix(&all[held.size() * 256 * kib], 256 * kib, remote_read, pin) == 0;)
          held.push_back(std::move(pin));
        EXPECT_EQ(held.size(), 4U);
        held.pop_back();
        EXPECT_EQ(try_prefix(books, all.last(256 * kib)), 0);
      },
      {"Raise FI_PINION_CACHE_MAX_SIZE"});
}

TEST(MemlockCrash, EightMebibytesHoldTwoLinksAndMoveSixtyFour) {
  with_memlock(8 * mib, [] {
    Books books(1024 * mib);
    const auto open_link = [&] {
      const Span buffers = map_apart(books.cache.queue_allowance() / page * page);
      Pin pin;
      must(books.cache.register_queue(buffers.data(), buffers.size(), local_write, pin));
      return pin;
    };
    const Pin first = open_link();
    const Span reused = map_apart(2 * mib).subspan(16, mib);
    for (int i = 0; i < 3; ++i) EXPECT_EQ(books.send(reused), 1U);
    EXPECT_EQ(books.cache.stats().registrations.get(), 1U);
    books.send(map_apart(64 * mib));
    const Pin second = open_link();
    books.send(map_apart(64 * mib));
    EXPECT_LE(pin_stats().peak_bytes.get(), 8 * mib);
    EXPECT_EQ(books.registrar.attempts, books.registrar.pins);
  });
}

TEST(MemlockCrash, ATinyLimitStillPinsInChunks) {
  with_memlock(64 * kib, [] {
    Books books;
    EXPECT_GE(books.send(map_apart(mib)), 16U);
    EXPECT_LE(pin_stats().peak_bytes.get(), 64 * kib);
  });
}

TEST(MemlockCrash, OneLineNamesHostLimitsBytesAndCures) {
  const Outcome outcome = with_memlock(
      0,
      [] {
        Books books;
        const Span buffer = map_apart(mib).first(123'456);
        for (int i = 0; i < 100; ++i) EXPECT_EQ(try_prefix(books, buffer), -FI_ENOMEM);
        EXPECT_EQ(pin_stats().last_failure.get(), static_cast<uint64_t>(PinFailure::memlock));
      },
      {"memlock limit on " + host_name(), "soft 0 bytes, hard unlimited",
       "0 bytes are pinned and 123456 more", "ulimit -l unlimited", "LimitMEMLOCK=infinity", "slurm.conf"});
  EXPECT_EQ(outcome.warnings.size(), 1U);
}

TEST(SparseRegion, ThatNeedsMoreThanItsShareOfRamIsPinnedByOneProcessAtATime) {
  if (online_cores() < 2) GTEST_SKIP() << "on one core the share is all that may be taken";
  without_memlock([] {
    const auto turn_is_taken = [] {
      return flock(FileDescriptor(open("/proc/meminfo", O_RDONLY)).get(), LOCK_EX | LOCK_NB) != 0;
    };
    Books books;
    const Span sparse = map_apart(available_ram_bytes() / 8 * 3 / page * page);
    std::vector<bool> taken;
    books.registrar.before_pin = [&](Range, Access) { return taken.push_back(turn_is_taken()), 0; };
    books.hold(sparse, local_write);
    books.hold(sparse.first(8 * mib), local_write);
    EXPECT_EQ(taken, (std::vector{true, false}));
  });
}

TEST(SparseRegion, IsNotPinnedWhenRamCannotHoldItAndOneLineSaysSo) {
  const Outcome outcome = without_memlock(
      [] {
        Books books;
        const size_t bytes = available_ram_bytes();
        void* sparse =
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        ASSERT_NE(sparse, MAP_FAILED);
        Pin pin;
        EXPECT_EQ(books.cache.register_exact(sparse, bytes, local_write, pin), -FI_ENOMEM);
        EXPECT_EQ(books.cache.acquire(sparse, bytes, local_write, pin), -FI_ENOMEM);
        EXPECT_EQ(books.registrar.attempts, 0U);
        EXPECT_EQ(books.cache.register_exact(sparse, 8 * mib, local_write, pin), 0);
      },
      {"the RAM on " + host_name(), "write to the memory before registering it"});
  EXPECT_EQ(outcome.warnings.size(), 1U);
}

TEST(SparseRegion, HasTheRightsOfEachMappingAndTheEndOfItsFileChecked) {
  const auto pages_of = [](Span span) {
    const auto start = reinterpret_cast<uintptr_t>(span.data());
    return Range{start, start + span.size()};
  };
  const Span large = map_apart(16 * mib);
  EXPECT_TRUE(is_accessible(pages_of(large), true));
  must(mprotect(&large[5 * mib], page, PROT_READ));
  EXPECT_FALSE(is_accessible(pages_of(large), true));
  EXPECT_TRUE(is_accessible(pages_of(large), false));

  const FileDescriptor file(memfd_create("short", MFD_CLOEXEC));
  must(ftruncate(file.get(), 7 * mib));
  ASSERT_NE(mmap(large.data(), 8 * mib, PROT_READ, MAP_SHARED | MAP_FIXED, file.get(), 0), MAP_FAILED);
  EXPECT_TRUE(is_accessible(pages_of(large.first(7 * mib)), false));
  EXPECT_FALSE(is_accessible(pages_of(large), false));
}

TEST(BadRange, IsRefusedWithItsTrueLengthAndCostsNoCachedRegion) {
  const auto refuses = [](uintptr_t offset, bool null, size_t length, int code) {
    without_memlock(
        [&] {
          Books books;
          const Span cached = map_apart(4 * page);
          books.send(cached.first(page));
          must(munmap(&cached[2 * page], 2 * page));
          // As rdma-core fails for unmapped memory when its fork protection is on.
          books.registrar.before_pin = [](Range, Access) { return ENOMEM; };
          const uint8_t* address = null ? nullptr : cached.data() + offset;
          Pin pin;
          EXPECT_EQ(books.cache.register_exact(address, length, local_read, pin), code);
          EXPECT_EQ(books.cache.acquire(address, length, local_read, pin), code);
          EXPECT_FALSE(pin);
          EXPECT_EQ(books.registrar.keys_now, 1U);
        },
        {"cannot register " + std::to_string(length) + " bytes"});
  };
  refuses(0, true, 100, -FI_EINVAL);
  refuses(0, false, 0, -FI_EINVAL);
  refuses(0, false, SIZE_MAX - 5, -FI_EINVAL);
  refuses(0, false, size_t{1} << 50, -FI_EFAULT);
  refuses(0, false, 2'150'135'809, -FI_EFAULT);
  refuses(2 * page, false, 100, -FI_EFAULT);
}

}  // namespace
}  // namespace pinion::test
