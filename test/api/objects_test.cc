// The life of libfabric objects: opening, binding, misuse and closing.
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "api/objects.h"

namespace pinion::test {
namespace {

sockaddr_in loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

std::string text_at(fid_av* av, fi_addr_t index) {
  sockaddr_storage address{};
  size_t length = sizeof address;
  if (fi_av_lookup(av, index, &address, &length) != 0) return "none";
  std::array<char, 80> text{};
  length = text.size();
  return fi_av_straddr(av, &address, text.data(), &length);
}

TEST(Objects, OneInUseCannotBeClosedUntilItsUserIs) {
  run_processes({.ranks = 1}, [](Process&) {
    Endpoint endpoint({.counters = FI_SEND});
    for (fid* used : {&endpoint.av->fid, &endpoint.cq->fid, &endpoint.counter(FI_SEND)->fid,
                      &endpoint.domain->fid, &endpoint.home->fabric->fid}) {
      EXPECT_EQ(fi_close(used), -FI_EBUSY) << used->fclass;
    }
    std::array<uint8_t, 1> byte{};
    const fi_addr_t self = endpoint.insert(endpoint.name());
    endpoint.send(self, std::array<uint8_t, 1>{9});
    endpoint.receive(self, byte);
    EXPECT_EQ(byte[0], 9);
  });
}

TEST(Objects, AnEndpointNamesWhatItLacks) {
  with_domain([](Domain& home) {
    const auto av = opened(fi_av_open, home.domain);
    const auto cq = opened(fi_cq_open, home.domain);
    const Domain other;
    const auto foreign = opened(fi_cq_open, other.domain);
    const auto ep = opened(fi_endpoint, home.domain, *home.info);
    EXPECT_EQ(fi_send(ep.get(), "", 0, nullptr, 0, nullptr), -FI_EOPBADSTATE);
    EXPECT_EQ(fi_recv(ep.get(), nullptr, 0, nullptr, 0, nullptr), -FI_EOPBADSTATE);
    EXPECT_EQ(fi_enable(ep.get()), -FI_ENOCQ);
    EXPECT_EQ(fi_ep_bind(ep.get(), &foreign->fid, FI_RECV), -FI_EDOMAIN);
    EXPECT_EQ(fi_ep_bind(ep.get(), &cq->fid, 0), -FI_EBADFLAGS);
    EXPECT_EQ(fi_ep_bind(ep.get(), &home.domain->fid, 0), -FI_EINVAL);
    must(fi_ep_bind(ep.get(), &cq->fid, FI_TRANSMIT | FI_RECV));
    EXPECT_EQ(fi_ep_bind(ep.get(), &cq->fid, FI_RECV), -FI_EINVAL);
    EXPECT_EQ(fi_enable(ep.get()), -FI_ENOAV);
    must(fi_ep_bind(ep.get(), &av->fid, 0));
    must(fi_enable(ep.get()));
    EXPECT_EQ(fi_ep_bind(ep.get(), &av->fid, 0), -FI_EOPBADSTATE);
    EXPECT_EQ(fi_connect(ep.get(), home.info->src_addr, nullptr, 0), -FI_ENOSYS);
  });
}

TEST(Objects, BadArgumentsOfTransfersAreRefused) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& rank) {
    std::array<char, 2000> bytes{};
    std::array<iovec, 5> pieces{};
    pieces.fill({bytes.data(), 1});
    EXPECT_EQ(fi_send(rank.ep, nullptr, 1, nullptr, 0, nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_send(rank.ep, bytes.data(), 1, nullptr, 77, nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_send(rank.ep, bytes.data(), SIZE_MAX, nullptr, 0, nullptr), -FI_EMSGSIZE);
    EXPECT_EQ(fi_inject(rank.ep, bytes.data(), bytes.size(), 0), -FI_EMSGSIZE);
    EXPECT_EQ(fi_sendv(rank.ep, pieces.data(), nullptr, pieces.size(), 0, nullptr), -FI_EINVAL);
    EXPECT_EQ(fi_sendmsg(rank.ep, nullptr, 0), -FI_EINVAL);
    const fi_msg two_pieces{.msg_iov = pieces.data(), .iov_count = 2};
    EXPECT_EQ(fi_sendmsg(rank.ep, &two_pieces, FI_TRIGGER), -FI_EBADFLAGS);
    EXPECT_EQ(fi_recvmsg(rank.ep, &two_pieces, FI_MULTI_RECV), -FI_EINVAL);
    const fi_msg_tagged probe{};
    EXPECT_EQ(fi_trecvmsg(rank.ep, &probe, FI_DISCARD), -FI_EBADFLAGS);
    const fi_rma_iov too_short{.len = 1};
    const fi_msg_rma write{
        .msg_iov = pieces.data(), .iov_count = 2, .rma_iov = &too_short, .rma_iov_count = 1};
    EXPECT_EQ(fi_writemsg(rank.ep, &write, 0), -FI_EINVAL);
    EXPECT_EQ(fi_atomic(rank.ep, bytes.data(), SIZE_MAX / 4, nullptr, 0, 0, 0, FI_UINT64, FI_SUM, nullptr),
              -FI_EMSGSIZE);
  });
}

TEST(Objects, OptionsAndDefaultFlagsReadBack) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& rank) {
    size_t value = 16384;
    size_t length = sizeof value;
    must(fi_setopt(&rank.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, length));
    value = 0;
    must(fi_getopt(&rank.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &length));
    EXPECT_EQ(value, 16384);
    EXPECT_EQ(fi_getopt(&rank.ep->fid, FI_OPT_ENDPOINT, 999, &value, &length), -FI_ENOPROTOOPT);
    uint64_t flags = FI_TRANSMIT | FI_DELIVERY_COMPLETE;
    must(fi_control(&rank.ep->fid, FI_SETOPSFLAG, &flags));
    flags = FI_TRANSMIT;
    must(fi_control(&rank.ep->fid, FI_GETOPSFLAG, &flags));
    EXPECT_EQ(flags, FI_DELIVERY_COMPLETE);
    length = 0;
    EXPECT_EQ(fi_getname(&rank.ep->fid, nullptr, &length), -FI_ETOOSMALL);
    EXPECT_EQ(length, sizeof(sockaddr_in));
  });
}

TEST(Objects, APortServesOneEndpoint) {
  run_ranks({.job = {.ranks = 1, .may_warn = {"another endpoint of this node holds", "in use"}}},
            [](Rank& rank) {
              const auto second = opened(fi_endpoint, rank.home->domain, *rank.info);
              Name taken = rank.name();
              EXPECT_EQ(fi_setname(&second->fid, &taken, sizeof(sockaddr_in)), -FI_EADDRINUSE);
              rank.drop();
              EXPECT_EQ(fi_setname(&second->fid, &taken, sizeof(sockaddr_in)), 0);
            });
}

TEST(AddressVector, MarksBadAddressesAndReusesTheLowestIndex) {
  with_domain([](Domain& home) {
    const auto av = opened(fi_av_open, home.domain);
    const std::array addresses{loopback(1), sockaddr_in{}, loopback(3)};
    std::array<fi_addr_t, 3> indices{};
    std::array<int, 3> errors{};
    EXPECT_EQ(fi_av_insert(av.get(), addresses.data(), 3, indices.data(), FI_SYNC_ERR, errors.data()), 2);
    EXPECT_EQ(indices, (std::array<fi_addr_t, 3>{0, FI_ADDR_NOTAVAIL, 1}));
    EXPECT_EQ(errors, (std::array{0, FI_EINVAL, 0}));
    must(fi_av_remove(av.get(), indices.data(), 1, 0));
    EXPECT_EQ(fi_av_remove(av.get(), indices.data(), 1, 0), -FI_EINVAL);
    EXPECT_EQ(text_at(av.get(), 0), "none");
    EXPECT_EQ(fi_av_insertsvc(av.get(), "127.0.0.1", "80", nullptr, 0, nullptr), 1);
    EXPECT_EQ(text_at(av.get(), 0), "fi_sockaddr_in://127.0.0.1:80");
    EXPECT_EQ(fi_av_insertsym(av.get(), "127.0.0.255", 2, "5000", 2, nullptr, 0, nullptr), 4);
    EXPECT_EQ(text_at(av.get(), 5), "fi_sockaddr_in://127.0.1.0:5001");
  });
}

TEST(AddressVector, ReportsToItsEventQueue) {
  with_domain([](Domain& home) {
    const auto eq = opened(fi_eq_open, home.fabric);
    const auto av = opened(fi_av_open, home.domain, {.flags = FI_EVENT});
    const std::array addresses{loopback(1), sockaddr_in{}};
    EXPECT_EQ(fi_av_insert(av.get(), addresses.data(), 2, nullptr, 0, &home), -FI_ENOEQ);
    must(fi_av_bind(av.get(), &eq->fid, 0));
    must(fi_av_insert(av.get(), addresses.data(), 2, nullptr, 0, &home));
    fi_eq_err_entry error{};
    ASSERT_EQ(fi_eq_readerr(eq.get(), &error, 0), sizeof error);
    EXPECT_EQ(error.data, 1);
    uint32_t type = 0;
    fi_eq_entry event{};
    ASSERT_EQ(fi_eq_read(eq.get(), &type, &event, sizeof event, 0), sizeof event);
    EXPECT_EQ(type, FI_AV_COMPLETE);
    EXPECT_EQ(event.context, &home);
    EXPECT_EQ(event.data, 1);
  });
}

TEST(EventQueue, CarriesTheApplicationsOwnEvents) {
  with_domain([](Domain& home) {
    const auto eq = opened(fi_eq_open, home.fabric, {.flags = FI_WRITE, .wait_obj = FI_WAIT_FD});
    pollfd watched{.events = POLLIN};
    must(fi_control(&eq->fid, FI_GETWAIT, &watched.fd));
    fid* handle = &eq->fid;
    must(fi_trywait(home.fabric.get(), &handle, 1));
    EXPECT_EQ(poll(&watched, 1, 0), 0);
    const fi_eq_entry sent{.data = 42};
    std::thread writer([&] { fi_eq_write(eq.get(), FI_NOTIFY, &sent, sizeof sent, 0); });
    uint32_t type = 0;
    fi_eq_entry event{};
    EXPECT_EQ(fi_eq_sread(eq.get(), &type, &event, sizeof event, -1, FI_PEEK), sizeof event);
    writer.join();
    EXPECT_EQ(fi_trywait(home.fabric.get(), &handle, 1), -FI_EAGAIN);
    EXPECT_EQ(fi_eq_read(eq.get(), &type, &event, 1, 0), -FI_ETOOSMALL);
    EXPECT_EQ(fi_eq_read(eq.get(), &type, &event, sizeof event, 0), sizeof event);
    EXPECT_EQ(event.data, 42);
    EXPECT_EQ(fi_eq_sread(eq.get(), &type, &event, sizeof event, 5, 0), -FI_EAGAIN);
  });
}

TEST(PollSet, NamesTheMembersThatHaveNews) {
  with_domain([](Domain& home) {
    fid_cntr* counter = nullptr;
    fi_cntr_attr attributes{};
    must(fi_cntr_open(home.domain.get(), &attributes, &counter, &home));
    const Owned<fid_cntr> owner(counter);
    const auto cq = opened(fi_cq_open, home.domain);
    fid_poll* set = nullptr;
    fi_poll_attr no_flags{};
    must(fi_poll_open(home.domain.get(), &no_flags, &set));
    const Owned<fid_poll> set_owner(set);
    must(fi_poll_add(set, &cq->fid, 0));
    must(fi_poll_add(set, &counter->fid, 0));
    std::array<void*, 2> contexts{};
    EXPECT_EQ(fi_poll(set, contexts.data(), 2), 0);
    must(fi_cntr_add(counter, 1));
    EXPECT_EQ(fi_poll(set, contexts.data(), 2), 1);
    EXPECT_EQ(contexts[0], &home);
    EXPECT_EQ(fi_close(&counter->fid), -FI_EBUSY);
  });
}

TEST(MemoryRegion, BadRangesAreRefusedWithTheirTrueLength) {
  with_domain(
      [](Domain& home) {
        const auto page = static_cast<size_t>(getpagesize());
        auto* pages =
            static_cast<char*>(mmap(nullptr, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        const auto try_register = [&](const void* address, size_t length, uint64_t access) {
          fid_mr* mr = nullptr;
          const int result = fi_mr_reg(home.domain.get(), address, length, access, 0, 0, 0, &mr, nullptr);
          return result == 0 ? fi_close(&mr->fid) : result;
        };
        EXPECT_EQ(try_register(nullptr, 2150135809, FI_SEND), -FI_EINVAL);
        EXPECT_EQ(try_register(pages, SIZE_MAX, FI_REMOTE_READ), -FI_EINVAL);
        EXPECT_EQ(try_register(pages, page, FI_SEND | FI_REMOTE_READ), 0);
        EXPECT_EQ(try_register(nullptr, 0, FI_REMOTE_WRITE), 0);
        EXPECT_EQ(try_register(pages, page, FI_REMOTE_WRITE), -FI_EFAULT);
        munmap(pages + page, page);
        EXPECT_EQ(try_register(pages, 3 * page, FI_REMOTE_READ), -FI_EFAULT);
        EXPECT_EQ(try_register(pages, 3 * page, FI_SEND), -FI_EFAULT);
      },
      {.must_warn = {"2150135809"}, .may_warn = {"bytes"}});
}

TEST(MemoryRegion, EachHasItsOwnCounter) {
  run_ranks([](Rank& rank) {
    std::array<std::array<uint8_t, 8>, 2> bytes{};
    const std::array counters{opened(fi_cntr_open, rank.home->domain, {.wait_obj = FI_WAIT_UNSPEC}),
                              opened(fi_cntr_open, rank.home->domain, {.wait_obj = FI_WAIT_NONE})};
    const std::array regions{Region(rank.domain, bytes[0]), Region(rank.domain, bytes[1])};
    for (const size_t i : {0, 1}) must(fi_mr_bind(regions[i].mr.get(), &counters[i]->fid, FI_REMOTE_WRITE));
    const Target second = rank.exchange(regions[1].target)[0];
    if (rank.rank == 1) {
      EXPECT_EQ(rank.write(0, std::array<uint8_t, 1>{7}, second), 0);
    } else {
      must(fi_cntr_wait(counters[1].get(), 1, 50000));
      EXPECT_EQ(bytes[1][0], 7);
      EXPECT_EQ(fi_cntr_read(counters[0].get()), 0);
    }
    Process::barrier();
  });
}

TEST(Locking, ASecondThreadMayComeAtAnyMoment) {
  run_processes({.ranks = 1}, [](Process&) {
    for (int round = 0; round < scaled(20, 2); ++round) {
      const Domain home({.hints = [](fi_info& hints) { hints.domain_attr->threading = FI_THREAD_SAFE; }});
      const auto counter = opened(fi_cntr_open, home.domain);
      std::atomic<bool> finished = false;
      std::thread second([&] {
        for (int i = 0; i < 10000; ++i) fi_cntr_add(counter.get(), 1);
        finished = true;
      });
      uint64_t added = 0;
      for (; !finished; ++added) fi_cntr_add(counter.get(), 1);
      second.join();
      ASSERT_EQ(fi_cntr_read(counter.get()), added + 10000);
    }
  });
}

TEST(Fork, AChildThatUsesAndClosesItsParentsObjectsDoesNoHarm) {
  run_ranks({.job = {.must_warn = {"forked child"}}}, [](Rank& rank) {
    const fi_addr_t peer = 1 - rank.rank;
    std::array<uint8_t, 1> byte{};
    for (uint8_t round = 1; round <= 2; ++round) {
      rank.send(peer, std::array{round});
      rank.receive(peer, byte);
      EXPECT_EQ(byte[0], round);
      const pid_t child = fork();
      if (child == 0) {
        const bool refused = fi_tinject(rank.ep, "x", 1, peer, 0) == -FI_EOPBADSTATE &&
                             fi_cq_read(rank.cq, nullptr, 0) == -FI_EOPBADSTATE;
        _exit(refused && fi_close(&rank.ep->fid) == 0 ? 0 : 1);
      }
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  });
}

}  // namespace
}  // namespace pinion::test
