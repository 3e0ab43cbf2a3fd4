// FI_EP_MSG. Rank 0 listens, and the others connect.
#include <netinet/in.h>
#include <poll.h>

#include <thread>

#include "api/harness/rank.h"

namespace pinion::test {
namespace {

struct Event {
  uint32_t type = 0;
  int error = 0;
  fid* subject = nullptr;
  Owned<fi_info> info;
  std::string data;  // the peer's
  std::string text;  // of an error
};

struct Connection {
  Owned<fid_cq> cq;
  Owned<fid_ep> ep;

  fi_cq_tagged_entry complete(Where where = {}) const {
    fi_cq_tagged_entry entry{};
    const ssize_t result = fi_cq_sread(cq.get(), &entry, 1, nullptr, 50000);
    if (result != 1) abandon("no completion: " + std::to_string(result), where);
    return entry;
  }
  void send(const std::string& text) const {
    must(fi_send(ep.get(), text.data(), text.size(), nullptr, FI_ADDR_UNSPEC, nullptr));
    complete();
  }
  [[nodiscard]] std::string receive() const {
    std::string text(1 << 20, '\0');
    must(fi_recv(ep.get(), text.data(), text.size(), nullptr, FI_ADDR_UNSPEC, nullptr));
    text.resize(complete().len);
    return text;
  }
};

Name name_of(fid* handle) {
  Name name{};
  size_t length = sizeof name;
  must(fi_getname(handle, &name, &length));
  return name;
}

class Side {
 public:
  Side()
      : home({.caps = FI_MSG | FI_RMA | FI_ATOMIC, .hints = [](fi_info& hints) {
                hints.ep_attr->type = FI_EP_MSG;
                hints.domain_attr->threading = FI_THREAD_DOMAIN;
              }}) {
    fi_eq_attr attributes{.wait_obj = FI_WAIT_FD};
    fid_eq* queue = nullptr;
    must(fi_eq_open(home.fabric.get(), &attributes, &queue, nullptr));
    eq.reset(queue);
  }

  // Rank 0 listens; all learn where.
  explicit Side(Process& process) : Side() {
    if (process.rank == 0) listen();
    listener = process.exchange(listener)[0];
  }

  void listen() {
    fid_pep* passive = nullptr;
    must(fi_passive_ep(home.fabric.get(), home.info.get(), &passive, nullptr));
    pep.reset(passive);
    must(fi_pep_bind(passive, &eq->fid, 0));
    must(fi_listen(passive));
    listener = name_of(&passive->fid);
  }

  [[nodiscard]] Connection open(fi_info* info) const {
    fi_cq_attr attributes{.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    fid_cq* cq = nullptr;
    fid_ep* ep = nullptr;
    must(fi_cq_open(home.domain.get(), &attributes, &cq, nullptr));
    must(fi_endpoint(home.domain.get(), info, &ep, nullptr));
    must(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
    must(fi_ep_bind(ep, &eq->fid, 0));
    return {Owned<fid_cq>(cq), Owned<fid_ep>(ep)};
  }

  [[nodiscard]] Connection dial(const std::string& data = "") const {
    Connection connection = open(home.info.get());
    must(fi_connect(connection.ep.get(), &listener, data.data(), data.size()));
    return connection;
  }

  [[nodiscard]] Event next(Where where = {}) const {
    alignas(fi_eq_cm_entry) std::array<char, 1024> buffer{};
    Event event;
    const ssize_t length = fi_eq_sread(eq.get(), &event.type, buffer.data(), buffer.size(), 50000, 0);
    if (length == -FI_EAVAIL) return next_error();
    if (length < 0) abandon("no event: " + std::to_string(length), where);
    const auto* entry = reinterpret_cast<const fi_eq_cm_entry*>(buffer.data());
    event.subject = entry->fid;
    event.info.reset(entry->info);
    event.data.assign(buffer.data() + sizeof *entry, length - sizeof *entry);
    return event;
  }

  Event expect(uint32_t type, Where where = {}) const {
    Event event = next(where);
    if (event.type != type) abandon("event " + std::to_string(event.type) + " " + event.text, where);
    return event;
  }

  // One whole handshake.
  [[nodiscard]] Connection connect() const {
    Connection connection = pep ? open(expect(FI_CONNREQ).info.get()) : dial();
    if (pep) must(fi_accept(connection.ep.get(), nullptr, 0));
    EXPECT_EQ(expect(FI_CONNECTED).subject, &connection.ep->fid);
    return connection;
  }

  Domain home;
  Owned<fid_eq> eq;
  Owned<fid_pep> pep;
  Name listener{};

 private:
  [[nodiscard]] Event next_error() const {
    fi_eq_err_entry entry{};
    EXPECT_EQ(fi_eq_readerr(eq.get(), &entry, 0), sizeof entry);
    return {.error = entry.err,
            .subject = entry.fid,
            .data = {static_cast<const char*>(entry.err_data), entry.err_data_size},
            .text = fi_eq_strerror(eq.get(), entry.prov_errno, entry.err_data, nullptr, 0)};
  }
};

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
    std::array<uint64_t, 2> words{0, 40};
    const Region region(side.home.domain.get(), words.data(), sizeof words);
    const Target target = process.exchange(region.target)[0];
    const Connection connection = side.connect();
    if (process.rank == 0) {
      std::thread([&] { side.expect(FI_SHUTDOWN); }).join();
      EXPECT_EQ(words, (std::array<uint64_t, 2>{2, 42}));
      return;
    }
    const uint64_t two = 2;
    uint64_t before = 0;
    must(fi_write(connection.ep.get(), &two, sizeof two, nullptr, 0, target.address, target.key, nullptr));
    connection.complete();
    must(fi_fetch_atomic(connection.ep.get(), &two, 1, nullptr, &before, nullptr, 0, target.address + 8,
                         target.key, FI_UINT64, FI_SUM, nullptr));
    connection.complete();
    EXPECT_EQ(before, 40);
  });
}

// Reads entries until there is none, and returns their errors. It never waits.
std::vector<int> errors_queued(const Connection& connection) {
  std::vector<int> errors;
  for (fi_cq_err_entry entry{}; fi_cq_readerr(connection.cq.get(), &entry, 0) == 1; entry = {})
    errors.push_back(entry.err);
  return errors;
}

TEST(Connected, AShutdownCancelsWhatIsOutstandingAndNoBufferIsReadAfterIt) {
  run_processes({.settings = {{"FI_PINION_PROGRESS", "manual"}}}, [](Process& process) {
    const Side side(process);
    const Connection connection = side.connect();
    fid_ep* ep = connection.ep.get();
    std::string bytes(1 << 20, 'a');
    // So that the buffer's registration is cached, and the next announcement carries its key.
    process.rank == 1 ? connection.send(bytes) : void(connection.receive());
    if (process.rank == 0) {
      EXPECT_EQ(connection.receive(), "first");
      Process::tell(1);
      Process::hear(1, Progress::no);
      must(fi_recv(ep, bytes.data(), bytes.size(), nullptr, 0, nullptr));
      side.expect(FI_SHUTDOWN);
      EXPECT_EQ(errors_queued(connection).size(), 1U);
      EXPECT_EQ(bytes.find('x'), std::string::npos);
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
    EXPECT_EQ(errors_queued(connection), std::vector(3, FI_ECANCELED));
    std::ranges::fill(bytes, 'x');
    Process::tell(0);
    Process::barrier();
  });
}

TEST(Connected, EveryPostedReceiveGetsAnEntryWhenThePeerIsLost) {
  run_processes({}, [](Process& process) {
    const Side side(process);
    const Connection connection = side.connect();
    std::array<char, 3> bytes{};
    for (char& byte : bytes) must(fi_recv(connection.ep.get(), &byte, 1, nullptr, 0, &byte));
    Process::barrier();
    if (process.rank == 1) return;
    side.expect(FI_SHUTDOWN);
    EXPECT_EQ(errors_queued(connection), std::vector(bytes.size(), FI_ECANCELED));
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
    side.pep.reset();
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

}  // namespace
}  // namespace pinion::test
