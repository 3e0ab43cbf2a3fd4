// Several threads, the progress thread, and several endpoints and domains in one process.
#include <algorithm>
#include <atomic>
#include <thread>

#include "api/transfers.h"

namespace pinion::test {
namespace {

// An operation's context. Whichever thread reads its completion marks it.
struct Pending {
  std::atomic<bool> done{false};
};

void drive(fid_cq* cq, bool sleeping, Where where) {
  std::array<fi_cq_tagged_entry, 4> entries{};
  const ssize_t count = sleeping ? fi_cq_sread(cq, entries.data(), entries.size(), nullptr, 2)
                                 : fi_cq_read(cq, entries.data(), entries.size());
  if (count != -FI_EAGAIN && count <= 0) must(count, where);
  for (ssize_t i = 0; i < count; ++i) {
    if (static_cast<Pending*>(entries.at(i).op_context)->done.exchange(true))
      abandon("completed twice", where);
  }
  relax(where);
}

// One thread's use of an endpoint that others use too.
struct Sharer {
  void start(const std::function<ssize_t()>& call, Where where = {}) const {
    ssize_t result = 0;
    while ((result = call()) == -FI_EAGAIN) drive(cq, sleeping, where);
    must(result, where);
  }
  void finish(Pending& pending, Where where = {}) const {
    while (!pending.done) drive(cq, sleeping, where);
    pending.done = false;
  }

  fid_cq* cq;
  bool sleeping = false;
};

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

void exchange_in_threads(Rank& r, bool sleeping) {
  in_threads(4, [&](int thread) {
    const Sharer sharer{r.cq, sleeping && thread % 2 == 0};
    for (size_t round = 0; round < scaled(200U, 16U); ++round) {
      const size_t size = size_classes()[(round + thread) % size_classes().size()];
      const Bytes out = pattern(size, round * 4 + thread);
      Bytes in(size);
      Pending sent;
      Pending received;
      sharer.start([&] { return fi_tsend(r.ep, out.data(), size, nullptr, r.other, thread, &sent); });
      sharer.start([&] { return fi_trecv(r.ep, in.data(), size, nullptr, r.other, thread, 0, &received); });
      const Region meanwhile(r.domain, &sent, sizeof sent);
      sharer.finish(sent);
      sharer.finish(received);
      ASSERT_TRUE(same(in, out));
    }
  });
}

TEST(Threads, ShareOneEndpoint) {
  run_ranks({.options = {.hints = thread_safe}}, [](Rank& r) { exchange_in_threads(r, false); });
}

TEST(Threads, ShareOneEndpointWithSleepersAndTheProgressThread) {
  run_ranks({.job = {.rank_settings = {{1, {{"FI_PINION_PROGRESS", "thread"}}}}},
             .options = {.hints = thread_safe, .wait = FI_WAIT_UNSPEC}},
            [](Rank& r) { exchange_in_threads(r, true); });
}

TEST(Threads, FourInEachOfFourProcessesAddToOneWordExactly) {
  run_ranks({.job = {.ranks = 4}, .options = {.hints = thread_safe}}, [](Rank& r) {
    const uint64_t adds = scaled(1000, 40);
    Value<uint64_t> word;
    const Region region(r.domain, bytes_in(word));
    const Target at = r.exchange(region.target)[0];
    std::atomic<uint64_t> sum_of_fetched{0};
    in_threads(4, [&](int) {
      const Sharer sharer{r.cq};
      const Value<uint64_t> one(1);
      Array<uint64_t> fetched(8);
      std::array<Pending, 8> pending;
      for (uint64_t done = 0; done < adds; done += pending.size()) {
        for (size_t i = 0; i < pending.size(); ++i) {
          sharer.start([&] {
            return fi_fetch_atomic(r.ep, one.data(), 1, nullptr, &fetched[i], nullptr, 0, at.address, at.key,
                                   FI_UINT64, FI_SUM, &pending.at(i));
          });
        }
        for (size_t i = 0; i < pending.size(); ++i) {
          sharer.finish(pending.at(i));
          sum_of_fetched += value_of(fetched[i]);
        }
      }
    });
    uint64_t sum = 0;
    for (const uint64_t part : r.exchange(sum_of_fetched.load())) sum += part;
    const uint64_t total = 16 * adds;
    EXPECT_EQ(sum, total * (total - 1) / 2) << "each value must be fetched once";
    EXPECT_EQ(word.get(), r.rank == 0 ? total : 0);
  });
}

TEST(Threads, EachOpensUsesAndClosesItsOwnDomain) {
  run_ranks({.job = {.ranks = 1}}, [](Rank&) {
    in_threads(3, [](int thread) {
      for (int round = 0; round < scaled(10, 1); ++round) {
        Endpoint first;
        Endpoint second;
        const Bytes out = pattern(rendezvous_bytes, thread);
        Bytes in(out.size());
        second.start_receive(FI_ADDR_UNSPEC, in);
        first.send(first.insert(second.name()), out);
        second.complete(in.data());
        ASSERT_TRUE(same(in, out));
      }
    });
  });
}

// Rank 1 makes no call from before the connection until rank 0 has finished.
void work_on_a_busy_rank(Rank& r) {
  Bytes memory(rendezvous_bytes);
  Bytes in(rendezvous_bytes);
  const Region region(r.domain, memory);
  if (r.rank == 1) r.start_receive(0, in);
  const Target at = r.exchange(region.target, Progress::no)[1];
  if (r.rank == 0) {
    const Bytes out = pattern(rendezvous_bytes, 1);
    r.send(1, out);
    r.post([&] {
      return fi_atomic(r.ep, out.data(), out.size(), nullptr, 1, at.address, at.key, FI_UINT8, FI_BXOR, &r);
    });
    r.complete(&r);
    EXPECT_EQ(r.read(1, in, at), 0);
  }
  r.barrier(Progress::no);
  if (r.rank == 1) r.complete(in.data());
  EXPECT_TRUE(holds(in, 1));
}

TEST(ProgressThread, IsStartedByTheSetting) {
  run_ranks({.job = {.rank_settings = {{1, {{"FI_PINION_PROGRESS", "thread"}}}}}}, work_on_a_busy_rank);
}

TEST(ProgressThread, IsStartedByAutomaticProgress) {
  const auto automatic = [](fi_info& hints) { hints.domain_attr->data_progress = FI_PROGRESS_AUTO; };
  run_ranks({.rank_options = {{1, {.hints = automatic}}}}, work_on_a_busy_rank);
}

TEST(ProgressThread, SendsWhileTheSenderComputes) {
  run_ranks({.job = {.rank_settings = {{0, {{"FI_PINION_PROGRESS", "thread"}}}}}}, [](Rank& r) {
    for (const size_t size : size_classes()) {
      Bytes bytes = pattern(size + 1, r.rank);
      std::this_thread::sleep_for(5ms);
      if (r.rank == 0) r.start_send(1, bytes);
      if (r.rank == 1) r.receive(0, bytes);
      r.barrier(r.rank == 0 ? Progress::no : Progress::yes);
      if (r.rank == 0) r.complete(bytes.data());
      EXPECT_TRUE(holds(bytes, 0));
    }
  });
}

TEST(Endpoints, InOneDomainOrTwoKeepTheirTrafficApart) {
  run_ranks([](Rank& r) {
    Endpoint sibling({}, r.home);
    Endpoint cousin;
    const std::array<Endpoint*, 3> own{&r, &sibling, &cousin};
    const auto theirs = r.exchange(std::array{r.name(), sibling.name(), cousin.name()})[r.other];
    std::deque<Bytes> out;
    std::deque<Bytes> in;
    for (size_t from = 0; from < 3; ++from) {
      for (size_t to = 0; to < 3; ++to) {
        const fi_addr_t peer = from + to == 0 ? r.other : own.at(from)->insert(theirs.at(to));
        own.at(from)->start_receive(peer, in.emplace_back(70'000));
        own.at(from)->start_send(peer, out.emplace_back(pattern(70'000, from * 3 + to)));
      }
    }
    for (Endpoint* endpoint : own) endpoint->complete_all(6);
    for (size_t i = 0; i < in.size(); ++i) EXPECT_TRUE(holds(in[i], i % 3 * 3 + i / 3));
    r.barrier();
  });
}

TEST(Endpoints, AKeyServesEveryEndpointOfItsDomain) {
  run_ranks([](Rank& r) {
    Bytes memory(20'000);
    const Region region(r.domain, memory);
    const Endpoint sibling({}, r.home);
    const Target target = r.exchange(region.target)[r.other];
    const fi_addr_t their_sibling = r.insert(r.exchange(sibling.name())[r.other]);
    Bytes in(memory.size());
    EXPECT_EQ(r.write(their_sibling, pattern(in.size(), 1), target), 0);
    EXPECT_EQ(r.read(r.other, in, target), 0);
    EXPECT_TRUE(holds(in, 1));
    r.barrier();
  });
}

}  // namespace
}  // namespace pinion::test
