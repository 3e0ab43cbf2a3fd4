// Many processes: all at once, one after another, and forked in the middle of traffic.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "api/transfers.h"

namespace pinion::test {
namespace {

TEST(Scale, AllToAllWithOneConnectionAPair) {
  run_ranks({.job = {.ranks = scaled(64, 8), .deadline_s = 120}}, [](Rank& r) {
    const std::array<size_t, 3> sizes{8, 40'000, 3000};
    std::deque<Bytes> out;
    std::deque<Bytes> in;
    for (int peer = 0; peer < r.size; ++peer) {
      for (const size_t size : sizes)
        r.start_send(peer, out.emplace_back(pattern(size, r.rank * r.size + peer)));
    }
    for (int peer = 0; peer < r.size; ++peer) {
      for (const size_t size : sizes) r.start_receive(peer, in.emplace_back(size));
    }
    r.complete_all(out.size() + in.size());
    for (size_t i = 0; i < in.size(); ++i) ASSERT_TRUE(holds(in[i], i / sizes.size() * r.size + r.rank));
    EXPECT_EQ(r.link_stats().connections, r.size - 1U);
    EXPECT_EQ(r.link_stats().messages, (r.size - 1U) * sizes.size());
  });
}

// Says who it is, and gets an answer. A doomed client then offers a large message and dies.
void be_a_client(const Name& server, bool doomed) {
  Endpoint client;
  Name own = client.name();
  Bytes large(rendezvous_bytes);
  client.send(client.insert(server), bytes_in(own));
  client.receive(0, large);
  if (!doomed) return client.send(0, large, 1);
  client.start_send(0, large, 1);
  _exit(0);
}

void serve_a_client(Endpoint& r) {
  Name name{};
  Bytes large(rendezvous_bytes);
  r.receive(FI_ADDR_UNSPEC, bytes_in(name));
  fi_addr_t client = r.insert(name);
  r.start_send(client, large);
  r.result(large.data());
  r.start_receive(client, large, 1);
  r.result(large.data());
  must(fi_av_remove(r.av, &client, 1, 0));
}

TEST(Scale, ClientsComeAndGoAndTheServerStaysFlat) {
  const int clients = scaled(sanitized ? 20 : 300, 6);
  run_processes({.may_warn = {"peer"}, .deadline_s = 120}, [&](Process& p) {
    if (p.rank == 1) {
      const auto server = p.hear<Name>(0);
      // Loads the providers once for all clients.
      fi_param* parameters = nullptr;
      int count = 0;
      must(fi_getparams(&parameters, &count));
      fi_freeparams(parameters);
      for (int i = 0; i < clients + 2; ++i) {
        p.hear(0);
        const pid_t client = fork();
        if (client == 0) {
          be_a_client(server, i % 2 == 0);
          _exit(0);
        }
        int status = -1;
        waitpid(client, &status, 0);
        ASSERT_EQ(status, 0);
      }
      return p.barrier();
    }
    // With a wait object, the descriptors that a sleep needs exist before they are first counted.
    Endpoint server({.wait = FI_WAIT_FD});
    p.tell(1, server.name());
    const auto serve = [&](int count) {
      for (int i = 0; i < count; ++i) {
        p.tell(1);
        serve_a_client(server);
      }
      server.poll_until([&] { return server.stats().peers == 0; });
    };
    serve(2);
    const size_t descriptors = open_descriptors();
    const size_t resident = resident_bytes();
    serve(clients);
    server.poll_until([&] { return open_descriptors() <= descriptors; });
    expect_resident_within(resident, 2 * mib);
    EXPECT_EQ(server.stats().unexpected_bytes, 0U);
    EXPECT_GT(server.link_stats().messages, 0U);
    p.barrier();
  });
}

void start_a_child(int round, Bytes& in_flight) {
  // Not in the first round, so that the child writes to pages that are surely registered.
  if (round % 3 == 2) {
    const pid_t child = fork();
    if (child == 0) {
      fill(in_flight, 99);
      in_flight = Bytes();
      // A sanitizer's check at exit would want the parent's threads.
      sanitized ? _exit(0) : std::exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  } else if (round % 3 == 1) {
    EXPECT_EQ(std::system("true"), 0);  // NOLINT(cert-env33-c): the call under test
  } else {
    // The shell lists what it inherited.
    FILE* output = popen("ls -l /proc/self/fd/", "r");  // NOLINT(cert-env33-c): the call under test
    std::array<char, 8192> listing{};
    EXPECT_GT(std::fread(listing.data(), 1, listing.size() - 1, output), 0U);
    EXPECT_EQ(pclose(output), 0);
    for (const char* ours : {"memfd:pinion", "infiniband", "userfaultfd", "pidfd"}) {
      EXPECT_FALSE(contains(listing.data(), ours)) << listing.data();
    }
  }
}

TEST(Fork, SystemAndPopenDuringTrafficDisturbNothing) {
  for (const bool fork_safe : {false, true}) {
    if (fork_safe && !over_verbs()) continue;
    const Job job{.settings = fork_safe ? Environment{{"RDMAV_FORK_SAFE", "1"}} : Environment{}};
    run_ranks({.job = job}, [&](Rank& r) {
      Bytes out(rendezvous_bytes);
      Bytes in(rendezvous_bytes);
      for (int round = 0; round < scaled(60, 3); ++round) {
        fill(out, round + r.rank);
        r.start_receive(r.other, in);
        r.start_send(r.other, out);
        r.poll();
        start_a_child(round, out);
        r.complete_all(2);
        ASSERT_TRUE(holds(in, round + r.other));
      }
    });
  }
}

}  // namespace
}  // namespace pinion::test
