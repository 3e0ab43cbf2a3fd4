// Blocking waits: they sleep, and they wake for everything that needs the sleeper.
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>

#include <thread>

#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr int long_wait_ms = 40'000;

RankJob waiting_on(fi_wait_obj wait) { return {.options = {.wait = wait}}; }

// Measures the whole process, so the provider's threads count too.
class SleepMeter {
 public:
  void expect_slept(Clock::duration at_least) const {
    const rusage now = usage();
    const auto elapsed = Clock::now() - start_;
    EXPECT_GE(elapsed, at_least);
    EXPECT_LT(cpu_time(now) - cpu_time(before_), elapsed / scaled(20, 5));
    EXPECT_LT(now.ru_nvcsw - before_.ru_nvcsw, 10 + elapsed / 50ms);
  }

 private:
  static rusage usage() {
    rusage now{};
    getrusage(RUSAGE_SELF, &now);
    return now;
  }
  static std::chrono::microseconds cpu_time(const rusage& use) {
    return std::chrono::seconds(use.ru_utime.tv_sec + use.ru_stime.tv_sec) +
           std::chrono::microseconds(use.ru_utime.tv_usec + use.ru_stime.tv_usec);
  }

  Clock::time_point start_ = Clock::now();
  rusage before_ = usage();
};

// A wake-up that is lost shows as a timeout.
void sread_one(Rank& r) {
  fi_cq_tagged_entry entry{};
  ASSERT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, long_wait_ms), 1);
}

void poll_one(Rank& r) {
  pollfd readable{-1, POLLIN, 0};
  must(fi_control(&r.cq->fid, FI_GETWAIT, &readable.fd));
  fid* queue = &r.cq->fid;
  fi_cq_tagged_entry entry{};
  for (ssize_t count = 0; (count = fi_cq_read(r.cq, &entry, 1)) != 1; relax()) {
    ASSERT_EQ(count, -FI_EAGAIN);
    const int ready = fi_trywait(r.home->fabric.get(), &queue, 1);
    if (ready == -FI_EAGAIN) continue;
    ASSERT_EQ(ready, 0);
    ASSERT_EQ(poll(&readable, 1, long_wait_ms), 1);
  }
}

// Neither rank ever polls, from the first connect on.
void ping_pong(Rank& r, void (*wait)(Rank&)) {
  auto random = seeded(r.rank);
  for (size_t round = 0; round < scaled(600U, 48U); ++round) {
    const size_t size = size_classes()[round / 2 % size_classes().size()];
    Bytes bytes = pattern(size, round + r.rank);
    const bool sender = static_cast<int>(round % 2) == r.rank;
    if (sender) std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
    sender ? r.start_send(r.other, bytes) : r.start_receive(r.other, bytes);
    wait(r);
    ASSERT_TRUE(holds(bytes, round + round % 2));
  }
}

TEST(Waits, SreadCarriesEverySize) {
  run_ranks(waiting_on(FI_WAIT_UNSPEC), [](Rank& r) { ping_pong(r, sread_one); });
}

TEST(Waits, TheDescriptorCarriesEverySize) {
  run_ranks(waiting_on(FI_WAIT_FD), [](Rank& r) { ping_pong(r, poll_one); });
}

TEST(Waits, EachKindUsesNoCpuUntilTheMessageComes) {
  const Options options{.wait = FI_WAIT_FD, .counters = FI_RECV};
  run_ranks(
      {.job = {.ranks = 5, .rank_settings = {{4, {{"FI_PINION_PROGRESS", "thread"}}}}}, .options = options},
      [](Rank& r) {
        Bytes bytes(8);
        r.connect_all();
        if (r.rank == 0) {
          for (int peer = 1; peer < r.size; ++peer) r.hear(peer);
          r.poll_for(600ms);
          for (int peer = 1; peer < r.size; ++peer) r.send(peer, bytes);
          return;
        }
        r.start_receive(0, bytes);
        const uint64_t count = fi_cntr_read(r.counter(FI_RECV));
        const SleepMeter meter;
        r.tell(0);
        if (r.rank == 1) must(fi_cntr_wait(r.counter(FI_RECV), count + 1, -1));
        r.rank == 2 ? poll_one(r) : sread_one(r);
        meter.expect_slept(600ms);
      });
}

TEST(Waits, TimeOutNoEarlierThanAsked) {
  run_ranks({.job = {.ranks = 1}, .options = {.wait = FI_WAIT_UNSPEC, .counters = FI_RECV}}, [](Rank& r) {
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, 0), -FI_EAGAIN);
    const auto start = Clock::now();
    EXPECT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, 50), -FI_EAGAIN);
    EXPECT_GE(Clock::now() - start, 49ms);
    EXPECT_EQ(fi_cntr_wait(r.counter(FI_RECV), 1, 50), -FI_ETIMEDOUT);
    EXPECT_GE(Clock::now() - start, 98ms);
  });
}

TEST(Waits, ASleeperCanBeCancelledAndTheQueueGoesOn) {
  run_ranks({.job = {.ranks = 1}, .options = {.wait = FI_WAIT_UNSPEC}}, [](Rank& r) {
    const auto sleep = [](void* queue) -> void* {
      fi_cq_tagged_entry entry{};
      fi_cq_sread(static_cast<fid_cq*>(queue), &entry, 1, nullptr, long_wait_ms);
      return nullptr;
    };
    pthread_t sleeper{};
    void* result = nullptr;
    ASSERT_EQ(pthread_create(&sleeper, nullptr, sleep, r.cq), 0);
    ASSERT_EQ(pthread_cancel(sleeper), 0);
    ASSERT_EQ(pthread_join(sleeper, &result), 0);
    EXPECT_EQ(result, PTHREAD_CANCELED);
    Bytes bytes(8);
    r.start_receive(0, bytes);
    r.start_send(0, bytes);
    sread_one(r);
    sread_one(r);
  });
}

TEST(Waits, TrywaitRefusesWhileAnEntryIsUnread) {
  run_ranks({.job = {.ranks = 1}, .options = {.wait = FI_WAIT_FD}}, [](Rank& r) {
    Bytes bytes(8);
    fid* queue = &r.cq->fid;
    r.start_receive(0, bytes);
    must(fi_cancel(&r.ep->fid, bytes.data()));
    EXPECT_EQ(fi_trywait(r.home->fabric.get(), &queue, 1), -FI_EAGAIN);
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, long_wait_ms), -FI_EAVAIL);
    EXPECT_EQ(r.next().err, FI_ECANCELED);
    r.poll_until([&] { return fi_trywait(r.home->fabric.get(), &queue, 1) == 0; });
  });
}

TEST(Waits, AnotherThreadWakesASleeper) {
  const Options options{.hints = thread_safe, .wait = FI_WAIT_UNSPEC, .counters = FI_WRITE};
  run_ranks({.job = {.ranks = 1}, .options = options}, [](Rank& r) {
    Bytes bytes(8);
    fi_cq_tagged_entry entry{};
    const auto later = [](const std::function<ssize_t()>& call) {
      return std::jthread([call] {
        std::this_thread::sleep_for(20ms);
        must(call());
      });
    };
    std::jthread waker = later([&] { return fi_cq_signal(r.cq); });
    const ssize_t signalled = fi_cq_sread(r.cq, &entry, 1, nullptr, -1);
    EXPECT_TRUE(signalled == -FI_EAGAIN || signalled == -FI_ECANCELED) << signalled;
    waker = later([&] { return fi_cntr_add(r.counter(FI_WRITE), 3); });
    EXPECT_EQ(fi_cntr_wait(r.counter(FI_WRITE), 3, -1), 0);
    expect_messages_flow(r, 0);
    r.start_receive(0, bytes);
    waker = later([&] { return fi_tinject(r.ep, "1234567", 8, 0, 0); });
    sread_one(r);
  });
}

TEST(Waits, ASleeperServesRmaAndAtomics) {
  run_ranks(waiting_on(FI_WAIT_UNSPEC), [](Rank& r) {
    Bytes memory(mib);
    char done = 0;
    const Region region(r.domain, memory);
    const Target target = r.exchange(region.target, Progress::no)[1];
    if (r.rank == 1) {
      r.start_receive(0, bytes_in(done));
      return sread_one(r);
    }
    Bytes expected = pattern(mib, 1);
    const Value<uint8_t> one(1);
    EXPECT_EQ(r.write(1, expected, target), 0);
    r.poll_for(quiet_time());
    r.post([&] {
      return fi_atomic(r.ep, one.data(), 1, nullptr, 1, target.address, target.key, FI_UINT8, FI_SUM, &r);
    });
    r.complete(&r);
    EXPECT_EQ(r.read(1, memory, target), 0);
    set_value(expected[0], value_of(expected[0]) + 1);
    EXPECT_TRUE(same(memory, expected));
    r.send(1, bytes_in(done));
  });
}

TEST(Waits, ASleepingSenderWakesWhenThereIsRoomAgain) {
  RankJob setup = waiting_on(FI_WAIT_UNSPEC);
  setup.job.settings = {{"FI_PINION_UNEXPECTED_MAX", "256K"}};
  setup.job.may_warn = {"FI_PINION_UNEXPECTED_MAX"};
  run_ranks(setup, [](Rank& r) {
    const int count = scaled(2000, 200);
    Bytes bytes = pattern(4000, r.rank);
    for (int i = 0; r.rank == 0 && i < count; ++i) r.start_send(1, bytes);
    if (r.rank == 1) std::this_thread::sleep_for(100ms);
    for (int i = 0; i < count; ++i) {
      if (r.rank == 1) r.start_receive(0, bytes);
      sread_one(r);
    }
    EXPECT_TRUE(holds(bytes, 0));
  });
}

TEST(Waits, ASleeperLearnsOfItsPeersDeath) {
  run_ranks({.job = {.ranks = 3, .may_warn = {""}}, .options = {.wait = FI_WAIT_UNSPEC}}, [](Rank& r) {
    r.connect_all();
    if (r.rank == 1) r.await_death();
    if (r.rank == 2) {
      r.hear(0);
      r.poll_for(quiet_time());
      return r.kill(1);
    }
    Bytes bytes(8);
    fi_cq_tagged_entry entry{};
    r.start_receive(1, bytes);
    r.tell(2);
    EXPECT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, long_wait_ms), -FI_EAVAIL);
    EXPECT_EQ(r.next().op_context, bytes.data());
  });
}

}  // namespace
}  // namespace pinion::test
