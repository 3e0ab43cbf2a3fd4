// FI_EP_MSG. Rank 0 listens, and the others connect.
#include <netinet/in.h>
#include <poll.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "api/connections.h"
#include "api/memory_privileges.h"
#include "api/objects.h"
#include "api/transfers.h"

namespace pinion::test {
namespace {

TEST(Connected, CarriesConnectionDataMessagesAndShutdown) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    const std::string large(300000, 'L');
    if (process.rank == 0) {
      const Event request = side.expect(FI_CONNREQ);
      EXPECT_EQ(request.subject, &side.pep->fid);
      EXPECT_EQ(request.data, std::string(256, 'q'));
      const Connection server = side.open(request.info.get());
      EXPECT_EQ(name_of(&server.ep->fid).port(), side.listener.port());
      must(fi_accept(server.ep.get(), large.data(), large.size()));
      side.expect(FI_CONNECTED);
      EXPECT_EQ(server.receive(), large);
      side.expect(FI_SHUTDOWN);
      EXPECT_EQ(server.receive(), "last words");
      EXPECT_EQ(fi_inject(server.ep.get(), "x", 1, 0), -FI_ENOTCONN);
      return Process::barrier();
    }
    const Connection client = side.open(side.home.info.get());
    const std::string request(257, 'q');
    EXPECT_EQ(fi_connect(client.ep.get(), &side.listener, request.data(), 257), -FI_EINVAL);
    must(fi_connect(client.ep.get(), &side.listener, request.data(), 256));
    EXPECT_EQ(fi_inject(client.ep.get(), "x", 1, 0), -FI_ENOTCONN);
    EXPECT_EQ(side.expect(FI_CONNECTED).data, large.substr(0, 256)) << "cut to FI_OPT_CM_DATA_SIZE";
    EXPECT_EQ(fi_connect(client.ep.get(), &side.listener, nullptr, 0), -FI_EISCONN);
    Name peer{};
    size_t length = sizeof peer;
    must(fi_getpeer(client.ep.get(), &peer, &length));
    EXPECT_EQ(peer.port(), side.listener.port());
    client.send(large);
    client.send("last words");
    must(fi_shutdown(client.ep.get(), 0));
    side.expect(FI_SHUTDOWN);
    Process::barrier();
  });
}

TEST(Connected, HasRmaAndAtomicsDrivenByAThreadThatReadsEvents) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    Array<uint64_t> words{0, 40};
    const Region region(side.home.domain.get(), bytes_in(words));
    const Target target = process.exchange(region.target)[0];
    const Connection connection = side.connect();
    if (process.rank == 0) {
      std::thread([&] { side.expect(FI_SHUTDOWN); }).join();
      EXPECT_EQ(words.on_host(), (std::vector<uint64_t>{2, 42}));
      return;
    }
    const Value<uint64_t> two(2);
    Value<uint64_t> before;
    must(fi_write(connection.ep.get(), two.data(), 8, nullptr, 0, target.address, target.key, nullptr));
    connection.complete();
    must(fi_fetch_atomic(connection.ep.get(), two.data(), 1, nullptr, before.data(), nullptr, 0,
                         target.address + 8, target.key, FI_UINT64, FI_SUM, nullptr));
    connection.complete();
    EXPECT_EQ(before.get(), 40);
  });
}

TEST(Connected, AShutdownCancelsWhatIsOutstandingAndNoBufferIsReadAfterIt) {
  run_processes({.settings = {{"FI_PINION_PROGRESS", "manual"}}}, [](Process& process) {
    const Side side(process);
    const Connection connection = side.connect();
    fid_ep* ep = connection.ep.get();
    Bytes bytes(mib, 'a');
    // So that the buffer's registration is cached, and the next announcement carries its key.
    if (process.rank == 1) must(fi_send(ep, bytes.data(), bytes.size(), nullptr, FI_ADDR_UNSPEC, nullptr));
    process.rank == 1 ? void(connection.complete()) : void(connection.receive());
    if (process.rank == 0) {
      EXPECT_EQ(connection.receive(), "first");
      Process::tell(1);
      Process::hear(1, Progress::no);
      must(fi_recv(ep, bytes.data(), bytes.size(), nullptr, 0, nullptr));
      side.expect(FI_SHUTDOWN);
      EXPECT_EQ(errors_queued(connection.cq.get()).size(), 1U);
      EXPECT_EQ(std::ranges::count(bytes.on_host(), 'x'), 0);
      return Process::barrier();
    }
    char unused = 0;
    connection.send("first");
    must(fi_send(ep, bytes.data(), bytes.size(), nullptr, 0, nullptr));
    const iovec piece{bytes.data(), 8};
    const fi_msg fenced{&piece, nullptr, 1};
    must(fi_sendmsg(ep, &fenced, FI_FENCE));
    must(fi_recv(ep, &unused, 1, nullptr, 0, nullptr));
    Process::hear(0, Progress::no);
    must(fi_shutdown(ep, 0));
    EXPECT_EQ(errors_queued(connection.cq.get()), std::vector(3, FI_ECANCELED));
    wipe(bytes, 'x');
    Process::tell(0);
    Process::barrier();
  });
}

TEST(Connected, EveryPostedReceiveGetsAnEntryWhenThePeerIsLost) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    const Connection connection = side.connect();
    Array<char> bytes(3);
    for (char& byte : bytes) must(fi_recv(connection.ep.get(), &byte, 1, nullptr, 0, &byte));
    Process::barrier();
    if (process.rank == 1) return;
    side.expect(FI_SHUTDOWN);
    EXPECT_EQ(errors_queued(connection.cq.get()), std::vector(bytes.size(), FI_ECANCELED));
  });
}

TEST(Connected, ARejectionCarriesItsDataAndEndsTheHandle) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    if (process.rank == 0) {
      const Event request = side.expect(FI_CONNREQ);
      must(fi_reject(side.pep.get(), request.info->handle, "no\0pe", 5));
      EXPECT_EQ(fi_reject(side.pep.get(), request.info->handle, nullptr, 0), -FI_EINVAL);
      fid_ep* ep = nullptr;
      EXPECT_EQ(fi_endpoint(side.home.domain.get(), request.info.get(), &ep, nullptr), -FI_EINVAL);
      return;
    }
    const Connection client = side.dial();
    const Event refusal = side.next();
    EXPECT_EQ(refusal.error, FI_ECONNREFUSED);
    EXPECT_EQ(refusal.subject, &client.ep->fid);
    EXPECT_EQ(refusal.data, std::string("no\0pe", 5));
    EXPECT_EQ(refusal.text, "the peer rejected the connection");
  });
}

TEST(Connected, ConnectingToNobodyIsRefused) {
  run_processes({.ranks = 1, .may_warn = {"peer"}}, [](Process& process) {
    Side side(process);
    side.pep.reset();
    const Connection client = side.dial();
    const Event refusal = side.next();
    EXPECT_EQ(refusal.error, FI_ECONNREFUSED);
    EXPECT_TRUE(contains(refusal.text, side.listener.port())) << refusal.text;
  });
}

TEST(Connected, ConnectingToAnEndpointThatDoesNotListenIsRefused) {
  run_processes({.must_warn = {"connectionless"}, .may_warn = {"peer"}}, [](Process& process) {
    Endpoint connectionless;
    Side side;
    side.listener = process.exchange(connectionless.name())[0];
    if (process.rank == 1) {
      const Connection client = side.dial();
      EXPECT_EQ(side.next().error, FI_ECONNREFUSED);
    }
    Process::barrier();
  });
}

TEST(Connected, ConnectingToAnActiveEndpointIsRefused) {
  run_processes({.ranks = 1}, [](Process& /*process*/) {
    Side side;
    const Connection active = side.open(side.home.info.get());
    must(fi_enable(active.ep.get()));
    side.listener = name_of(&active.ep->fid);
    const Connection client = side.dial();
    EXPECT_EQ(side.next().error, FI_ECONNREFUSED);
  });
}

TEST(Connected, AClientIsNotLeftWaitingByAServerThatGivesUp) {
  run_processes({}, [](Process& process) {
    Side side(process);
    if (process.rank == 0) {
      std::ignore = side.open(side.expect(FI_CONNREQ).info.get());
      side.expect(FI_CONNREQ);
      return side.pep.reset();
    }
    for (const char* closed : {"the endpoint", "the listener"}) {
      const Connection client = side.dial();
      EXPECT_EQ(side.next().error, FI_ECONNREFUSED) << closed;
    }
  });
}

TEST(Connected, TheListenerMayCloseBeforeTheServerAccepts) {
  run_processes({}, [](Process& process) {
    Side side(process);
    if (process.rank == 1) return side.connect().send("hello");
    const Connection server = side.open(side.expect(FI_CONNREQ).info.get());
    must(fi_enable(server.ep.get()));
    side.pep.reset();
    // The client arrives meanwhile, and the port is polled.
    uint32_t event = 0;
    EXPECT_EQ(fi_eq_sread(side.eq.get(), &event, nullptr, 0, scaled(100, 1000), 0), -FI_EAGAIN);
    must(fi_accept(server.ep.get(), nullptr, 0));
    side.expect(FI_CONNECTED);
    EXPECT_EQ(server.receive(), "hello");
  });
}

TEST(Connected, APeersDeathIsAShutdownThatWakesTheDescriptor) {
  run_processes({.may_warn = {"peer"}}, [](Process& process) {
    const Side side(process);
    const Connection connection = side.connect();
    Process::barrier();
    if (process.rank == 1) Process::await_death();
    pollfd watched{.events = POLLIN};
    fid* handle = &side.eq->fid;
    must(fi_control(handle, FI_GETWAIT, &watched.fd));
    while (fi_trywait(side.home.fabric.get(), &handle, 1) != 0) relax();
    Process::kill(1);
    EXPECT_EQ(poll(&watched, 1, 30000), 1);
    EXPECT_EQ(side.expect(FI_SHUTDOWN).subject, &connection.ep->fid);
  });
}

TEST(Connected, AServerOfManyShortConnectionsDoesNotGrow) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    size_t descriptors = 0;
    for (int round = 0; round < scaled(60, 8); ++round) {
      if (round == 2) descriptors = open_descriptors();
      const Connection connection = side.connect();
      if (process.rank == 0) {
        EXPECT_EQ(connection.receive(), std::to_string(round));
        connection.send("bye");
      } else {
        connection.send(std::to_string(round));
        EXPECT_EQ(connection.receive(), "bye");
        side.expect(FI_SHUTDOWN);
      }
    }
    EXPECT_LE(open_descriptors(), descriptors + 4);
  });
}

TEST(Connected, TheServerIsConnectedBeforeItHearsTheClientsNextRequest) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    std::vector<Connection> connections;
    for (int round = 0; round < scaled(20, 4); ++round) connections.push_back(side.connect());
    Process::barrier();
  });
}

TEST(Connected, BothEndsMayShareAProcess) {
  run_processes({.ranks = 1}, [](Process& process) {
    const Side side(process);
    const Connection client = side.dial();
    const Connection server = side.open(side.expect(FI_CONNREQ).info.get());
    must(fi_accept(server.ep.get(), nullptr, 0));
    side.expect(FI_CONNECTED);
    side.expect(FI_CONNECTED);
    client.send("to myself");
    EXPECT_EQ(server.receive(), "to myself");
  });
}

TEST(Connected, AnEndpointMayChooseItsPortOrTakeThatOfAPassiveOne) {
  run_processes({.ranks = 1, .must_warn = {over_verbs() ? "already in use" : "another endpoint"}},
                [](Process& process) {
                  const Side side(process);
                  Side other;
                  fid_pep* passive = nullptr;
                  must(fi_passive_ep(other.home.fabric.get(), other.home.info.get(), &passive, nullptr));
                  Owned<fid_pep> holder(passive);
                  Name chosen = name_of(&passive->fid);
                  const auto connect_from_chosen = [&](const Connection& client) {
                    EXPECT_EQ(name_of(&client.ep->fid).port(), chosen.port());
                    must(fi_connect(client.ep.get(), &side.listener, nullptr, 0));
                    const Connection server = side.connect();
                    side.expect(FI_CONNECTED);
                    Name peer{};
                    size_t length = sizeof peer;
                    must(fi_getpeer(server.ep.get(), &peer, &length));
                    EXPECT_EQ(peer.port(), chosen.port());
                  };
                  const Owned<fi_info> info(fi_dupinfo(side.home.info.get()));
                  info->handle = &passive->fid;
                  const Connection renamed = side.open(side.home.info.get());
                  const Connection bystander = side.open(side.home.info.get());
                  const Name shared = name_of(&bystander.ep->fid);
                  EXPECT_EQ(name_of(&renamed.ep->fid).port(), shared.port());
                  EXPECT_EQ(fi_setname(&renamed.ep->fid, &chosen, sizeof(sockaddr_in)), -FI_EADDRINUSE);
                  connect_from_chosen(side.open(info.get()));
                  holder.reset();
                  must(fi_setname(&renamed.ep->fid, &chosen, sizeof(sockaddr_in)));
                  connect_from_chosen(renamed);
                  EXPECT_EQ(name_of(&bystander.ep->fid).port(), shared.port());
                });
}

TEST(Connected, AReceiveWithoutAnAddressTakesOnlyEmptyMessages) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    const Connection connection = side.connect();
    if (process.rank == 1) {
      connection.send("");
      connection.send("x");
      return Process::barrier();
    }
    for (int i = 0; i < 2; ++i) must(fi_recv(connection.ep.get(), nullptr, 256, nullptr, 0, nullptr));
    EXPECT_EQ(connection.complete().len, 0U);
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_sread(connection.cq.get(), &entry, 1, nullptr, 50000), -FI_EAVAIL);
    EXPECT_EQ(errors_queued(connection.cq.get()), std::vector<int>{FI_ETRUNC});
    Process::barrier();
  });
}

fi_pinion_endpoint_stats stats_of(const Side& side, const Connection& connection) {
  fi_pinion_endpoint_stats stats{};
  must(side.home.ops->endpoint_stats(connection.ep.get(), &stats, sizeof stats));
  return stats;
}

TEST(Connected, ClosingOneDropsItsWorkSilentlyAndLeavesTheOthersAlone) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    Connection closed = side.connect();
    const Connection kept = side.connect();
    Bytes large(mib, 'a');
    if (process.rank == 1) {
      must(fi_send(closed.ep.get(), large.data(), large.size(), nullptr, 0, nullptr));
      closed.send("unread");
      kept.send("first");
      kept.send("second");
      EXPECT_EQ(side.expect(FI_SHUTDOWN).subject, &closed.ep->fid);
      EXPECT_EQ(errors_queued(closed.cq.get()).size(), 1U);
      must(fi_recv(closed.ep.get(), large.data(), large.size(), nullptr, 0, nullptr));
      EXPECT_EQ(errors_queued(closed.cq.get()).size(), 1U) << "announced, and never sent";
      kept.send("third");
      return Process::barrier();
    }
    must(fi_send(closed.ep.get(), large.data(), large.size(), nullptr, 0, nullptr));
    EXPECT_EQ(kept.receive(), "first");
    while (stats_of(side, closed).unexpected_messages != 2 || stats_of(side, kept).unexpected_messages != 1) {
      EXPECT_EQ(fi_cq_read(kept.cq.get(), nullptr, 0), -FI_EAGAIN);
      relax();
    }
    EXPECT_NE(side.home.ops->census(closed.ep.get(), nullptr, nullptr), 0);
    EXPECT_EQ(side.home.ops->census(kept.ep.get(), nullptr, nullptr), 0);
    EXPECT_EQ(stats_of(side, kept).live_requests, 0U);
    closed.ep.reset();
    EXPECT_EQ(kept.receive(), "second");
    EXPECT_EQ(kept.receive(), "third");
    EXPECT_EQ(stats_of(side, kept).received_messages, 3U);
    fi_cq_tagged_entry entry{};
    EXPECT_EQ(fi_cq_read(closed.cq.get(), &entry, 1), -FI_EAGAIN);
    Process::barrier();
  });
}

TEST(Connected, ADeathACancelAndAShutdownEachEndOnlyTheirOwnReceives) {
  run_processes({.ranks = 3, .may_warn = {"peer"}}, [](Process& process) {
    const Side side(process);
    if (process.rank == 2) Process::hear(0);
    const Connection first = side.connect();
    if (process.rank == 1) Process::await_death();
    if (process.rank == 0) Process::tell(2);
    const Connection second = side.connect();
    if (process.rank == 2) {
      EXPECT_EQ(side.expect(FI_SHUTDOWN).subject, &first.ep->fid);
      second.send("!");
      return Process::barrier();
    }
    const Connection third = side.connect();
    Value<char> byte;
    for (const Connection* each : {&third, &first, &second, &second})
      must(fi_recv(each->ep.get(), byte.data(), 1, nullptr, 0, &byte));
    must(fi_cancel(&second.ep->fid, &byte));
    EXPECT_EQ(errors_queued(second.cq.get()), std::vector{FI_ECANCELED});
    Process::kill(1);
    EXPECT_EQ(side.expect(FI_SHUTDOWN).subject, &first.ep->fid);
    EXPECT_EQ(errors_queued(first.cq.get()), std::vector{FI_ECANCELED});
    must(fi_shutdown(second.ep.get(), 0));
    EXPECT_EQ(errors_queued(second.cq.get()), std::vector{FI_ECANCELED});
    third.complete();
    EXPECT_EQ(byte.get(), '!');
    Process::barrier();
  });
}

TEST(Connected, RemoteAccessIsCountedOnItsOwnEndpoint) {
  run_processes({}, [](Process& process) {
    Side side(process);
    const std::array counters{opened(fi_cntr_open, side.home.domain, {.wait_obj = FI_WAIT_UNSPEC}),
                              opened(fi_cntr_open, side.home.domain, {.wait_obj = FI_WAIT_UNSPEC})};
    Value<uint64_t> word;
    const Region region(side.home.domain.get(), bytes_in(word));
    const Target target = process.exchange(region.target)[0];
    size_t next = 0;
    side.prepare = [&](fid_ep* ep) { must(fi_ep_bind(ep, &counters.at(next++)->fid, FI_REMOTE_WRITE)); };
    const std::array connections{side.connect(), side.connect()};
    if (process.rank == 1) {
      must(
          fi_write(connections[1].ep.get(), word.data(), 8, nullptr, 0, target.address, target.key, nullptr));
      connections[1].complete();
    } else {
      must(fi_cntr_wait(counters[1].get(), 1, 50000));
      EXPECT_EQ(fi_cntr_read(counters[0].get()), 0U);
    }
    Process::barrier();
  });
}

// PINION_TEST_CONNECTIONS=1000 runs it at full size.
TEST(Connected, EachCostsTwoDescriptorsLittleMemoryAndNoPins) {
  const char* given = std::getenv("PINION_TEST_CONNECTIONS");
  const size_t count = given != nullptr ? std::stoul(given) : scaled(100, 24);
  run_processes({.deadline_s = given != nullptr ? 600 : 60}, [count](Process& process) {
    const rlimit memlock{8 * mib, 8 * mib};
    rlimit files{};
    must(getrlimit(RLIMIT_NOFILE, &files));
    files.rlim_cur = files.rlim_max;
    must(setrlimit(RLIMIT_NOFILE, &files));
    if (over_verbs()) must(setrlimit(RLIMIT_MEMLOCK, &memlock));
    drop_privileges();
    const Side side(process);
    const auto cq = opened(fi_cq_open, side.home.domain, {.wait_obj = FI_WAIT_UNSPEC});
    const Bytes sent = pattern(8 * kib, 1);
    Bytes received(sent.size());
    std::vector<Owned<fid_ep>> endpoints;
    const auto add_one = [&](size_t messages) {
      const Event request = process.rank == 0 ? side.expect(FI_CONNREQ) : Event{};
      fid_ep* ep = nullptr;
      must(fi_endpoint(side.home.domain.get(), (request.info ? request.info : side.home.info).get(), &ep,
                       nullptr));
      endpoints.emplace_back(ep);
      must(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
      must(fi_ep_bind(ep, &side.eq->fid, 0));
      must(fi_enable(ep));
      for (size_t i = 0; i < messages; ++i)
        must(fi_recv(ep, received.data(), received.size(), nullptr, 0, nullptr));
      must(process.rank == 0 ? fi_accept(ep, nullptr, 0) : fi_connect(ep, &side.listener, nullptr, 0));
      side.expect(FI_CONNECTED);
      for (size_t i = 0; i < messages; ++i) must(fi_send(ep, sent.data(), sent.size(), nullptr, 0, nullptr));
      fi_cq_entry entry{};
      for (size_t i = 0; i < 2 * messages; ++i)
        ASSERT_EQ(fi_cq_sread(cq.get(), &entry, 1, nullptr, 50000), 1);
    };
    // The connection to the listener goes a little after the handshake.
    const auto settle = [&](size_t most_descriptors) {
      uint32_t type = 0;
      fi_eq_cm_entry entry{};
      const auto enough = Clock::now() + 400ms;
      while (Clock::now() < enough || open_descriptors() > most_descriptors) {
        ASSERT_EQ(fi_eq_sread(side.eq.get(), &type, &entry, sizeof entry, 20, 0), -FI_EAGAIN);
        relax();
      }
    };

    add_one(200);  // touches the buffers that all of them share
    // The queue makes its own descriptors when it first sleeps, which it may not have done yet.
    fi_cq_entry none{};
    ASSERT_EQ(fi_cq_sread(cq.get(), &none, 1, nullptr, 50), -FI_EAGAIN);
    settle(SIZE_MAX);
    const size_t descriptors = open_descriptors();
    const size_t resident = resident_bytes();
    const uint64_t pinned = side.home.cache_stats().pinned_bytes;
    Process::barrier();
    for (size_t i = 0; i < count; ++i) add_one(scaled(16, 2));
    settle(descriptors + 2 * count);
    const size_t each = (std::max(resident_bytes(), resident) - resident) / count;
    std::cerr << "each: " << each / kib << " KiB resident; descriptors: " << open_descriptors() - descriptors
              << "; pinned in all: " << pinned / kib << " KiB\n";
    if (!sanitized) {
      EXPECT_LE(each, 64 * kib);
    }
    EXPECT_EQ(side.home.cache_stats().pinned_bytes, pinned);
    EXPECT_TRUE(holds(received, 1));
    Process::barrier();
  });
}

}  // namespace
}  // namespace pinion::test
