// What the cache pins, and why it says it missed.
#include <sys/wait.h>

#include <random>
#include <thread>

#include "unit/memory/books.h"

namespace pinion::test {
namespace {

using enum Access;

TEST(CacheThrash, ABufferSentWholeIsPinnedOnce) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(2 * mib).subspan(16, mib);
    for (int i = 0; i < 62; ++i) EXPECT_EQ(books.send(buffer), 1U);
    EXPECT_EQ(books.registrar.pins, 1U);
    EXPECT_EQ(books.cache.stats().hits.get(), 61U);
    EXPECT_EQ(misses(books.cache, MissReason::first_use), 1U);
  });
}

TEST(CacheThrash, UnalignedSlicesOfOneBufferSoonStopPinning) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(mib);
    std::mt19937 random(1);
    for (size_t sent = 0; sent < 62 * mib;) {
      const size_t length = 16 * kib + random() % (100 * kib);
      books.send(buffer.subspan(random() % (mib - length), length));
      sent += length;
    }
    EXPECT_LE(books.registrar.pins, 40U);
    EXPECT_LE(pin_stats().peak_bytes.get(), mib + 16 * page);
  });
}

TEST(CacheThrash, NeighboursThatSharePagesArePinnedOnceEach) {
  without_memlock([] {
    Books books;
    const Span all = map_apart(4 * mib);
    for (int pass = 0; pass < 3; ++pass)
      for (size_t i = 0; i < 100; ++i) books.send(all.subspan(i * 30'000, 30'000));
    EXPECT_EQ(books.registrar.pins, 100U);
  });
}

TEST(CacheThrash, ASlidingWindowCostsLinearWork) {
  without_memlock([] {
    Books books(256 * mib);
    const Span all = map_apart(64 * mib);
    for (size_t at = 0; at + mib <= all.size(); at += mib / 2) books.send(all.subspan(at, mib));
    EXPECT_LE(books.registrar.bytes_ever, 6 * all.size());
    EXPECT_LE(pin_stats().peak_bytes.get(), all.size() + 2 * mib);
  });
}

TEST(CacheThrash, AGibibyteOfFreshBuffersStaysWithinTheBudget) {
  without_memlock([] {
    Books books(16 * mib);
    const Span all = map_apart(1024 * mib);
    const Span reused = map_apart(mib);
    for (size_t at = 0; at < all.size(); at += mib) {
      books.send(all.subspan(at, mib));
      books.send(reused);
    }
    EXPECT_EQ(books.registrar.pins, 1024U + 1);
    EXPECT_LE(pin_stats().peak_bytes.get(), 16 * mib);
  });
}

TEST(Cache, ANewLargeBufferGoesInChunksAndIsOneRegionOnceReused) {
  without_memlock([] {
    Books books(256 * mib);
    const Span buffer = map_apart(33 * mib).subspan(100, 32 * mib);
    EXPECT_GE(books.send(buffer), 16U);
    EXPECT_EQ(books.send(buffer), 1U);
    const size_t pins = books.registrar.pins;
    EXPECT_EQ(books.send(buffer), 1U);
    EXPECT_EQ(books.registrar.pins, pins);
    EXPECT_EQ(books.registrar.keys_now, 1U);
  });
}

TEST(Cache, ABufferTooLargeForOneRegionHitsItsChunks) {
  without_memlock([] {
    Books books(64 * mib);
    const Span buffer = map_apart(48 * mib);
    const size_t chunks = books.send(buffer);
    for (int i = 0; i < 3; ++i) books.send(buffer);
    const size_t pins = books.registrar.pins;
    books.send(buffer);
    EXPECT_EQ(books.registrar.pins, pins);
    EXPECT_LE(pins, chunks + 1);
  });
}

TEST(Cache, EachMissHasItsTrueReason) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(16 * page);
    const auto expect_miss = [&](MissReason reason, Span bytes, Access access) {
      EXPECT_EQ(misses(books.cache, reason), 0U) << name_of(reason);
      books.send(bytes, access);
      EXPECT_EQ(misses(books.cache, reason), 1U) << name_of(reason);
    };
    expect_miss(MissReason::first_use, buffer.first(8 * page), remote_read);
    expect_miss(MissReason::more_rights, buffer.first(8 * page), local_write);
    expect_miss(MissReason::larger_range, buffer, remote_read);
    books.cache.flush();
    expect_miss(MissReason::evicted, buffer, remote_read);
    report_unmap(buffer.data(), 1);
    expect_miss(MissReason::unmapped, buffer.last(4 * page), remote_read);
    static uint8_t in_the_executable[64] = {1};
    expect_miss(MissReason::unwatchable, in_the_executable, remote_read);
    EXPECT_EQ(books.cache.stats().hits.get(), 0U);
  });
}

TEST(Cache, GrantsOnlyTheRightsAskedForAndKeepsThemOnUpgrade) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(8 * page);
    EXPECT_EQ(FakeRegistrar::record_of(books.hold(buffer, remote_read).keys()).access, remote_read);
    EXPECT_EQ(FakeRegistrar::record_of(books.hold(buffer, local_write).keys()).access,
              remote_read | local_write);
    for (const Access access : {local_read, remote_read, local_write}) books.send(buffer, access);
    EXPECT_EQ(books.registrar.pins, 2U);
    EXPECT_EQ(books.registrar.keys_now, 1U);
  });
}

TEST(Cache, RemoteWriteNeverSpreadsToMoreMemory) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(8 * page);
    books.send(buffer.first(4 * page), local_write | remote_write);
    EXPECT_EQ(books.hold(buffer, remote_read).covered_from(buffer.data(), remote_write), 0U);
  });
}

TEST(Cache, ARangeThatIsPartlyReadOnlyCanBeSent) {
  without_memlock([] {
    Books books;
    const Span buffer = map_apart(8 * page);
    const Range read_only = Range::of(buffer.last(page).data(), page);
    books.registrar.before_pin = [&](Range range, Access access) {
      return allows(access, local_write) && range.overlaps(read_only) ? EFAULT : 0;
    };
    books.send(buffer.first(4 * page), local_write);
    EXPECT_EQ(books.send(buffer, remote_read), 1U);
  });
}

TEST(Cache, AnExactRegistrationIsUnsharedAndEndsWithItsLastPin) {
  without_memlock([] {
    Books books;
    const Span bytes = map_apart(4 * page).subspan(10, 5000);
    books.send(bytes, remote_read);
    Pin pin;
    must(books.cache.register_exact(bytes.data(), bytes.size(), remote_read, pin));
    EXPECT_EQ(FakeRegistrar::record_of(pin.keys()).range, Range::of(bytes.data(), bytes.size()));
    EXPECT_EQ(pin.covered_from(bytes.data() - 1, remote_read), 0U);
    EXPECT_EQ(pin.covered_from(&bytes[1000], remote_read), 4000U);
    Pin copy = pin;
    pin.reset();
    EXPECT_EQ(books.registrar.keys_now, 2U);
    copy.reset();
    EXPECT_EQ(books.registrar.keys_now, 1U);
  });
}

TEST(Cache, ASizeOrCountOfZeroTurnsCachingOff) {
  without_memlock([] {
    for (const auto limit : {&Settings::cache_max_bytes, &Settings::cache_max_count}) {
      Settings settings;
      settings.*limit = 0;
      Books books(settings);
      EXPECT_EQ(books.send(map_apart(mib)), 1U);
      EXPECT_EQ(books.registrar.keys_now, 0U);
      EXPECT_EQ(misses(books.cache, MissReason::no_monitor), 1U);
    }
  });
}

TEST(Cache, WithoutAMonitorALargeBufferGoesInChunksThatEndWithTheirPins) {
  without_memlock([] {
    Books books(with_monitor(MonitorChoice::none));
    const Span buffer = map_apart(32 * mib);
    for (int i = 0; i < 2; ++i) EXPECT_EQ(books.send(buffer), 16U);
    EXPECT_EQ(pin_stats().peak_bytes.get(), 2 * mib);
    EXPECT_EQ(books.registrar.keys_now, 0U);
  });
}

TEST(Cache, ForkReleasesIdleRegionsOnlyIfAChildWouldLackTheirPages) {
  without_memlock([] {
    for (const bool hidden : {false, true}) {
      FakeRegistrar registrar;
      registrar.advertised.hidden_from_children = hidden;
      RegistrationCache cache(registrar, Books::sized(64 * mib));
      Pin pin;
      for (int i = 0; i < 3; ++i) must(cache.acquire(map_apart(page).data(), page, local_write, pin));
      const pid_t child = fork();
      if (child == 0) _exit(0);
      waitpid(child, nullptr, 0);
      EXPECT_EQ(registrar.keys_now, hidden ? 1U : 3U);
    }
  });
}

TEST(Cache, APinMayOutliveItsCache) {
  without_memlock([] {
    Pin pin;
    {
      Books books;
      pin = books.hold(map_apart(page), local_read);
    }
    EXPECT_EQ(pin_stats().pinned_bytes.get(), 0U);
  });
}

// The model knows only when each page was last replaced.
class Model {
 public:
  explicit Model(uint32_t seed) : random_(seed), books_(budget) { books_.registrar.max_keys = 8 + seed % 40; }

  void step() {
    const size_t most = size_t{64} << random_() % 14;
    const size_t offset = random_() % memory_.size();
    const Span bytes = memory_.subspan(offset, 1 + random_() % std::min(most, memory_.size() - offset));
    const uint32_t action = random_() % 100;
    if (action < 70) {
      acquire(bytes, action);
    } else if (action < 85) {
      report_unmap(bytes.data(), bytes.size());
      for (size_t& replaced : pages_of(bytes)) replaced = books_.registrar.pins;
    } else if (action < 99) {
      held_[random_() % held_.size()].reset();
    } else {
      held_ = {};
      books_.cache.flush();
      ASSERT_EQ(books_.registrar.keys_now, 0U);
    }
    ASSERT_EQ(pin_stats().pinned_bytes.get(), books_.registrar.bytes_now);
    ASSERT_LE(books_.registrar.bytes_now, pin_stats().budget_bytes.get());
    // A key that went while it was held shows here under AddressSanitizer.
    for (const Pin& pin : held_) ASSERT_TRUE(!pin || FakeRegistrar::record_of(pin.keys()).number != 0);
  }

  [[nodiscard]] const CacheStats& stats() const { return books_.cache.stats(); }

 private:
  static constexpr size_t budget = 3 * mib;

  std::span<size_t> pages_of(Span bytes) {
    const Range pages = Range::of(bytes.data(), bytes.size()).whole_pages();
    return std::span(pins_when_replaced_)
        .subspan((pages.start - reinterpret_cast<uintptr_t>(memory_.data())) / page, pages.size() / page);
  }

  void acquire(Span bytes, uint32_t action) {
    const auto access = static_cast<Access>(random_() % 4);
    Pin pin;
    if (action < 20) {
      ASSERT_EQ(books_.cache.acquire(bytes.data(), bytes.size(), access, pin), 0);
      ASSERT_GE(pin.covered_from(bytes.data(), access), bytes.size());
    } else if (action < 55) {
      ASSERT_EQ(books_.cache.acquire_prefix(bytes.data(), bytes.size(), access, pin), 0);
    } else if (!books_.cache.acquire_if_cheap(bytes.data(), bytes.size(), access, pin)) {
      return;
    }
    const Span covered = bytes.first(std::min(bytes.size(), pin.covered_from(bytes.data(), access)));
    const FakeRegistrar::Record& record = FakeRegistrar::record_of(pin.keys());
    ASSERT_FALSE(covered.empty());
    ASSERT_TRUE(record.range.contains(Range::of(covered.data(), covered.size())) &&
                allows(record.access, access));
    for (const size_t replaced : pages_of(covered)) ASSERT_GT(record.number, replaced) << "stale";
    if (record.range.size() <= budget / 8) held_[random_() % held_.size()] = pin;
  }

  std::mt19937 random_;
  Books books_;
  Span memory_ = map_apart(8 * mib);
  std::vector<size_t> pins_when_replaced_ = std::vector<size_t>(memory_.size() / page);
  std::array<Pin, 4> held_;
};

TEST(Cache, AgreesWithAModelOverRandomHistories) {
  without_memlock([] {
    uint64_t hits = 0;
    uint64_t evictions = 0;
    for (uint32_t seed = 1; seed <= rounds(40); ++seed) {
      Model model(seed);
      for (int step = 0; step < 3000; ++step)
        ASSERT_NO_FATAL_FAILURE(model.step()) << "seed " << seed << ", step " << step;
      hits += model.stats().hits.get();
      evictions += model.stats().evictions.get();
    }
    EXPECT_GT(hits, 100U);
    EXPECT_GT(evictions, 100U);
  });
}

TEST(SharedBudget, AnIdleDomainGivesWayToABusyOne) {
  without_memlock([] {
    Books idle(16 * mib);
    Books busy(16 * mib);
    const Span old = map_apart(16 * mib);
    const Span hot = map_apart(12 * mib);
    for (size_t at = 0; at < old.size(); at += mib) idle.send(old.subspan(at, mib));
    const auto pass = [&] {
      for (size_t at = 0; at < hot.size(); at += mib) busy.send(hot.subspan(at, mib));
    };
    for (int i = 0; i < 3; ++i) pass();
    const size_t pins = busy.registrar.pins;
    pass();
    EXPECT_EQ(busy.registrar.pins, pins);
    EXPECT_LE(pin_stats().peak_bytes.get(), 16 * mib);
  });
}

TEST(SharedBudget, DomainsOnManyThreadsEvictEachOtherSafely) {
  without_memlock([] {
    const Span memory = map_apart(32 * mib);
    std::vector<std::jthread> threads;
    for (uint32_t seed = 0; seed < 4; ++seed)
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        for (int life = 0; life < 5; ++life) {
          Books books(8 * mib);
          for (size_t i = 0; i < rounds(2000); ++i) {
            const Span buffer = memory.subspan(random() % 128 * 256 * kib, 256 * kib);
            EXPECT_EQ(books.send(buffer), 1U);
            if (i % 16 == 0) report_unmap(buffer.data(), buffer.size());
          }
        }
      });
    threads.clear();
    EXPECT_EQ(pin_stats().pinned_bytes.get(), 0U);
    EXPECT_LE(pin_stats().peak_bytes.get(), 8 * mib);
  });
}

TEST(SharedBudget, APinWaitsForWhatAnotherThreadIsDeregistering) {
  without_memlock([] {
    Books leaving(mib);
    Books waiting(mib);
    const Span all = map_apart(mib);
    for (size_t at = 0; at < mib; at += 256 * kib) leaving.send(all.subspan(at, 256 * kib));
    ASSERT_EQ(pin_stats().pinned_bytes.get(), mib);
    std::atomic<bool> has_begun{false};
    leaving.registrar.after_unpin = [&] {
      if (!has_begun.exchange(true)) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    };
    report_unmap(all.data(), all.size());
    const std::jthread collector([&] { leaving.cache.collect(); });
    while (!has_begun) std::this_thread::yield();
    EXPECT_EQ(waiting.send(map_apart(256 * kib)), 1U);
  });
}

TEST(SharedBudget, WaitingSendsTakeOnlyASmallPartButStillHit) {
  without_memlock([] {
    Books books(16 * mib);
    const Span all = map_apart(16 * mib);
    books.send(all.last(mib));
    std::vector<Pin> waiting;
    for (Pin pin; books.cache.acquire_if_cheap(&all[waiting.size() * mib], mib, remote_read, pin);)
      waiting.push_back(std::move(pin));
    EXPECT_EQ(waiting.size(), 4U);
    Pin hit;
    EXPECT_TRUE(books.cache.acquire_if_cheap(all.last(mib).data(), mib, remote_read, hit));
  });
}

TEST(SharedBudget, LongLivedRegionsLeaveRoomForTransfers) {
  without_memlock([] {
    Books books(mib);
    const Pin region = books.hold(map_apart(2 * mib), local_write);
    EXPECT_EQ(books.send(map_apart(256 * kib)), 1U);
  });
}

}  // namespace
}  // namespace pinion::test
