// What a pair of nodes survives, and how it fails when it cannot. Both are in the guest, on Soft-RoCE.
#include <sys/mman.h>

#include <atomic>
#include <thread>

#include "api/transfers.h"
#include "links/checked_stream.h"
#include "links/guest_network.h"

namespace pinion::test {
namespace {

Job on_one_rail() { return between("a0", "b0"); }
Job on_two_rails() { return between("a0,a1", "b0,b1"); }

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// A bound that the provider promises. TIME_FACTOR stretches it for a machine that is busy with other work.
void expect_within(Clock::time_point start, double seconds, const char* what, Where where = {}) {
  const char* factor = std::getenv("TIME_FACTOR");
  const double took = seconds_since(start);
  std::printf("%s after %.2f s\n", what, took);
  std::fflush(stdout);
  if (took > seconds * (factor != nullptr ? std::atof(factor) : 1))
    ADD_FAILURE_AT(where.file, where.line) << what << " after more than " << seconds << " s";
}

// How far both streams have come, for a third process that breaks the network meanwhile.
class Gauge {
 public:
  void publish(int rank, const CheckedStream::Counts& done) {
    rounds_.at(rank) = std::min({done.sends / 7, done.receives / 7, done.fetches, done.adds, done.reads / 2});
    fetches_.at(rank) = done.fetches;
  }

  // Returns once operations of every kind and size have begun and ended in both directions.
  void await_flow() const {
    const std::array<uint64_t, 2> goals{rounds_[0] + 3, rounds_[1] + 3};
    while (rounds_[0] < goals[0] || rounds_[1] < goals[1]) {
      std::this_thread::sleep_for(20ms);
      for (int i = 0; i < 128; ++i) relax();
    }
  }

  // Shows that the fault is real. One answer may have arrived before it.
  void expect_standstill(Clock::duration time) const {
    const uint64_t before = fetches_[0];
    std::this_thread::sleep_for(time);
    EXPECT_LE(fetches_[0], before + 1) << "the fault did not stop the traffic";
  }

  std::atomic<bool> stop{false};

 private:
  std::array<std::atomic<uint64_t>, 2> rounds_{}, fetches_{};
};

class Links : public GuestNetwork {
 protected:
  // The streams flow before `disturb`, and must flow again after it.
  static void stream_through(Job job, const std::function<void(const Gauge&)>& disturb) {
    void* page = mmap(nullptr, sizeof(Gauge), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(page, MAP_FAILED);
    Gauge& gauge = *new (page) Gauge;
    job.ranks = 3;
    job.may_warn = {"rxe_", "has been unreachable"};
    job.deadline_s = 40;
    run_processes(job, [&](Process& process) {
      if (process.rank == 2) {
        gauge.await_flow();
        disturb(gauge);
        const auto disturbed = Clock::now();
        gauge.await_flow();
        std::printf("flowing %.2f s later\n", seconds_since(disturbed));
        std::fflush(stdout);
        gauge.stop = true;
        return;
      }
      Options options;
      options.caps &= ~FI_RMA_EVENT;
      Endpoint endpoint(options);
      CheckedStream stream(endpoint, 1 - process.rank);
      while (!gauge.stop) {
        stream.step();
        gauge.publish(process.rank, stream.counts());
      }
      stream.finish();
    });
    munmap(page, sizeof(Gauge));
  }

  void survive_outage(const Job& job, const std::string& fault, const std::string& port,
                      Clock::duration time) {
    will_damage();
    stream_through(job, [&](const Gauge& gauge) {
      change_network(fault + " " + port);
      gauge.expect_standstill(time);
      change_network("repair " + port);
    });
  }

  void survive_loss(const std::string& fault, const std::string& port) {
    will_damage();
    stream_through(on_two_rails(), [&](const Gauge& gauge) {
      change_network(fault + " " + port);
      gauge.await_flow();
    });
  }
};

TEST_F(Links, ARouterIsCrossed) {
  build("routed");
  const uint64_t before = bytes_sent_by("c0");
  stream_through(between("c0", "d0"), [](const Gauge&) {});
  EXPECT_GT(bytes_sent_by("c0") - before, 400'000U);
}

TEST_F(Links, TwoSecondsWithoutCarrier) { survive_outage(on_one_rail(), "unplug", "a0", 2s); }
TEST_F(Links, TwentySecondsWithoutCarrier) { survive_outage(on_one_rail(), "unplug", "a0", 20s); }
TEST_F(Links, TenSecondsOfSilence) { survive_outage(on_one_rail(), "silence", "b0", 10s); }
TEST_F(Links, AnAddressRemovedAndRestored) { survive_outage(on_one_rail(), "unaddress", "b0", 3s); }

TEST_F(Links, NoCarrierBehindARouter) {
  build("routed");
  survive_outage(between("c0", "d0"), "unplug", "d0", 5s);
}

TEST_F(Links, TheHomeRailLostForGood) { survive_loss("unplug", "a0"); }
TEST_F(Links, TheOtherRailLostForGood) { survive_loss("unplug", "b1"); }
TEST_F(Links, TheHomeRailSilentForGood) { survive_loss("silence", "a0"); }
TEST_F(Links, TheHomeDeviceDeleted) { survive_loss("delete", "b0"); }
TEST_F(Links, TheOtherDeviceDeleted) { survive_loss("delete", "a1"); }

TEST_F(Links, ARailThatCameBackTakesOverInTurn) {
  will_damage();
  stream_through(on_two_rails(), [](const Gauge& gauge) {
    change_network("unplug a0");
    gauge.await_flow();
    change_network("repair a0");
    change_network("unplug a1");
  });
}

TEST_F(Links, HomeRailsOnDifferentCablesStillMeet) {
  will_damage();
  stream_through(between("a0,a1", "b1,b0"), [](const Gauge&) { change_network("unplug a1"); });
}

TEST_F(Links, LargeMessagesUseBothRails) {
  run_ranks({.job = on_two_rails()}, [](Rank& r) {
    Bytes bytes = pattern(8 * mib, 1);
    const auto carry = [&] {
      if (r.rank == 0) return r.send(1, bytes);
      wipe(bytes);
      r.receive(0, bytes);
      EXPECT_TRUE(holds(bytes, 1));
    };
    // The second rail connects meanwhile, and may take longer than one message does.
    const uint64_t idle = bytes_sent_by("a1");
    for (int i = 0; i < 10 && r.exchange(bytes_sent_by("a1") - idle)[0] < mib; ++i) carry();
    const std::array before{bytes_sent_by("a0"), bytes_sent_by("a1")};
    r.barrier();
    carry();
    EXPECT_GT(bytes_sent_by("a0") - before[0], mib);
    EXPECT_GT(bytes_sent_by("a1") - before[1], mib);
  });
}

constexpr int timeout_s = 4;

RankJob with_short_timeout() {
  Job job = on_two_rails();
  job.settings["FI_PINION_PEER_TIMEOUT"] = std::to_string(timeout_s);
  job.may_warn = {"rxe_", "peer"};
  return {.job = job};
}

void unplug_both(Rank& r) {
  if (r.rank == 0) change_network("unplug a0 a1");
  r.barrier(Progress::no);
}

// Returns how many.
size_t start_one_of_each(Rank& r, Bytes& large, Target target) {
  const std::span<uint8_t> small = std::span(large).first(100);
  r.post([&] { return send_with(r, r.other, small, 1, FI_COMPLETION | FI_DELIVERY_COMPLETE); });
  r.start_send(r.other, large, 2);
  r.start_receive(r.other, large, 3);
  r.start_write(r.other, small, target);
  r.start_read(r.other, large, target);
  r.post([&] {
    return fi_fetch_atomic(r.ep, small.data(), 1, nullptr, &small[8], nullptr, r.other, target.address,
                           target.key, FI_UINT64, FI_SUM, &r);
  });
  return 6;
}

void expect_each_to_fail(Rank& r, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const Completion failed = r.next();
    if (i == 0) std::printf("%s\n", failed.text.c_str());
    EXPECT_EQ(failed.err, FI_ECONNRESET) << failed.text;
    EXPECT_PRED2(contains, failed.text, r.names[r.other].ip() + ":" + r.names[r.other].port());
    EXPECT_PRED2(contains, failed.text, "FI_PINION_PEER_TIMEOUT");
  }
}

TEST_F(Links, WithEveryRailGoneOperationsFailAndRepairHelps) {
  will_damage();
  run_ranks(with_short_timeout(), [](Rank& r) {
    Bytes window(rendezvous_bytes);
    Bytes large(rendezvous_bytes);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[r.other];
    expect_messages_flow(r, r.other);
    EXPECT_EQ(r.read(r.other, large, target), 0);
    r.barrier();
    unplug_both(r);
    const auto unplugged = Clock::now();
    expect_each_to_fail(r, start_one_of_each(r, large, target));
    expect_within(unplugged, timeout_s + 1, "every operation had failed");
    r.barrier();
    if (r.rank == 0) change_network("repair a0 a1");
    r.barrier();
    expect_messages_flow(r, r.other);
    EXPECT_EQ(r.write(r.other, large, target), 0);
    r.barrier();
  });
}

TEST_F(Links, WithEveryRailGoneClosingIsPrompt) {
  will_damage();
  run_ranks(with_short_timeout(), [](Rank& r) {
    Bytes window(rendezvous_bytes);
    Bytes large(rendezvous_bytes);
    const Region region(r.domain, window);
    const Target target = r.exchange(region.target)[r.other];
    expect_messages_flow(r, r.other);
    r.barrier();
    unplug_both(r);
    expect_each_to_fail(r, start_one_of_each(r, large, target));
    // This one has to dial.
    r.start_send(r.other, large);
    const auto closing = Clock::now();
    r.drop();
    expect_within(closing, 2, "closed");
    r.completions.clear();
  });
}

TEST_F(Links, AKilledProcessIsReportedAtOnce) {
  Job job = on_two_rails();
  job.may_warn = {"peer"};
  run_ranks({.job = job}, [](Rank& r) {
    Bytes bytes(8);
    expect_messages_flow(r, r.other);
    r.barrier();
    if (r.rank == 1) r.await_death();
    r.start_receive(1, bytes);
    r.kill(1);
    const auto killed = Clock::now();
    const Completion failed = r.result(bytes.data());
    expect_within(killed, 1, "the death was reported");
    EXPECT_NE(failed.err, 0);
    EXPECT_PRED2(contains, failed.text, ":" + r.names[1].port());
  });
}

TEST_F(Links, AStoppedProcessWithAFullReceiveQueueIsNotDead) {
  RankJob setup = with_short_timeout();
  setup.job.may_warn = {};
  run_ranks(setup, [](Rank& r) {
    constexpr uint64_t flood = 1500;  // three times the receive queue
    Bytes reply(8);
    std::vector<uint64_t> numbers(flood);
    // The receiver lends credit only to a sender that has used up what it had.
    for (uint64_t& number : numbers) {
      if (r.rank == 0) r.start_send(1, bytes_in(number));
      if (r.rank == 1) r.start_receive(0, bytes_in(number));
    }
    r.complete_all(flood);
    r.barrier();
    if (r.rank == 1) {
      for (uint64_t i = 0; i < flood; ++i) {
        r.receive(0, bytes_in(numbers[0]));
        ASSERT_EQ(numbers[0], i);
      }
      return r.send(0, reply);
    }
    r.stop(1);
    r.start_receive(1, reply);
    for (uint64_t i = 0; i < flood; ++i) r.start_send(1, bytes_in(numbers[i] = i));
    r.poll_for(std::chrono::seconds(5 * timeout_s / 2));
    EXPECT_LT(r.completions.size(), flood) << "nothing had to wait";
    r.resume(1);
    r.complete_all(flood + 1);
    EXPECT_EQ(r.stats().failed_peers, 0U);
  });
}

}  // namespace
}  // namespace pinion::test
