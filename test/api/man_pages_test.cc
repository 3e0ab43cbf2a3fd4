// Details that libfabric's man pages define for queues, counters, address vectors, regions and endpoints.
#include <pthread.h>

#include <bit>
#include <csignal>
#include <set>
#include <thread>

#include "api/objects.h"

namespace pinion::test {
namespace {

// `call` waits without a timeout, so it returns only if it sees a signal. They repeat, since one that is
// handled before the call begins does not count.
ssize_t signalled(const std::function<ssize_t()>& call) {
  struct sigaction action {};
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  must(sigaction(SIGUSR1, &action, nullptr));
  const std::jthread sender([target = pthread_self()](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(10ms)) pthread_kill(target, SIGUSR1);
  });
  const ssize_t result = call();
  sigset_t mask;
  must(pthread_sigmask(SIG_BLOCK, nullptr, &mask));
  EXPECT_EQ(sigismember(&mask, SIGUSR1), 0) << "the caller's mask is restored";
  return result;
}

TEST(Signals, EndEveryBlockingCall) {
  run_ranks({.job = {.ranks = 1}, .options = {.wait = FI_WAIT_UNSPEC, .counters = FI_RECV}}, [](Rank& r) {
    fi_cq_tagged_entry entry{};
    fi_addr_t source = 0;
    EXPECT_EQ(signalled([&] { return fi_cq_sread(r.cq, &entry, 1, nullptr, -1); }), -FI_EAGAIN);
    EXPECT_EQ(signalled([&] { return fi_cq_sreadfrom(r.cq, &entry, 1, &source, nullptr, -1); }), -FI_EAGAIN);
    EXPECT_EQ(signalled([&] { return fi_cntr_wait(r.counter(FI_RECV), 1, -1); }), -FI_EINTR);
    const auto eq = opened(fi_eq_open, r.home->fabric, {.wait_obj = FI_WAIT_UNSPEC});
    uint32_t type = 0;
    EXPECT_EQ(signalled([&] { return fi_eq_sread(eq.get(), &type, &entry, sizeof entry, -1, 0); }),
              -FI_EAGAIN);
  });
}

TEST(Signals, EndAWaitThatServesAPeer) {
  run_ranks({.options = {.wait = FI_WAIT_UNSPEC}}, [](Rank& r) {
    Bytes memory(8);
    const Region region(r.domain, memory);
    const Target target = r.exchange(region.target)[0];
    if (r.rank == 1) {
      EXPECT_EQ(r.write(0, memory, target), 0);
      r.tell(0);
      while (!r.has_news(0)) EXPECT_EQ(r.write(0, memory, target), 0);
      r.hear(0);
    } else {
      r.hear(1);
      fi_cq_tagged_entry entry{};
      EXPECT_EQ(signalled([&] { return fi_cq_sread(r.cq, &entry, 1, nullptr, -1); }), -FI_EAGAIN);
      r.tell(1);
    }
    Process::barrier();
  });
}

// Leaves the error entry of a truncated receive at the head of the queue, and reads it into `entry`.
std::string read_truncation(Endpoint& endpoint, fi_cq_err_entry& entry) {
  const fi_addr_t self = endpoint.insert(endpoint.name());
  std::array<uint8_t, 1> byte{};
  endpoint.post([&] { return fi_tinject(endpoint.ep, "long", 4, self, 0); });
  endpoint.start_receive(FI_ADDR_UNSPEC, byte);
  while (fi_cq_read(endpoint.cq, nullptr, 0) != -FI_EAVAIL) relax();
  EXPECT_EQ(fi_cq_readerr(endpoint.cq, &entry, 0), 1);
  EXPECT_EQ(entry.err, FI_ETRUNC);
  return fi_cq_strerror(endpoint.cq, entry.prov_errno, entry.err_data, nullptr, 0);
}

TEST(ErrorEntry, MayServeSeveralQueuesOpenOrClosed) {
  alone([] {
    Endpoint first;
    Endpoint second;
    fi_cq_err_entry entry{};
    const std::string text = read_truncation(first, entry);
    auto* lent = static_cast<char*>(entry.err_data);
    lent[0] = '#';
    EXPECT_TRUE(contains(read_truncation(second, entry), second.name().port()));
    EXPECT_EQ(lent[0], '#') << "the first queue's text stays until that queue is read";
    second.close();
    EXPECT_EQ(read_truncation(first, entry), text);
    EXPECT_EQ(entry.err_data, lent);
  });
}

TEST(ErrorEntry, GetsItsTextInTheOfferedBufferAndNowhereElse) {
  alone([] {
    std::array<char, 8> buffer{};
    buffer.fill('#');
    Endpoint endpoint;
    fi_cq_err_entry entry{.err_data = buffer.data(), .err_data_size = 4};
    EXPECT_EQ(read_truncation(endpoint, entry).size(), 3);
    EXPECT_EQ(entry.err_data, buffer.data());
    EXPECT_EQ(buffer[4], '#');
    // What an uninitialised entry may hold: a pattern, two small numbers, two pointers, a constant.
    const auto pointer = reinterpret_cast<uintptr_t>(buffer.data());
    for (const auto& [address, size] :
         std::vector<std::pair<uintptr_t, size_t>>{{0x5a5a5a5a5a5a5a5a, 0x5a5a5a5a5a5a5a5a},
                                                   {16, 16},
                                                   {UINTPTR_MAX, 1},
                                                   {pointer, pointer},
                                                   {reinterpret_cast<uintptr_t>("constant"), 8}}) {
      entry = {.err_data = std::bit_cast<void*>(address), .err_data_size = size};
      EXPECT_GT(read_truncation(endpoint, entry).size(), 8);
      EXPECT_EQ(buffer[4], '#');
    }
  });
}

TEST(PollSet, ReportsACounterOnceWhoeverElseHasReadIt) {
  run_ranks({.job = {.ranks = 1}, .options = {.counters = FI_RECV}}, [](Rank& r) {
    std::array<Owned<fid_poll>, 2> sets;
    for (auto& owner : sets) {
      fid_poll* set = nullptr;
      fi_poll_attr attributes{};
      must(fi_poll_open(r.domain, &attributes, &set));
      owner.reset(set);
      must(fi_poll_add(set, &r.counter(FI_RECV)->fid, 0));
    }
    Bytes bytes(8);
    r.send(0, pattern(8, 1));
    r.receive(0, bytes);
    EXPECT_EQ(fi_cntr_read(r.counter(FI_RECV)), 1);
    for (const auto& set : sets) {
      void* context = nullptr;
      EXPECT_EQ(fi_poll(set.get(), &context, 0), 0);
      EXPECT_EQ(fi_poll(set.get(), &context, 1), 1);
      EXPECT_EQ(fi_poll(set.get(), &context, 1), 0);
    }
  });
}

TEST(Counters, HaveNoDefaultFlags) {
  with_domain([](Domain& home) {
    const auto counter = opened(fi_cntr_open, home.domain);
    uint64_t flags = 1;
    EXPECT_EQ(fi_control(&counter->fid, FI_SETOPSFLAG, &flags), -FI_EBADFLAGS);
    must(fi_control(&counter->fid, FI_GETOPSFLAG, &flags));
    EXPECT_EQ(flags, 0);
    must(fi_control(&counter->fid, FI_SETOPSFLAG, &flags));
  });
}

TEST(AddressVector, LeavesItsEventsWhenItCloses) {
  with_domain([](Domain& home) {
    const auto eq = opened(fi_eq_open, home.fabric);
    auto av = opened(fi_av_open, home.domain, {.flags = FI_EVENT});
    must(fi_av_bind(av.get(), &eq->fid, 0));
    int context = 5;
    must(fi_av_insertsvc(av.get(), "127.0.0.1", "0", nullptr, FI_SYNC_ERR, &context));
    EXPECT_EQ(context, 5) << "FI_SYNC_ERR is for synchronous inserts";
    av.reset();
    fi_eq_err_entry error{};
    EXPECT_EQ(fi_eq_readerr(eq.get(), &error, 0), sizeof error);
    uint32_t type = 0;
    fi_eq_entry event{};
    ASSERT_EQ(fi_eq_read(eq.get(), &type, &event, sizeof event, 0), sizeof event);
    EXPECT_EQ(type, FI_AV_COMPLETE);
  });
}

TEST(MemoryRegion, IsReportedToTheEventQueueThatAsks) {
  alone([] {
    Domain home;
    const auto eq = opened(fi_eq_open, home.fabric);
    must(fi_domain_bind(home.domain.get(), &eq->fid, uint64_t{1} << 59));  // FI_REG_MR
    {
      const Bytes memory(8);
      const Region region(home.domain.get(), memory);
      uint32_t type = 0;
      fi_eq_entry event{};
      EXPECT_EQ(fi_eq_read(eq.get(), &type, &event, sizeof event, 0), sizeof event);
      EXPECT_EQ(type, FI_MR_COMPLETE);
      EXPECT_EQ(event.fid, &region.mr->fid);
    }
    home.domain.reset();
  });
}

TEST(MemoryRegion, IsReachedByItsRawKey) {
  run_ranks([](Rank& r) {
    Bytes memory = pattern(64, r.rank);
    const Region region(r.domain, memory);
    struct {
      uint64_t base;
      std::array<uint8_t, 16> key;
      size_t size;
    } raw{};
    EXPECT_EQ(fi_mr_raw_attr(region.mr.get(), &raw.base, nullptr, &raw.size, 0), -FI_ETOOSMALL);
    EXPECT_EQ(raw.size, r.info->domain_attr->mr_key_size);
    must(fi_mr_raw_attr(region.mr.get(), &raw.base, raw.key.data(), &raw.size, 0));
    raw = r.exchange(raw)[r.other];
    uint64_t key = 0;
    EXPECT_EQ(fi_mr_map_raw(r.domain, raw.base, raw.key.data(), 3, &key, 0), -FI_EINVAL);
    must(fi_mr_map_raw(r.domain, raw.base, raw.key.data(), raw.size, &key, 0));
    Bytes bytes(64);
    EXPECT_EQ(r.read(r.other, bytes, {raw.base, key}), 0);
    EXPECT_TRUE(holds(bytes, r.other));
    must(fi_mr_unmap_key(r.domain, key));
    Process::barrier();
  });
}

TEST(RmaEvent, OfAnEndpointCountsAccessToRegionsOlderThanIt) {
  run_processes({}, [](Process& process) {
    const auto home = std::make_shared<Domain>(Options{.caps = FI_MSG | FI_RMA});
    const auto of_region = opened(fi_cntr_open, home->domain);
    Bytes memory(20000);
    const Region region(home->domain.get(), memory);
    must(fi_mr_bind(region.mr.get(), &of_region->fid, FI_REMOTE_WRITE));
    const Target target = process.exchange(region.target)[0];
    if (process.rank == 0) home->info->caps |= FI_RMA_EVENT;
    Endpoint own({.counters = process.rank == 0 ? remote_rights : 0}, home);
    const fi_addr_t peer = own.insert(process.exchange(own.name())[1 - process.rank]);
    if (process.rank == 1) {
      for (const size_t length : {size_t{8}, memory.size()}) {
        EXPECT_EQ(own.write(peer, std::span(memory).first(length), target), 0);
        EXPECT_EQ(own.read(peer, std::span(memory).first(length), target), 0);
      }
    }
    Process::barrier();
    for (fid_cntr* counter : {of_region.get(), process.rank == 0 ? own.counter(FI_REMOTE_WRITE) : nullptr,
                              process.rank == 0 ? own.counter(FI_REMOTE_READ) : nullptr}) {
      if (process.rank == 1) break;
      must(fi_cntr_wait(counter, 2, 30000));
      EXPECT_EQ(fi_cntr_read(counter), 2);
    }
    Process::barrier();
  });
}

TEST(Objects, ALoweredSizeLimitReadsBack) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    constexpr int inject_msg_size = 16;  // FI_OPT_INJECT_MSG_SIZE of API 1.21
    size_t value = 2000;
    size_t length = sizeof value;
    EXPECT_EQ(fi_setopt(&r.ep->fid, FI_OPT_ENDPOINT, inject_msg_size, &value, length), -FI_EINVAL);
    value = 100;
    must(fi_setopt(&r.ep->fid, FI_OPT_ENDPOINT, inject_msg_size, &value, length));
    must(fi_getopt(&r.ep->fid, FI_OPT_ENDPOINT, inject_msg_size + 1, &value, &length));
    EXPECT_EQ(value, 1024);
    must(fi_getopt(&r.ep->fid, FI_OPT_ENDPOINT, inject_msg_size, &value, &length));
    EXPECT_EQ(value, 100);
  });
}

TEST(Locking, ControlCallsAreThreadSafeUnderThreadDomain) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    ASSERT_EQ(r.info->domain_attr->threading, FI_THREAD_DOMAIN);
    const size_t count = scaled(20000, 500);
    std::array<std::vector<fi_addr_t>, 2> indices{std::vector<fi_addr_t>(count),
                                                  std::vector<fi_addr_t>(count)};
    const auto insert = [&](const char* node, size_t side) {
      EXPECT_EQ(fi_av_insertsym(r.av, node, 1, "1", count, indices.at(side).data(), 0, nullptr), count);
    };
    std::thread other(insert, "192.0.2.1", 0);
    insert("192.0.2.2", 1);
    other.join();
    std::set<fi_addr_t> distinct(indices[0].begin(), indices[0].end());
    distinct.insert(indices[1].begin(), indices[1].end());
    EXPECT_EQ(distinct.size(), 2 * count);
  });
}

}  // namespace
}  // namespace pinion::test
