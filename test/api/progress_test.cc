// Progress on demand: what the helper thread does for a rank that makes no calls, and that it otherwise
// sleeps.
#include <sys/mman.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "api/transfers.h"

namespace pinion::test {
namespace {

// How often the helper threads of this process have gone to sleep. Empty if it has none.
std::optional<uint64_t> helper_sleeps() {
  std::optional<uint64_t> sleeps;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    constexpr std::string_view label = "voluntary_ctxt_switches:";
    std::string line;
    if (!std::getline(status, line) || !line.ends_with("pinion-progress")) continue;
    while (std::getline(status, line)) {
      if (line.starts_with(label)) sleeps = sleeps.value_or(0) + std::stoull(line.substr(label.size()));
    }
  }
  return sleeps;
}

void add_one(Endpoint& from, fi_addr_t peer, Target at, Where where = {}) {
  const Value<uint64_t> one(1);
  from.post(
      [&] {
        return fi_atomic(from.ep, one.data(), 1, nullptr, peer, at.address, at.key, FI_UINT64, FI_SUM, &from);
      },
      where);
  from.complete(&from, where);
}

ssize_t inject_numbered(Rank& r, uint64_t number, size_t size) {
  const Bytes out = pattern(size, number);
  return fi_tinject(r.ep, out.data(), size, r.other, 0);
}

void receive_numbered(Rank& r, uint64_t count, size_t size) {
  Bytes in(size);
  for (uint64_t number = 0; number < count; ++number) {
    r.receive(FI_ADDR_UNSPEC, in);
    ASSERT_TRUE(holds(in, number)) << "message " << number;
  }
}

TEST(HelperThread, ServesEveryKindOfAccessToARankThatComputes) {
  run_ranks([](Rank& r) {
    Bytes memory(rendezvous_bytes);
    Value<uint64_t> word;
    const Region region(r.domain, memory);
    const Region counted(r.domain, bytes_in(word));
    const auto at = r.exchange(std::array{region.target, counted.target}, Progress::no)[1];
    for (const size_t size : size_classes()) {
      if (r.rank == 1) break;
      Bytes in(size);
      EXPECT_EQ(r.write(1, pattern(size, size), at[0]), 0);
      EXPECT_EQ(r.read(1, in, at[0]), 0);
      EXPECT_TRUE(holds(in, size));
      add_one(r, 1, at[1]);
    }
    r.barrier(Progress::no);
    r.poll();
    EXPECT_EQ(word.get(), r.rank == 1 ? size_classes().size() : 0);
  });
}

// The periodic look finds only an endpoint that has not been polled for 90 ms, so an earlier answer proves
// that the initiator woke the helper.
TEST(HelperThread, IsWokenByAPeerThatWaits) {
  for (const fi_wait_obj wait : {FI_WAIT_NONE, FI_WAIT_UNSPEC}) {
    run_ranks({.options = {.wait = wait}}, [wait](Rank& r) {
      uint64_t word = 0;
      const Region region(r.domain, bytes_in(word));
      const Target at = r.exchange(region.target)[1];
      r.connect_all();
      for (bool proven = false; !proven;) {
        r.poll_for(30ms);
        const auto last_poll = Clock::now();
        r.poll();
        r.barrier(Progress::no);
        const uint64_t one = 1;
        fi_cq_tagged_entry entry{};
        if (r.rank == 0 && wait == FI_WAIT_NONE) add_one(r, 1, at);
        if (r.rank == 0 && wait != FI_WAIT_NONE) {
          must(fi_atomic(r.ep, &one, 1, nullptr, 1, at.address, at.key, FI_UINT64, FI_SUM, nullptr));
          ASSERT_EQ(fi_cq_sread(r.cq, &entry, 1, nullptr, 30'000), 1);
        }
        r.barrier(Progress::no);
        proven = r.exchange(Clock::now() - last_poll)[1] < 80ms;
      }
    });
  }
}

TEST(HelperThread, MovesLargeMessagesWhicheverSideComputes) {
  for (const int computing : {0, 1}) {
    run_ranks([computing](Rank& r) {
      for (const size_t size : {size_t{70'000}, scaled(16 * mib, mib)}) {
        Bytes bytes = pattern(size, r.rank);
        r.rank == 0 ? r.start_send(1, bytes) : r.start_receive(0, bytes);
        if (r.rank != computing) r.complete(bytes.data());
        r.barrier(Progress::no);
        if (r.rank == computing) r.complete(bytes.data());
        EXPECT_TRUE(holds(bytes, 0));
      }
    });
  }
}

TEST(HelperThread, DoesNotExistUnderManualProgress) {
  run_ranks({.job = without_helper()}, [](Rank& r) {
    uint64_t word = 0;
    const Region region(r.domain, bytes_in(word));
    const Target at = r.exchange(region.target)[1];
    r.connect_all();
    r.barrier(Progress::no);
    const uint64_t one = 1;
    if (r.rank == 0) {
      must(fi_atomic(r.ep, &one, 1, nullptr, 1, at.address, at.key, FI_UINT64, FI_SUM, &r));
      r.poll_for(300ms);
      EXPECT_TRUE(r.completions.empty());
    }
    r.barrier(Progress::no);
    if (r.rank == 0) r.complete(&r);
    r.barrier();
    EXPECT_EQ(helper_sleeps(), std::nullopt);
  });
}

TEST(HelperThread, SleepsThroughAPingPong) {
  run_ranks([](Rank& r) {
    r.connect_all();
    Bytes in(8);
    // A stretch in which the machine held a rank up for long says nothing, and is tried again.
    for (bool undisturbed = false; !undisturbed;) {
      // Every pause counts, also while the helper settles and while /proc is read.
      Clock::duration longest{};
      auto last_lap = Clock::now();
      const auto lap = [&] {
        const auto began = std::exchange(last_lap, Clock::now());
        r.poll();
        longest = std::max(longest, Clock::now() - began);
      };
      const auto bounce_for = [&](Clock::duration length) {
        lap();
        const auto start = last_lap;
        for (uint8_t more = 1; more != 0; more = in[0]) {
          if (r.rank == 1) r.receive(0, in);
          if (r.rank == 0) in[0] = last_lap - start < length ? 1 : 0;
          r.post([&] { return fi_tinject(r.ep, in.data(), in.size(), r.other, 0); });
          if (r.rank == 0) r.receive(1, in);
          lap();
        }
      };
      // With traffic: a helper that has slept on an adapter's queue leaves it armed for one more completion.
      bounce_for(150ms);
      const auto before = helper_sleeps();
      ASSERT_TRUE(before);
      bounce_for(350ms);
      const auto after = helper_sleeps();
      lap();
      const auto all = r.exchange(longest);
      undisturbed = std::max(all[0], all[1]) < 80ms;
      EXPECT_TRUE(!undisturbed || after == before) << "the helper woke";
    }
  });
}

TEST(QueuedInjects, LeaveInOrderThoughNeitherRankCallsAgain) {
  for (const size_t size : {8, 400, 1024}) {
    run_ranks([size](Rank& r) {
      const uint64_t count = scaled(2000, 600);
      const size_t length = std::min(size, r.info->tx_attr->inject_size);
      for (uint64_t number = 0; number < count && r.rank == 0; ++number)
        ASSERT_EQ(inject_numbered(r, number, length), 0);
      // Reading the statistics does not poll.
      while (r.rank == 1 && r.stats().unexpected_messages < count) relax();
      r.barrier(Progress::no);
      if (r.rank == 1) receive_numbered(r, count, length);
    });
  }
}

TEST(QueuedInjects, AreRefusedAtTheBoundAndNoneIsLost) {
  run_ranks({.job = {.rank_settings = {{1, without_helper().settings}}}}, [](Rank& r) {
    r.connect_all();
    r.barrier(Progress::no);
    uint64_t count = 0;
    if (r.rank == 0) {
      ssize_t result = 0;
      while ((result = inject_numbered(r, count, 8)) == 0) ++count;
      EXPECT_EQ(result, -FI_EAGAIN);
      EXPECT_EQ(r.stats().live_requests, 16384U);
    }
    count = r.exchange(count, Progress::no)[0];
    if (r.rank == 1) receive_numbered(r, count, 8);
    r.barrier(Progress::no);
  });
}

TEST(QueuedInjects, OfAccessesAreNotOvertakenByAMessage) {
  run_ranks({.job = {.rank_settings = {{1, without_helper().settings}}}}, [](Rank& r) {
    const uint64_t count = scaled(2000, 600);
    Value<uint64_t> sum;
    Bytes byte(1);
    const Region region(r.domain, bytes_in(sum));
    const Target at = r.exchange(region.target)[1];
    r.connect_all();
    r.barrier(Progress::no);
    if (r.rank == 0) {
      const Value<uint64_t> one(1);
      for (uint64_t i = 0; i < count; ++i)
        ASSERT_EQ(fi_inject_atomic(r.ep, one.data(), 1, 1, at.address, at.key, FI_UINT64, FI_SUM), 0);
      r.start_send(1, byte);
    }
    r.barrier(Progress::no);
    if (r.rank == 0) {
      r.complete_all(1);
    } else {
      r.receive(0, byte);
      EXPECT_EQ(sum.get(), count);
    }
    r.barrier();
  });
}

TEST(QueuedInjects, LeaveBeforeTheirEndpointClosesOrItsProcessExits) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    constexpr uint64_t count = 1000;
    for (const bool closes : {true, false}) {
      const Name name = r.name();
      const pid_t child = fork();
      if (child == 0) {
        Endpoint own;
        const fi_addr_t parent = own.insert(name);
        for (uint64_t number = 0; number < count; ++number)
          must(fi_tinject(own.ep, pattern(64, number).data(), 64, parent, 0));
        if (closes) own.drop();
        closes ? _exit(0) : std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is the case under test
      }
      receive_numbered(r, count, 64);
      int status = -1;
      r.poll_until([&] { return waitpid(child, &status, WNOHANG) == child; });
      EXPECT_EQ(status, 0);
    }
  });
}

TEST(Threads, WithAnEndpointEachShareTheDomainsTables) {
  run_ranks({.job = {.ranks = 1}, .options = {.hints = thread_safe}}, [](Rank& r) {
    std::vector<std::jthread> threads;
    for (uint64_t seed = 0; seed < 3; ++seed) {
      threads.emplace_back([&r, seed] {
        auto random = seeded(seed);
        for (int life = 0; life < scaled(5, 1); ++life) {
          Endpoint own({.hints = thread_safe}, r.home);
          const fi_addr_t self = own.insert(own.name());
          for (int round = 0; round < scaled(200, 10); ++round) {
            const size_t size = size_classes()[random() % size_classes().size()];
            Bytes memory(size + 1);
            const Region region(r.domain, memory);
            const Bytes out = pattern(memory.size(), random());
            ASSERT_EQ(own.write(self, out, region.target), 0);
            ASSERT_TRUE(same(memory, out));
          }
        }
      });
    }
  });
}

// The receiver takes nothing until the other has begun to exit, and then sends to a buffer that is gone.
TEST(HelperThread, TouchesNoBufferOnceExitHasBegun) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer allows no thread in the child of a threaded process";
#endif
  run_ranks({.job = {.ranks = 1, .settings = {{"FI_PINION_UNEXPECTED_MAX", "16K"}}, .may_warn = {"peer"}}},
            [](Rank& r) {
              const Name name = r.name();
              const pid_t child = fork();
              if (child == 0) {
                static uint8_t* const page = static_cast<uint8_t*>(
                    mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
                Endpoint own;
                const fi_addr_t parent = own.insert(name);
                own.start_receive(FI_ADDR_UNSPEC, {page, 8});
                const Name own_name = own.name();
                must(fi_tinject(own.ep, &own_name, sizeof own_name, parent, 1));
                while (own.stats().live_requests != 1) relax();
                for (uint64_t number = 0; number < 500; ++number)
                  must(fi_tinject(own.ep, pattern(64, number).data(), 64, parent, 0));
                must(std::atexit([] {
                  mprotect(page, 4096, PROT_NONE);
                  std::ignore = raise(SIGSTOP);
                  std::this_thread::sleep_for(300ms);
                }));
                std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is the case under test
              }
              Name childs{};
              r.receive(FI_ADDR_UNSPEC, bytes_in(childs), 1);
              int status = -1;
              r.poll_until([&] { return waitpid(child, &status, WNOHANG | WUNTRACED) == child; });
              r.send(r.insert(childs), Bytes(8));
              kill(child, SIGCONT);
              receive_numbered(r, 500, 64);
              r.poll_until([&] { return waitpid(child, &status, WNOHANG) == child; });
              EXPECT_EQ(status, 0);
            });
}

// As a garbage collector's write barrier does.
TEST(HelperThread, LetsTheProgramsHandlerMendAFault) {
  run_ranks([](Rank& r) {
    Bytes out = pattern(8, 1);
    if (r.rank == 0) {
      r.hear(1);
      r.post([&] { return send_with(r, 1, out, 0, FI_COMPLETION | FI_DELIVERY_COMPLETE); });
      r.complete(out.data());
      return r.tell(1);
    }
    static auto* const page =
        static_cast<uint8_t*>(mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::ignore = std::signal(SIGSEGV, [](int) { mprotect(page, 4096, PROT_READ | PROT_WRITE); });
    r.start_receive(0, {page, 8});
    r.tell(0);
    r.hear(0, Progress::no);
    r.complete(page);
    EXPECT_TRUE(holds({page, 8}, 1));
  });
}

TEST(HelperThread, DoesNotTakeTheLoansOfARankThatPollsSeldom) {
  const Job job{.settings = {{"FI_PINION_UNEXPECTED_MAX", "16K"}, {"FI_PINION_PROGRESS", "thread"}},
                .must_warn = {"Lending"}};
  run_ranks({.job = job}, [](Rank& r) {
    constexpr uint64_t count = 80;
    Bytes last(8);
    if (r.rank == 0) {
      for (uint64_t number = 0; number < count; ++number) must(inject_numbered(r, number, 1024));
      return r.send(1, last, 1);
    }
    r.start_receive(0, last, 1);
    for (; r.completions.empty(); relax()) {
      std::this_thread::sleep_for(20ms);
      r.poll();
    }
    r.complete(last.data());
    receive_numbered(r, count, 1024);
  });
}

TEST(HelperThread, LeavesAStreamOfCqDataWaitingForARankThatComputes) {
  if (over_verbs()) GTEST_SKIP() << "too many writes for the emulated machine";
  run_ranks([](Rank& r) {
    uint64_t word = 0;
    const Region region(r.domain, bytes_in(word));
    const Target at = r.exchange(region.target)[1];
    r.barrier(Progress::no);
    uint64_t count = 0;
    for (auto taken = Clock::now(); r.rank == 0 && Clock::now() - taken < 400ms; relax()) {
      if (fi_inject_writedata(r.ep, &word, 8, 0, 1, at.address, at.key) != 0) continue;
      ASSERT_LT(++count, 500'000U);
      taken = Clock::now();
    }
    count = r.exchange(count, Progress::no)[0];
    if (r.rank == 1) r.complete_all(count);
    r.barrier();
  });
}

// What rank 1 does, at random, while its helper serves rank 0.
class Disturber {
 public:
  Disturber(Rank& r, uint64_t seed) : r_(r), random_(seeded(seed)) {}

  void act() {
    static constexpr std::array actions{&Disturber::poll,           &Disturber::close_region,
                                        &Disturber::close_endpoint, &Disturber::fork_child,
                                        &Disturber::cancel_sleeper, &Disturber::raise_signal,
                                        &Disturber::cancel_receive};
    (this->*actions.at(random_() % actions.size()))();
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 1500));
  }

 private:
  // Often enough to win the lock's bias, which the helper must then end.
  void poll() {
    for (uint64_t polls = random_() % scaled(40'000, 400); polls != 0; --polls) r_.poll();
  }
  void close_region() { const Region region(r_.domain, &random_, sizeof random_); }
  void close_endpoint() {
    Endpoint sibling({.hints = thread_safe}, r_.home);
    const uint64_t word = 0;
    must(fi_tinject(sibling.ep, &word, sizeof word, sibling.insert(r_.name()), 7));
    sibling.drop();
    Bytes in(sizeof word);
    r_.receive(FI_ADDR_UNSPEC, in, 7);
  }
  void fork_child() {
    const pid_t child = fork();
    if (child == 0) _exit(fi_cq_read(r_.cq, nullptr, 0) == -FI_EOPBADSTATE ? 0 : 1);
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
  void cancel_sleeper() {
    pthread_t sleeper{};
    const auto sleep = [](void* cq) -> void* {
      fi_cq_tagged_entry entry{};
      fi_cq_sread(static_cast<fid_cq*>(cq), &entry, 1, nullptr, -1);
      return nullptr;
    };
    must(pthread_create(&sleeper, nullptr, sleep, r_.cq));
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 500));
    pthread_cancel(sleeper);
    pthread_join(sleeper, nullptr);
  }
  // A signal for the process must wait for the one thread that takes it, and never go to the helper.
  void raise_signal() {  // NOLINT(*-convert-member-functions-to-static): it is one of the actions
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    kill(getpid(), SIGUSR1);
    int taken = 0;
    must(sigwait(&signals, &taken));
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  }
  void cancel_receive() {
    Bytes in(8);
    r_.start_receive(0, in, 99);
    must(fi_cancel(&r_.ep->fid, in.data()));
    EXPECT_EQ(r_.result(in.data()).err, FI_ECANCELED);
  }

  Rank& r_;
  std::mt19937_64 random_;
};

TEST(HelperThread, RacesCallsForksClosesCancellationsAndSignals) {
  for (uint64_t seed = 1; seed <= scaled(3U, 1U); ++seed) {
    run_ranks(
        {.job = {.may_warn = {"a forked child"}}, .options = {.hints = thread_safe, .wait = FI_WAIT_UNSPEC}},
        [seed](Rank& r) {
          Value<uint64_t> word;
          Bytes memory(rendezvous_bytes);
          const Region counted(r.domain, bytes_in(word));
          const Region region(r.domain, memory);
          const auto at = r.exchange(std::array{counted.target, region.target})[1];
          uint64_t adds = 0;
          if (r.rank == 1) {
            Disturber disturber(r, seed);
            for (int step = 0; step < scaled(150, 40); ++step) disturber.act();
            r.tell(0);
          }
          for (auto random = seeded(seed); r.rank == 0 && !r.has_news(1); ++adds) {
            add_one(r, 1, at[0]);
            Bytes in(size_classes()[random() % size_classes().size()]);
            ASSERT_EQ(r.write(1, pattern(in.size(), adds), at[1]), 0);
            ASSERT_EQ(r.read(1, in, at[1]), 0);
            ASSERT_TRUE(holds(in, adds));
          }
          if (r.rank == 0) r.hear(1);
          adds = r.exchange(adds)[0];
          r.poll();
          EXPECT_EQ(word.get(), r.rank == 1 ? adds : 0) << "seed " << seed;
        });
  }
}

}  // namespace
}  // namespace pinion::test
