// The shared segment of counters, and the summary at close.
#include "observe/stats.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <deque>
#include <memory>
#include <optional>
#include <thread>

#include "base/os/file_descriptor.h"
#include "base/os/system.h"
#include "in_child.h"
#include "observe/stats_fields.h"
#include "observe/stats_segment.h"

namespace pinion::test {
namespace {

int segment_descriptor() {
  for (int fd = 0; fd < 256; ++fd) {
    std::array<char, 64> target{};
    if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), target.data(), target.size() - 1) > 0 &&
        std::string_view(target.data()).starts_with("/memfd:pinion-stats")) {
      return fd;
    }
  }
  return -1;
}

std::unique_ptr<StatsSegment> seen_from_outside() {
  auto copy = std::make_unique<StatsSegment>();
  EXPECT_EQ(pread(segment_descriptor(), copy.get(), sizeof *copy, 0), sizeof *copy);
  return copy;
}

TEST(Stats, TheLayoutChangesOnlyWithItsVersion) {
  EXPECT_EQ(std::pair(stats_version, sizeof(StatsSegment)), std::pair(4U, size_t{831488}));
}

TEST(Stats, CountersAreVisibleInASealedSegment) {
  in_child([] {
    const StatsSlot<CacheStats> cache;
    cache->hits.add(7);
    pin_stats().budget_bytes.set(99);
    const auto segment = seen_from_outside();
    EXPECT_EQ(segment->magic, stats_magic);
    EXPECT_EQ(segment->caches.states[0], SlotState::live);
    EXPECT_EQ(segment->caches.slots[0].stats.hits.get(), 7);
    EXPECT_EQ(segment->pins.budget_bytes.get(), 99);
    EXPECT_EQ(ftruncate(segment_descriptor(), 0), -1);
    EXPECT_EQ(fcntl(segment_descriptor(), F_GETFD), FD_CLOEXEC);
  });
}

TEST(Stats, TotalsOutliveTheirSlotAndLevelsDoNot) {
  in_child([] {
    for (int round = 0; round < 3; ++round) {
      const StatsSlot<EndpointStats> endpoint;
      EXPECT_EQ(endpoint->unexpected_bytes.get(), 0);
      endpoint->traffic[1].atomics.add(5);
      endpoint->unexpected_bytes.add(100);
    }
    const auto segment = seen_from_outside();
    EXPECT_EQ(segment->endpoints.retired.traffic[1].atomics.get(), 15);
    EXPECT_EQ(segment->endpoints.retired.unexpected_bytes.get(), 0);
    EXPECT_EQ(segment->endpoints.high_water.get(), 1);
  });
}

TEST(Stats, SlotsPastTheTableStillCount) {
  in_child([] {
    std::deque<StatsSlot<EndpointStats>> slots(5000);
    for (const auto& slot : slots) slot->received_messages.add();
    EXPECT_EQ(seen_from_outside()->endpoints.unlisted.get(), 5000 - 256);
    slots.clear();
    const auto segment = seen_from_outside();
    EXPECT_EQ(segment->endpoints.retired.received_messages.get(), 5000);
    EXPECT_EQ(segment->endpoints.listed.get() + segment->endpoints.unlisted.get(), 0);
  });
}

TEST(Stats, ThreadsTakeAndReturnSlotsWithoutLosingACount) {
  in_child([] {
    const auto work = [] {
      for (int round = 0; round < 2000; ++round) StatsSlot<CacheStats>()->hits.add();
    };
    std::array threads{std::thread(work), std::thread(work), std::thread(work)};
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(seen_from_outside()->caches.retired.hits.get(), 6000);
  });
}

TEST(Stats, AForkedChildCountsOnItsOwn) {
  in_child([] {
    std::optional<StatsSlot<CacheStats>> inherited(std::in_place);
    (*inherited)->hits.add(3);
    in_child([&inherited] {
      EXPECT_EQ(segment_descriptor(), -1);
      (*inherited)->hits.add(100);
      pin_stats().pinned_bytes.add(100);
      const StatsSlot<CacheStats> own;
      own->hits.add(1);
      inherited.reset();
      const auto segment = seen_from_outside();
      EXPECT_EQ(segment->caches.slots[1].stats.hits.get(), 1);
      EXPECT_EQ(segment->caches.retired.hits.get(), 0);
    });
    const auto segment = seen_from_outside();
    EXPECT_EQ(segment->caches.slots[0].stats.hits.get(), 3);
    EXPECT_EQ(segment->caches.listed.get(), 1);
    EXPECT_EQ(segment->pins.pinned_bytes.get(), 0);
  });
}

TEST(Stats, AForkLeavesAReusedDescriptorAlone) {
  in_child([] {
    const StatsSlot<CacheStats> cache;
    const int fd = segment_descriptor();
    ASSERT_EQ(dup2(STDERR_FILENO, fd), fd);
    in_child([fd] { EXPECT_NE(fcntl(fd, F_GETFD), -1); });
  });
}

TEST(Stats, AFileSizeLimitCostsOnlyTheViewFromOutside) {
  in_child([] {
    const rlimit limit{65536, 65536};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    const StatsSlot<CacheStats> cache;
    cache->hits.add(2);
    EXPECT_EQ(cache->hits.get(), 2);
    EXPECT_EQ(segment_descriptor(), -1);
  });
}

TEST(Stats, TheSummaryKeepsItsFormat) {
  EndpointStats endpoint;
  endpoint.address = {.ip = {127, 0, 0, 1}, .port = 4700, .family = AF_INET};
  endpoint.traffic[2].messages.set(3);
  endpoint.traffic[2].atomics.set(4);
  endpoint.request_pool.in_use_bytes.set(10);
  endpoint.request_pool.mapped_bytes.set(25);
  testing::internal::CaptureStderr();
  print_summary(endpoint);
  const std::string text = testing::internal::GetCapturedStderr();
  const std::string who =
      " host=" + host_name() + " pid=" + std::to_string(getpid()) + " endpoint=127.0.0.1:4700 ";
  for (const std::string& line :
       {"pinion-stats record=link" + who +
            "link=verbs messages=3 message_bytes=0 reads=0 writes=0 rma_bytes=0 atomics=4 zero_copy_bytes=0 "
            "copied_bytes=0 connections=0 work_requests=0 work_completions=0\n",
        "pinion-stats record=pool" + who + "pool=request in_use_bytes=10 pooled_bytes=15 peak_bytes=0\n"}) {
    EXPECT_NE(text.find(line), std::string::npos) << text;
  }
}

TEST(Stats, NamesCoverTheirEnumsAndNoMore) {
  EXPECT_STREQ(name_of(static_cast<MissReason>(miss_reason_count - 1)), "no_monitor");
  EXPECT_STREQ(name_of(static_cast<RequestKind>(request_kind_count - 1)), "sink");
  EXPECT_STREQ(name_of(LinkKind::verbs), "verbs");
  EXPECT_STREQ(name_of(WaitReason::fence), "fence");
  EXPECT_STREQ(name_of(PinFailure::bad_range), "bad_range");
  EXPECT_STREQ(name_of(PinFailure::ram), "ram");
  EXPECT_STREQ(name_of(static_cast<MissReason>(miss_reason_count)), "unknown");
}

}  // namespace
}  // namespace pinion::test
