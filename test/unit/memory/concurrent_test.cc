// One cache, called by several threads at once.
#include <random>
#include <thread>

#include "unit/memory/books.h"
#include "unit/memory/monitors.h"

namespace pinion::test {
namespace {

using enum Access;

class ConcurrentCache : public MonitorTest {};

INSTANTIATE_TEST_SUITE_P(Monitor, ConcurrentCache, every_monitor, name_of_monitor);

// Each thread replaces the pages of its own buffer, and must never get a registration from before that. All
// of them also pin overlapping slices of one shared buffer.
TEST_P(ConcurrentCache, ThreadsNeverGetAStaleOrDeadRegistration) {
  with_real_pins(GetParam(), [] {
    Settings settings = with_monitor(GetParam());
    settings.cache_max_count = 8;
    Books books(settings);
    const Span shared = map_apart(32 * page);
    const Pin common = books.hold(map_apart(page), local_read);
    std::atomic<uint64_t> lookups = 1;
    const auto checked_hold = [&](Span bytes, Access access) {
      Pin pin = books.hold(bytes, access);
      ++lookups;
      const FakeRegistrar::Record& record = FakeRegistrar::record_of(pin.keys());
      EXPECT_TRUE(record.range.contains(Range::of(bytes.data(), bytes.size())) &&
                  allows(record.access, access));
      return pin;
    };
    const auto work = [&](uint32_t seed, Span own) {
      std::mt19937 random(seed);
      size_t pins_when_replaced = 0;
      Pin held;
      for (size_t round = 0; round < rounds(5000); ++round) {
        ASSERT_GT(FakeRegistrar::record_of(checked_hold(own, local_write).keys()).number, pins_when_replaced);
        held = checked_hold(shared.subspan(random() % (28 * page), 1 + random() % (4 * page)),
                            static_cast<Access>(random() % 4));
        const uint32_t action = random() % 32;
        if (action < 4) {
          if (GetParam() == MonitorChoice::external) report_unmap(own.data(), own.size());
          must(madvise(own.data(), page, MADV_DONTNEED));
          pins_when_replaced = books.registrar.pins;
        }
        if (action == 4) books.cache.flush();
        if (action == 5) books.cache.collect();
        if (action == 6) must(books.cache.register_exact(own.data(), 100, remote_read, held));
        if (action > 24) held = common;
      }
    };
    {
      std::vector<std::jthread> threads;
      for (uint32_t seed = 0; seed < 4; ++seed) threads.emplace_back(work, seed, map_apart(2 * page));
    }
    uint64_t counted = books.cache.stats().hits.get();
    EXPECT_EQ(counted != 0, caches());
    for (const Stat& misses : books.cache.stats().misses) counted += misses.get();
    EXPECT_EQ(counted, lookups);
    EXPECT_LE(books.cache.stats().regions.get(), 8U);
    books.cache.flush();
    EXPECT_EQ(books.registrar.keys_now, 1U);
    EXPECT_EQ(pin_stats().pinned_bytes.get(), page);
  });
}

// Runs `other` on another thread in the middle of the next registration, which would hang under a lock.
void during_next_pin(Books& books, std::function<void()> other) {
  books.registrar.before_pin = [other = std::move(other), done = false](Range, Access) mutable {
    if (!std::exchange(done, true)) std::thread(other).join();
    return 0;
  };
}

TEST(ConcurrentMiss, DoesNotCacheWhatAnotherThreadSawUnmappedMeanwhile) {
  without_memlock([] {
    for (const bool unmapped : {true, false}) {
      Books books;
      const Span buffer = map_apart(8 * page);
      books.send(buffer.first(4 * page));
      during_next_pin(books, [&] {
        if (unmapped) report_unmap(buffer.data(), page);
        books.cache.collect();
      });
      books.send(buffer.subspan(2 * page));  // one region for both
      books.send(buffer.first(page));
      EXPECT_EQ(books.cache.stats().hits.get(), unmapped ? 0U : 1U);
    }
  });
}

TEST(ConcurrentMiss, OfTwoThreadsOnOneBufferLeavesOneRegion) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(8 * page);
    during_next_pin(books, [&] { books.send(buffer); });
    books.send(buffer);
    books.send(buffer);
    EXPECT_EQ(books.registrar.pins, 2U);
    EXPECT_EQ(books.registrar.keys_now, 1U);
  });
}

}  // namespace
}  // namespace pinion::test
