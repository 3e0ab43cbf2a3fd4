// Peers that die, stop, leave, come back or were never there.
#include <dirent.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <unistd.h>

#include <algorithm>

#include "api/transfers.h"
#include "base/os/compat.h"

namespace pinion::test {
namespace {

constexpr int victim = 1;

// The survivors may report a lost peer.
RankJob with_a_death(int ranks) { return {.job = {.ranks = ranks, .may_warn = {"peer"}}}; }

bool means_gone(ssize_t error) {
  return error == FI_ECONNRESET || error == FI_ECONNREFUSED || error == FI_EHOSTUNREACH ||
         error == FI_ETIMEDOUT;
}

void expect_names_peer(const Completion& failed, const Name& peer) {
  EXPECT_PRED1(means_gone, failed.err) << failed.text;
  EXPECT_PRED2(contains, failed.text, ":" + peer.port());
}

// The error may come from the call or in a completion.
int try_send(Endpoint& from, fi_addr_t peer, std::span<uint8_t> bytes) {
  const ssize_t refused =
      from.try_post([&] { return send_with(from, peer, bytes, 0, FI_COMPLETION | FI_DELIVERY_COMPLETE); });
  return refused != 0 ? static_cast<int>(-refused) : from.result(bytes.data()).err;
}

struct Scene {
  Rank& r;
  Bytes large = Bytes(scaled(16 * mib, 2 * mib));
  Bytes small = Bytes(8);
  Target target{};
};

// A protocol state. The victim reaches its part and polls no more; the survivor then starts `operations`.
struct State {
  const char* name;
  void (*dying)(Scene&);
  void (*surviving)(Scene&);
  size_t operations;
  bool may_succeed = false;  // since the data needs nothing more of the victim
  bool connected = true;
};

void send_levels(Scene& s) {
  for (const uint64_t level : {FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE}) {
    s.r.post([&] { return send_with(s.r, victim, s.small, 0, FI_COMPLETION | level); });
  }
}

void add_and_fetch(Scene& s) {
  const auto [address, key] = s.target;
  s.r.post([&] {
    return fi_atomic(s.r.ep, s.large.data(), mib, nullptr, victim, address, key, FI_UINT8, FI_SUM, &s);
  });
  s.r.post([&] {
    return fi_fetch_atomic(s.r.ep, nullptr, 8, nullptr, s.small.data(), nullptr, victim, address, key,
                           FI_UINT8, FI_ATOMIC_READ, &s);
  });
}

void send_many(Scene& s) {
  for (int i = 0; i < 300; ++i) s.r.start_send(victim, std::span(s.large).first(6000));
}

void receive_part_of(Scene& s, size_t size) {
  await_unexpected(s.r, 1);
  s.r.start_receive(victim, std::span(s.large).first(size));
}

const std::array<State, 11> states{{
    {"Connecting", nullptr, send_levels, 2, false, false},
    {"AwaitingAMessage", nullptr, [](Scene& s) { s.r.start_receive(victim, s.small); }, 1},
    {"AwaitingAnAck", nullptr, send_levels, 2},
    {"AwaitingAMatch", nullptr, [](Scene& s) { s.r.start_send(victim, s.large); }, 1},
    {"AwaitingCredit", nullptr, send_many, 300, true},
    {"PullingALargeMessage", [](Scene& s) { s.r.start_send(0, s.large); },
     [](Scene& s) { receive_part_of(s, s.large.size()); }, 1, true},
    {"ReceivingSegments", [](Scene& s) { s.r.start_send(0, std::span(s.large).first(20'000)); },
     [](Scene& s) { receive_part_of(s, 20'000); }, 1, true},
    {"Writing", nullptr, [](Scene& s) { s.r.start_write(victim, s.large, s.target); }, 1, true},
    {"Reading", nullptr, [](Scene& s) { s.r.start_read(victim, s.large, s.target); }, 1, true},
    {"AwaitingAtomics", nullptr, add_and_fetch, 2},
    {"HeldByAFence", nullptr,
     [](Scene& s) {
       add_and_fetch(s);
       s.r.post([&] { return send_with(s.r, victim, s.small, 0, FI_COMPLETION | FI_FENCE); });
     },
     3},
}};

class KilledPeer : public testing::TestWithParam<size_t> {};

TEST_P(KilledPeer, FailsEachOperationOnceAndOthersGoOn) {
  const State& state = states.at(GetParam());
  run_ranks(with_a_death(3), [&](Rank& r) {
    Scene scene{r};
    const Region region(r.domain, scene.large);
    scene.target = r.exchange(region.target)[victim];
    if (state.connected) r.connect_all();
    if (r.rank == victim) {
      if (state.dying != nullptr) state.dying(scene);
      r.tell(0);
      r.await_death();
    }
    Bytes wildcard(8);
    if (r.rank == 2) {
      r.hear(0);
      expect_messages_flow(r, 0);
      return r.send(0, wildcard, 9);
    }
    r.start_receive(FI_ADDR_UNSPEC, wildcard, 9);
    r.hear(victim);
    state.surviving(scene);
    r.poll();
    r.kill(victim);
    const auto killed = Clock::now();
    for (size_t i = 0; i < state.operations; ++i) {
      const Completion done = r.next();
      if (done.err != 0 || !state.may_succeed) expect_names_peer(done, r.names[victim]);
    }
    EXPECT_LT(Clock::now() - killed, scaled(1s, 10s));
    EXPECT_PRED1(means_gone, try_send(r, victim, scene.small));
    r.tell(2);
    expect_messages_flow(r, 2);
    r.complete(wildcard.data());
  });
}

INSTANTIATE_TEST_SUITE_P(While, KilledPeer, testing::Range<size_t>(0, states.size()),
                         [](const auto& state) { return states.at(state.param).name; });

TEST(Peers, KilledAtARandomMomentOfMixedTrafficLeaveNothingPending) {
  for (int round = 0; round < scaled(12, 2); ++round) {
    run_ranks(with_a_death(3), [&](Rank& r) {
      Bytes window(rendezvous_bytes);
      const Region region(r.domain, window);
      const Target target = r.exchange(region.target)[1 - r.rank % 2];
      r.connect_all();
      if (r.rank == 2) {
        r.poll_for(round * scaled(1ms, 150ms) + 500us);
        return r.kill(victim);
      }
      const fi_addr_t peer = 1 - r.rank;
      const Bytes out(rendezvous_bytes);
      Bytes in(rendezvous_bytes);
      for (size_t step = 0, failures = 0; failures == 0 || r.rank == victim; ++step) {
        const size_t size = size_classes()[step % size_classes().size()];
        const auto [address, key] = target;
        const std::array<ssize_t, 4> results{
            r.try_post([&] { return fi_tsend(r.ep, out.data(), size, nullptr, peer, 0, &r); }),
            r.try_post([&] { return fi_trecv(r.ep, in.data(), size, nullptr, peer, 0, 0, &r); }),
            r.try_post([&] { return fi_write(r.ep, out.data(), size, nullptr, peer, address, key, &r); }),
            r.try_post([&] { return fi_read(r.ep, in.data(), size, nullptr, peer, address, key, &r); })};
        for (const ssize_t result : results) {
          const ssize_t error = result != 0 ? -result : r.next().err;
          ASSERT_TRUE(error == 0 || means_gone(error)) << fi_strerror(static_cast<int>(error));
          failures += error != 0 ? 1 : 0;
        }
      }
    });
  }
}

TEST(Peers, WhatADeadOneSentStillArrivesUnlessItWasOnlyOffered) {
  run_ranks(with_a_death(2), [](Rank& r) {
    Bytes small = pattern(100, r.rank);
    Bytes large(rendezvous_bytes);
    r.connect_all();
    if (r.rank == victim) {
      r.send(0, small, 1);
      r.start_send(0, large, 2);
      r.await_death(Progress::yes);
    }
    await_unexpected(r, 2);
    r.kill(victim);
    EXPECT_PRED1(means_gone, try_send(r, victim, small));
    r.receive(victim, small, 1);
    EXPECT_TRUE(holds(small, victim));
    r.start_receive(victim, large, 2);
    expect_names_peer(r.result(large.data()), r.names[victim]);
    EXPECT_EQ(r.stats().unexpected_bytes, 0U);
  });
}

TEST(Peers, DeathIsSeenThoughAForkedChildLivesOn) {
  run_ranks(with_a_death(2), [](Rank& r) {
    Bytes bytes(8);
    r.connect_all();
    const pid_t survivor = r.exchange(getpid())[0];
    if (r.rank == victim) {
      pollfd end_of_survivor{static_cast<int>(syscall(SYS_pidfd_open, survivor, 0)), POLLIN, 0};
      ASSERT_GE(end_of_survivor.fd, 0);
      if (fork() == 0) _exit(poll(&end_of_survivor, 1, -1));
      r.tell(0);
      r.await_death();
    }
    r.hear(victim);
    r.start_receive(victim, bytes);
    r.kill(victim);
    const auto killed = Clock::now();
    expect_names_peer(r.result(bytes.data()), r.names[victim]);
    EXPECT_LT(Clock::now() - killed, scaled(1s, 10s));
  });
}

// Rank 2 takes the victim's address. Either side may speak first.
void restart(Rank& r, bool successor_first) {
  Bytes bytes = pattern(64, r.rank);
  r.connect_all();
  if (r.rank == victim) r.await_death();
  if (r.rank == 2) {
    r.kill(victim);
    Endpoint successor({.node = r.names[victim].ip(), .service = r.names[victim].port()});
    const fi_addr_t peer = successor.insert(r.names[0]);
    if (successor_first) successor.start_send(peer, bytes);
    r.tell(0);
    if (successor_first) successor.complete(bytes.data());
    successor.receive(peer, bytes);
    EXPECT_TRUE(holds(bytes, 0));
    return r.barrier();
  }
  r.hear(2, Progress::no);
  if (successor_first) {
    Bytes in(64);
    EXPECT_EQ(r.receive(FI_ADDR_UNSPEC, in).source, fi_addr_t{victim});
    EXPECT_TRUE(holds(in, 2));
    EXPECT_EQ(try_send(r, victim, bytes), 0);
  } else {
    for (int error = 0; (error = try_send(r, victim, bytes)) != 0; r.poll_for(10ms))
      ASSERT_PRED1(means_gone, error);
  }
  r.barrier();
}

TEST(Peers, OneThatRestartsAtTheSameAddressIsReached) {
  run_ranks(with_a_death(3), [](Rank& r) { restart(r, false); });
}

TEST(Peers, OneThatRestartsAtTheSameAddressIsHeard) {
  run_ranks(with_a_death(3), [](Rank& r) { restart(r, true); });
}

TEST(Peers, AStoppedOneIsNotDead) {
  const Job job{.settings = {{"FI_PINION_PEER_TIMEOUT", scaled("200ms", "1s")}}};
  run_ranks({.job = job}, [](Rank& r) {
    std::deque<Bytes> messages;
    for (size_t i = 0; i < scaled(400U, 40U); ++i)
      messages.push_back(pattern(size_classes()[i % 8] + 1, i + r.rank));
    Bytes reply(8);
    r.connect_all();
    if (r.rank == victim) {
      for (size_t i = 0; i < messages.size(); ++i) {
        r.receive(0, messages[i]);
        ASSERT_TRUE(holds(messages[i], i));
      }
      return r.send(0, reply);
    }
    r.stop(victim);
    r.start_receive(victim, reply);
    for (const Bytes& message : messages) r.start_send(victim, message);
    r.poll_for(scaled(1s, 3s));
    r.resume(victim);
    r.complete_all(messages.size() + 1);
    EXPECT_EQ(r.stats().failed_peers, 0U);
  });
}

TEST(Peers, AnOrderlyCloseLeavesDirectedReceivesPostedAndFailsSends) {
  run_ranks(with_a_death(2), [](Rank& r) {
    Bytes bytes(8);
    Bytes room(8);
    r.connect_all();
    if (r.rank == 0) r.start_receive(1, room);
    r.barrier();
    if (r.rank == 1) return r.close();
    r.poll_until([&] { return r.stats().connected_peers == 0; });
    r.poll_for(quiet_time());
    EXPECT_TRUE(r.completions.empty());
    EXPECT_TRUE(r.warnings().empty());
    must(fi_cancel(&r.ep->fid, room.data()));
    EXPECT_EQ(r.result(room.data()).err, FI_ECANCELED);
    EXPECT_PRED1(means_gone, try_send(r, 1, bytes));
  });
}

TEST(Peers, NobodyAtTheAddressIsAnErrorForSendsAndInjects) {
  RankJob setup = with_a_death(2);
  setup.traffic = false;
  run_ranks(setup, [](Rank& r) {
    if (r.rank == 1) r.close();
    r.barrier();
    if (r.rank == 1) return;
    Bytes bytes(8);
    r.start_send(1, bytes);
    expect_names_peer(r.result(bytes.data()), r.names[1]);
    // One that was queued before the refusal came fails in the completion queue.
    const ssize_t result = r.try_post([&] { return fi_tinject(r.ep, bytes.data(), 8, 1, 0); });
    EXPECT_PRED1(means_gone, result != 0 ? -result : r.next().err);
  });
}

void enter_namespace(int kind) {
  if (unshare(kind) != 0 && unshare(kind | CLONE_NEWUSER) != 0) GTEST_SKIP() << "namespaces are not allowed";
}

// A network of loopback alone, so that nothing can leave it.
void isolate_network(Process&) {
  enter_namespace(CLONE_NEWNET);
  ifreq loopback{.ifr_ifrn = {"lo"}};
  loopback.ifr_flags = IFF_UP;
  const int control = socket(AF_INET, SOCK_DGRAM, 0);
  must(ioctl(control, SIOCSIFFLAGS, &loopback));
  close(control);
}

TEST(Peers, ARemoteOneWithNoDeviceIsUnreachable) {
  Job job{.ranks = 1, .may_warn = {"203.0.113.1"}};
  if (over_verbs() || access("/dev/infiniband", F_OK) == 0) job.settings = {{"FI_PINION_LINK", "local"}};
  run_ranks({.job = job, .prepare = isolate_network}, [](Rank& r) {
    const sockaddr_in documentation{AF_INET, htons(4791), {htonl(0xcb007101)}};
    Name remote{};
    std::memcpy(&remote.storage, &documentation, sizeof documentation);
    const fi_addr_t peer = r.insert(remote);
    Bytes bytes(8);
    EXPECT_EQ(try_send(r, peer, bytes), FI_EHOSTUNREACH);
    EXPECT_EQ(r.try_post([&] { return fi_tinject(r.ep, bytes.data(), 8, peer, 0); }), -FI_EHOSTUNREACH);
    expect_messages_flow(r, 0);
  });
}

// Other programs may use /dev/shm meanwhile, so the test looks at what the ranks have open or mapped.
TEST(Peers, KilledOnesLeaveNothingInDevShm) {
  run_ranks(with_a_death(2), [](Rank& r) {
    expect_messages_flow(r, r.other);
    const int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    const std::string mappings = read_whole(maps);
    ::close(maps);
    EXPECT_PRED2(contains, mappings, "libpinion-fi");
    EXPECT_FALSE(contains(mappings, "/dev/shm") || contains(mappings, "/SYSV")) << mappings;
    r.barrier();
    if (r.rank == victim) r.await_death();
    r.kill(victim);
    DIR* folder = opendir("/dev/shm");
    while (const dirent* entry = folder != nullptr ? readdir(folder) : nullptr) {
      EXPECT_FALSE(contains(entry->d_name, "pinion")) << entry->d_name;
    }
    if (folder != nullptr) closedir(folder);
  });
}

TEST(Peers, RemovingAnAddressFreesThePeerAndItCanComeBack) {
  run_ranks([](Rank& r) {
    for (int round = 0; round < 3; ++round) {
      expect_messages_flow(r, r.other);
      r.barrier();
      if (r.rank == 0) {
        const uint64_t peers = r.stats().peers;
        fi_addr_t index = 1;
        must(fi_av_remove(r.av, &index, 1, 0));
        EXPECT_EQ(fi_tinject(r.ep, nullptr, 0, 1, 0), -FI_EINVAL);
        r.poll_until([&] { return r.stats().peers == peers - 1; });
        EXPECT_EQ(r.insert(r.names[1]), 1U);
      }
      r.poll_until([&] { return r.stats().connected_peers == 0; });
      r.barrier();
    }
  });
}

TEST(Peers, SendsThatWereAcceptedOutliveTheRemovalOfTheirAddress) {
  run_ranks([](Rank& r) {
    std::deque<Bytes> messages;
    for (const size_t size : size_classes()) messages.push_back(pattern(size + 1, r.rank));
    for (Bytes& message : messages) {
      if (r.rank == 0) r.start_send(1, message);
    }
    fi_addr_t index = 1;
    if (r.rank == 0) must(fi_av_remove(r.av, &index, 1, 0));
    r.barrier();
    if (r.rank == 0) return r.complete_all(messages.size());
    for (Bytes& message : messages) {
      r.receive(0, message);
      EXPECT_TRUE(holds(message, 0));
    }
  });
}

}  // namespace
}  // namespace pinion::test
