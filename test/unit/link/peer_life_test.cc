// The local link with peers that compute, stop, sleep, fork, die and come back.
#include <rdma/fi_errno.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

#include "base/os/compat.h"
#include "base/os/system.h"
#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

// Opens an endpoint and never polls it.
void compute(Pipe& parent) {
  const Endpoint endpoint;
  parent.put(endpoint.port());
  parent.get();
}

void expect_closed(Endpoint& endpoint, int error) {
  ASSERT_TRUE(endpoint.until([&] { return !endpoint.closed.empty(); }));
  EXPECT_EQ(endpoint.closed.back().error, error) << endpoint.closed.back().reason;
}

TEST(LocalPeer, AcceptsWhileItComputes) {
  Child peer(compute);
  Endpoint endpoint;
  EXPECT_TRUE(Endpoint::try_send(endpoint.connect(peer.get()), pattern(8, 1)));
}

TEST(LocalPeer, CrossedConnectsOpenTheDialledChannelsOnce) {
  for (int round = 0; round < 100; ++round) {
    Endpoint a;
    Endpoint b;
    Channel* from_a = a.link->connect(loopback(b.port()));
    if (round % 4 == 0) pause_briefly();
    Channel* from_b = b.link->connect(loopback(a.port()));
    ASSERT_EQ(&a.accept(), from_a);
    ASSERT_EQ(&b.accept(), from_b);
    a.send(*from_a, pattern(8, 1));
    b.send(*from_b, pattern(8, 2));
    ASSERT_EQ(b.receive(), pattern(8, 1));
    ASSERT_EQ(a.receive(), pattern(8, 2));
    ASSERT_EQ(a.opened + b.opened, 2U);
    ASSERT_EQ(a.closed.size() + b.closed.size(), 0U);
  }
}

TEST(LocalPeer, ManyProcessesConnectAllToAllAtOnce) {
  constexpr size_t count = 16;
  std::deque<Child> peers;
  for (size_t i = 0; i < count; ++i) {
    peers.emplace_back([](Pipe& parent) {
      Endpoint endpoint;
      parent.put(endpoint.port());
      std::vector<uint16_t> ports(count);
      for (uint16_t& port : ports) port = parent.get();
      for (const uint16_t port : ports)
        EXPECT_EQ(!endpoint.link->connect(loopback(port)), port == endpoint.port());
      ASSERT_TRUE(endpoint.until([&] { return endpoint.channels.size() == count - 1; }));
      for (const auto& [port, channel] : endpoint.channels) endpoint.send(*channel, pattern(4000, port));
      for (size_t peer = 1; peer < count; ++peer)
        EXPECT_EQ(endpoint.receive(), pattern(4000, endpoint.port()));
      EXPECT_EQ(endpoint.opened, count - 1);
      EXPECT_TRUE(endpoint.closed.empty());
      parent.put();
      parent.get();
    });
  }
  std::vector<uint64_t> ports;
  for (Child& peer : peers) ports.push_back(peer.get());
  for (const uint64_t port : ports) {
    for (Child& peer : peers) peer.put(port);
  }
  for (Child& peer : peers) peer.get();
  for (Child& peer : peers) peer.put();
  for (Child& peer : peers) EXPECT_TRUE(peer.succeeds());
}

TEST(LocalPeer, PacketsOutliveAKilledSenderAndItsRestartIsANewChannel) {
  const auto sender = [](Pipe& parent) {
    Endpoint endpoint(LinkKind::local, parent.get());
    Channel& channel = endpoint.connect(parent.get());
    for (uint32_t i = 0; i < 100; ++i) endpoint.send(channel, pattern(i % 5 == 0 ? 8000 : 8, i));
    parent.put(endpoint.port());
    parent.get();
  };
  Child lives[] = {Child(sender), Child(sender)};
  Endpoint endpoint;
  uint64_t port = 0;
  for (Child& life : lives) {
    life.put(port);
    life.put(endpoint.port());
    port = life.get();
    life.kill();
  }
  ASSERT_TRUE(endpoint.until([&] { return endpoint.closed.size() == 2; }));
  EXPECT_EQ(endpoint.closed[0].error, FI_ECONNRESET);
  EXPECT_EQ(endpoint.closed[0].packets_before, 100U);
  for (uint32_t i = 0; i < 200; ++i) ASSERT_EQ(endpoint.receive(), pattern(i % 5 == 0 ? 8000 : 8, i % 100));
}

TEST(LocalPeer, PoolBlocksOfAClosedChannelAreNotReusedUntilRead) {
  Endpoint sender;
  Endpoint slow;
  Endpoint quick;
  Channel& closing = sender.connect(slow.port());
  sender.send(closing, pattern(8000, 1));
  closing.close();
  expect_closed(sender, 0);
  for (uint32_t i = 0; i < 300; ++i) {
    sender.send(sender.connect(quick.port()), pattern(8000, 2));
    quick.receive();
  }
  EXPECT_EQ(slow.receive(), pattern(8000, 1));
  expect_closed(slow, FI_ECONNRESET);
}

// Dies while a child of its own holds its sockets open.
void die_behind_a_child(Pipe& parent) {
  const Endpoint endpoint;
  parent.put(endpoint.port());
  parent.get();
  if (fork() == 0) {
    is_readable(parent.socket.get(), 20'000);
    _exit(0);
  }
  _exit(0);
}

TEST(LocalPeer, DeathIsSeenThoughAForkedChildHoldsTheSocket) {
  Child peer(die_behind_a_child);
  Endpoint endpoint;
  const uint16_t port = peer.get();
  endpoint.connect(port);
  peer.put();
  expect_closed(endpoint, FI_ECONNRESET);
  endpoint.closed.clear();
  ASSERT_NE(endpoint.link->connect(loopback(port)), nullptr);
  expect_closed(endpoint, FI_ECONNREFUSED);
}

TEST(LocalPeer, TicksFindADeathWithoutPidfds) {
  Child old_kernel([](Pipe& /*parent*/) {
    Child peer(die_behind_a_child);
    ASSERT_TRUE(deny_system_call(SYS_pidfd_open, ENOSYS));
    Endpoint endpoint;
    endpoint.connect(peer.get());
    peer.put();
    ASSERT_TRUE(peer.succeeds());
    expect_closed(endpoint, FI_ECONNRESET);
  });
  EXPECT_TRUE(old_kernel.succeeds());
}

TEST(LocalPeer, AForkedChildThatClosesTheLinkLeavesItsParentConnected) {
  Endpoint a;
  Endpoint b;
  Channel& channel = a.connect(b.port());
  const Bytes source = pattern(100, 1);
  const RemoteBuffer exposed = a.expose(channel, source);
  EXPECT_TRUE(Child([&](Pipe& /*parent*/) { a.link.reset(); }).succeeds());
  Bytes into(100);
  EXPECT_EQ(b.read(b.accept(), into, exposed), 0);
  Endpoint c;
  c.connect(a.port());
  b.progress();
  EXPECT_TRUE(b.closed.empty());
}

TEST(LocalPeer, StoppedPeersAreNotDeadAndBlockNobody) {
  std::deque<Child> stopped;
  for (int i = 0; i < 6; ++i) stopped.emplace_back(compute);
  Child late(compute);
  Endpoint sender;
  Endpoint healthy;
  for (Child& peer : stopped) {
    Channel& channel = sender.connect(peer.get());
    peer.stop();
    for (const Bytes packet(8000); Endpoint::try_send(channel, packet);) {
    }
  }
  const uint16_t late_port = late.get();
  late.stop();
  ASSERT_NE(sender.link->connect(loopback(late_port)), nullptr);

  Channel& channel = sender.connect(healthy.port());
  for (uint32_t i = 0; i < 50; ++i) {
    const Bytes packet = pattern(channel.limits.packet_bytes - (i * 100), i);
    ASSERT_TRUE(healthy.until([&] { return Endpoint::try_send(channel, packet); }));
    ASSERT_EQ(healthy.receive(), packet);
  }
  late.resume();
  EXPECT_TRUE(sender.until([&] { return sender.channels.contains(late_port); }));
  EXPECT_TRUE(sender.closed.empty());
}

TEST(LocalPeer, ComingAndGoingLeavesNothingOpen) {
  const size_t at_start = open_descriptors();
  {
    Endpoint server;
    const size_t idle = open_descriptors();
    for (uint32_t i = 0; i < 200; ++i) {
      Endpoint client;
      if (i % 4 == 0) {
        client.link->connect(loopback(server.port()))->close();
        expect_closed(client, 0);
        continue;
      }
      client.connect(server.port());
      Channel& channel = server.connect(client.port());
      server.send(channel, pattern(8000, i));
      if (i % 2 == 0) channel.close();
      server.progress();
    }
    EXPECT_TRUE(server.until([&] { return server.channels.empty() && open_descriptors() == idle; }));
  }
  EXPECT_EQ(open_descriptors(), at_start);
}

TEST(LocalPeer, OutOfDescriptorsItRefusesAndRecovers) {
  // With none, one and two to spare, it runs out at the socket, the pidfd and the shared memory.
  for (const size_t spare : {0, 1, 2}) {
    Child peer([spare](Pipe& parent) {
      const Endpoint endpoint;
      const rlimit few{64, 64};
      setrlimit(RLIMIT_NOFILE, &few);
      std::vector<FileDescriptor> hoard;
      while (FileDescriptor fd{dup(STDERR_FILENO)}) hoard.push_back(std::move(fd));
      hoard.resize(hoard.size() - spare);
      parent.put(endpoint.port());
      parent.get();
      hoard.clear();
      parent.put();
      parent.get();
    });
    Endpoint endpoint;
    const uint16_t port = peer.get();
    ASSERT_NE(endpoint.link->connect(loopback(port)), nullptr);
    expect_closed(endpoint, FI_ECONNABORTED);
    EXPECT_NE(endpoint.closed.at(0).reason.find("out of descriptors"), std::string::npos);
    peer.put();
    peer.get();
    endpoint.connect(port);
  }
}

// Sleeps with no tick, so a lost wake-up fails the test.
void sleep_until(Endpoint& endpoint, const std::function<bool()>& done) {
  while (!done()) {
    if (endpoint.link->poll() || !endpoint.link->prepare_sleep()) continue;
    ASSERT_TRUE(is_readable(endpoint.link->wait_fd(), 20'000));
  }
}

TEST(LocalSleep, NoWakeUpIsLostInAPingPong) {
  const auto play = [](Endpoint& endpoint, Channel& channel, bool serves) {
    for (int round = 0; round < 2000 && !::testing::Test::HasFailure(); ++round) {
      if (serves) endpoint.send(channel, pattern(8, round));
      // Keeps the ring from being polled, which would call for ticks.
      std::ignore = endpoint.link->prepare_sleep();
      sleep_until(endpoint, [&] { return !endpoint.packets.empty(); });
      EXPECT_EQ(endpoint.receive(), pattern(8, round));
      if (!serves) endpoint.send(channel, pattern(8, round));
    }
  };
  Child peer([&](Pipe& parent) {
    Endpoint endpoint;
    play(endpoint, endpoint.connect(parent.get()), true);
  });
  Endpoint endpoint;
  peer.put(endpoint.port());
  play(endpoint, endpoint.accept(), false);
  EXPECT_TRUE(peer.succeeds());
}

TEST(LocalSleep, EachKindOfNewsWakesAndNothingElse) {
  Endpoint sleeper;
  auto peer = std::make_unique<Endpoint>();
  const auto expect_wake_up = [&](const char* cause, const std::function<void()>& act) {
    ASSERT_TRUE(sleeper.until(
        [&] { return sleeper.link->prepare_sleep() && !is_readable(sleeper.link->wait_fd()); }));
    act();
    EXPECT_TRUE(is_readable(sleeper.link->wait_fd(), 20'000)) << cause;
  };
  expect_wake_up("a connection", [&] { peer->connect(sleeper.port()); });
  Channel& out = sleeper.accept();
  Channel& in = peer->accept();
  for (int i = 0; i < 100; ++i) {
    peer->send(in, pattern(8, 1));
    sleeper.link->poll();
  }
  expect_wake_up("a packet on a ring that was being polled", [&] { peer->send(in, pattern(8, 1)); });
  while (Endpoint::try_send(out, pattern(8, 1))) {
  }
  expect_wake_up("room", [&] { peer->progress(); });
  expect_wake_up("another thread's work", [&] { Endpoint::try_send(out, pattern(8, 1), {.confirm = true}); });
  expect_wake_up("a peer's end", [&] { peer.reset(); });
  EXPECT_TRUE(sleeper.until([&] { return sleeper.link->prepare_sleep() && !sleeper.link->needs_tick(); }));
}

TEST(LocalPolling, MorePeersThanArePolledAllGetThroughBeforeAndAfterIdling) {
  Endpoint hub;
  std::deque<Endpoint> peers(70);
  for (Endpoint& peer : peers) peer.connect(hub.port());
  ASSERT_TRUE(hub.until([&] { return hub.channels.size() == peers.size(); }));
  for (int round = 0; round < 40; ++round) {
    for (Endpoint& peer : peers) peer.send(peer.accept(), pattern(8, 1));
    hub.link->poll();
    ASSERT_EQ(std::exchange(hub.packets, {}).size(), peers.size());
    for (int idle = 0; round >= 12 && round % 12 < 5 && idle < round % 12; ++idle) hub.link->tick(0);
  }
}

}  // namespace
}  // namespace pinion::test
