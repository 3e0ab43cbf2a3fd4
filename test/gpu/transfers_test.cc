// Messages, RMA and atomics on every mix of host and device memory, by each path.
#include <algorithm>
#include <thread>

#include "test/gpu/gpu_ranks.h"

namespace pinion::test {
namespace {

using enum Place;

// Each is tried on both sides, against host memory and against itself.
std::vector<std::pair<Place, Place>> mixes() {
  std::vector<std::pair<Place, Place>> all{{ordinary, ordinary}, {host, ordinary}, {ordinary, host}};
  if (over_verbs()) return all.insert(all.end(), {{managed, virtual_memory}, {virtual_memory, pooled}}), all;
  for (const Place place : {managed, pooled, virtual_memory})
    all.insert(all.end(), {{place, place}, {host, place}, {place, host}, {ordinary, place}});
  return all;
}

std::vector<size_t> sizes() {
  if (over_verbs()) return {8, 20'000, 70'000};
  return {0, 1, 1024, 8192, 8193, 20'000, 256 * kib, 1300 * kib + 5};
}

// The pattern's first bytes, and zeros after them.
Bytes start_of(uint64_t seed, size_t bytes, size_t size) {
  Bytes expected(size);
  fill(std::span(expected).first(std::min(bytes, size)), seed);
  return expected;
}

class GpuTransfers : public testing::TestWithParam<GpuJob> {
 protected:
  static void run(const std::function<void(Rank&)>& body) { run_on_gpus(GetParam(), body); }
};

TEST_P(GpuTransfers, MessagesArriveExpectedOrNot) {
  run([](Rank& r) {
    uint64_t seed = 0;
    for (const auto& [from, into] : mixes()) {
      for (const size_t size : sizes()) {
        const Buffer buffer(r, r.rank == 0 ? from : into, size + 3);
        SCOPED_TRACE(testing::Message() << size << " bytes, " << name_of(from) << " to " << name_of(into));
        const bool expected = ++seed % 2 == 0;
        buffer.put(r.rank == 0 ? pattern(buffer.size, seed) : Bytes(buffer.size));
        if (r.rank == 0) {
          Process::hear(1);
          buffer.send(1, size);
          continue;
        }
        if (expected) buffer.start_receive(0);
        Process::tell(0);
        if (!expected) await_unexpected(r, 1), buffer.start_receive(0);
        EXPECT_EQ(r.complete(buffer.data()).len, size);
        EXPECT_TRUE(same(buffer.get(), start_of(seed, size, buffer.size)));
      }
    }
  });
}

TEST_P(GpuTransfers, RmaWritesAndReads) {
  run([](Rank& r) {
    uint64_t seed = 0;
    for (const auto& [near, far] : mixes()) {
      for (const size_t size : sizes()) {
        const Buffer buffer(r, r.rank == 0 ? near : far, size + 3, remote_rights);
        const Target target = r.exchange(buffer.target())[1];
        SCOPED_TRACE(testing::Message() << size << " bytes, " << name_of(near) << " and " << name_of(far));
        for (const int source : {0, 1}) {
          ++seed;
          buffer.put(r.rank == source ? pattern(buffer.size, seed) : Bytes(buffer.size));
          Process::barrier();
          if (r.rank == 0) {
            EXPECT_EQ(source == 0 ? buffer.write(1, target, size) : buffer.read(1, target, size), 0);
          }
          Process::barrier();
          if (r.rank == source) continue;
          EXPECT_TRUE(same(buffer.get(), start_of(seed, size, buffer.size)));
        }
      }
    }
  });
}

TEST_P(GpuTransfers, AtomicsFetchCompareAndAdd) {
  run([](Rank& r) {
    constexpr size_t count = 1500;  // more than one packet holds
    const auto words = [](uint64_t first, uint64_t step) {
      std::vector<uint64_t> all(count);
      for (size_t index = 0; index < count; ++index) all[index] = first + index * step;
      const auto* bytes = reinterpret_cast<const uint8_t*>(all.data());
      return Bytes(std::span(bytes, count * 8));
    };
    for (const auto& [near, far] : mixes()) {
      SCOPED_TRACE(testing::Message() << name_of(near) << " and " << name_of(far));
      const Buffer window(r, far, count * 8, remote_rights);
      window.put(words(5, 1));
      const Target to = r.exchange(window.target())[1];
      if (r.rank == 0) {
        const Buffer operands(r, near, count * 8);
        const Buffer compares(r, near, count * 8);
        const Buffer results(r, near, count * 8);
        operands.put(words(100, 2));
        compares.put(words(105, 3));
        r.post([&] {
          return fi_fetch_atomic(r.ep, operands.data(), count, operands.descriptor(), results.data(),
                                 results.descriptor(), 1, to.address, to.key, FI_UINT64, FI_SUM, &r);
        });
        r.complete(&r);
        EXPECT_TRUE(same(results.get(), words(5, 1)));
        r.post([&] {
          return fi_compare_atomic(r.ep, operands.data(), count, operands.descriptor(), compares.data(),
                                   compares.descriptor(), results.data(), results.descriptor(), 1, to.address,
                                   to.key, FI_UINT64, FI_CSWAP, &r);
        });
        r.complete(&r);
        EXPECT_TRUE(same(results.get(), words(105, 3)));
      }
      Process::barrier();
      EXPECT_TRUE(same(window.get(), r.rank == 0 ? words(5, 1) : words(100, 2)));
    }
  });
}

TEST_P(GpuTransfers, LargeMessagesTakeThePathThatIsReported) {
  run([](Rank& r) {
    const Buffer buffer(r, ordinary, large_bytes);
    const fi_pinion_gpu_path path = gpu_path(r, buffer.data());
    const std::string name = over_verbs() ? path.between_nodes : path.within_node;
    if (GetParam().staged || !uses_real_gpu()) {
      EXPECT_EQ(name, GetParam().staged ? "staged" : over_verbs() ? "dmabuf" : "ipc") << path.reason;
    }
    for (int round = 0; round < 3; ++round) r.rank == 0 ? buffer.send(1) : void(buffer.receive(0));
    const fi_pinion_gpu_stats stats = gpu_stats(r);
    EXPECT_EQ(stats.staged_bytes, name == "staged" ? 3 * large_bytes : 0);
    EXPECT_EQ(stats.ipc_bytes, name == "ipc" && r.rank == 1 ? 3 * large_bytes : 0);
    EXPECT_EQ(stats.direct_bytes, name != "staged" && name != "ipc" ? 3 * large_bytes : 0);
    EXPECT_EQ(cache_in_use(r).misses, name != "staged" && has_cache(r) ? 1 : 0);
    Process::barrier();
  });
}

TEST_P(GpuTransfers, PiecesMayBeInDifferentPlacesAndMessagesMayBeCutShort) {
  run([](Rank& r) {
    for (const size_t piece : {size_t{700}, 100 * kib}) {
      const std::array<Buffer, 3> buffers{{{r, r.rank == 0 ? host : ordinary, piece},
                                           {r, r.rank == 0 ? ordinary : host, piece},
                                           {r, r.rank == 0 ? managed : ordinary, piece}}};
      std::array<iovec, 3> iov{};
      std::array<void*, 3> descriptors{};
      for (size_t index = 0; index < 3; ++index) {
        buffers[index].put(r.rank == 0 ? pattern(piece, index) : Bytes(piece));
        iov[index] = {buffers[index].data(), piece};
        descriptors[index] = buffers[index].descriptor();
      }
      if (r.rank == 0) {
        r.post([&] { return fi_tsendv(r.ep, iov.data(), descriptors.data(), 3, 1, 0, &r); });
        r.complete(&r);
        continue;
      }
      iov[2].iov_len -= 9;
      r.post([&] { return fi_trecvv(r.ep, iov.data(), descriptors.data(), 3, 0, 0, 0, &r); });
      const Completion completion = r.result(&r);
      EXPECT_EQ(completion.err, FI_ETRUNC);
      EXPECT_EQ(completion.olen, 9);
      for (size_t index = 0; index < 3; ++index)
        EXPECT_TRUE(same(buffers[index].get(), start_of(index, iov[index].iov_len, piece)));
    }
  });
}

TEST_P(GpuTransfers, AnEndpointReachesItselfAndOthersOfItsProcess) {
  run([](Rank& r) {
    Endpoint second(GetParam().ranks().options, r.home);
    const fi_addr_t to_second = r.insert(second.name());
    for (const Place place : {ordinary, pooled}) {
      const Buffer out(r, place, large_bytes);
      for (Endpoint* receiver : {static_cast<Endpoint*>(&r), &second}) {
        const Buffer in(*receiver, ordinary, large_bytes);
        const uint64_t seed = receiver == &second ? 1 : 2;
        out.fill(seed);
        in.start_receive(FI_ADDR_UNSPEC);
        out.send(receiver == &second ? to_second : r.rank);
        receiver->complete(in.data());
        EXPECT_TRUE(holds(in.get(), seed));
      }
    }
    if (!over_verbs()) {
      EXPECT_EQ(gpu_stats(r).ipc_bytes, GetParam().staged ? 0 : 4 * large_bytes);
    }
  });
}

// Together they want more staging blocks than there are.
TEST_P(GpuTransfers, ManyAreUnderWayAtOnceOnSeveralThreads) {
  GpuJob setup = GetParam();
  RankJob ranks = setup.ranks();
  ranks.options.hints = [other = ranks.options.hints](fi_info& hints) { other(hints), thread_safe(hints); };
  run_ranks(ranks, [&](Rank& r) {
    const size_t count = scaled(10, 2);
    std::deque<Endpoint> endpoints;
    std::deque<Buffer> buffers;
    for (size_t index = 0; index < count; ++index) {
      Endpoint& endpoint = endpoints.emplace_back(ranks.options, r.home);
      endpoint.insert(r.exchange(endpoint.name())[r.other]);
      buffers.emplace_back(endpoint, ordinary, scaled(1100 * kib, 300 * kib))
          .fill(r.rank == 0 ? index : count);
    }
    std::vector<std::thread> threads;
    for (const Buffer& buffer : buffers) {
      threads.emplace_back([&] {
        for (int round = 0; round < scaled(3, 1); ++round)
          r.rank == 0 ? buffer.send(0) : void(buffer.receive(0));
      });
    }
    for (std::thread& thread : threads) thread.join();
    for (size_t index = 0; index < count; ++index) EXPECT_TRUE(holds(buffers[index].get(), index));
    Process::barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(By, GpuTransfers,
                         testing::Values(GpuJob{}, GpuJob{.staged = true, .descriptors = false}),
                         [](const auto& tested) {
                           return tested.param.staged ? "StagingOfBarePointers" : "BestPath";
                         });

TEST(GpuCalls, BarePointersMayBeInjectedAndFillMultiReceiveBuffers) {
  run_on_gpus({.descriptors = false}, [](Rank& r) {
    const Buffer buffer(r, ordinary, 3000, remote_rights);
    const Target target = r.exchange(buffer.target())[1];
    if (r.rank == 0) {
      for (uint64_t seed = 0; seed < 2; ++seed) {
        buffer.fill(seed);
        r.post([&] { return fi_inject(r.ep, buffer.data(), 1000, 1); });
      }
      buffer.fill(2);
      r.post([&] {
        return fi_inject_writedata(r.ep, buffer.data(), 1000, 7, 1, target.address + 2000, target.key);
      });
      buffer.fill(3);
    } else {
      const iovec room{buffer.data(), 2000};
      const fi_msg message{&room, nullptr, 1, 0, &r, 0};
      r.post([&] { return fi_recvmsg(r.ep, &message, FI_MULTI_RECV | FI_COMPLETION); });
      r.complete_all(3);
      const auto all = buffer.get();
      for (uint64_t seed = 0; seed < 3; ++seed)
        EXPECT_TRUE(holds(std::span(all).subspan(seed * 1000, 1000), seed));
    }
    Process::barrier();
  });
}

TEST(GpuCalls, ApplicationKeysAndOffsetsReachGpuMemory) {
  RankJob setup = GpuJob{}.ranks();
  setup.options.hints = [](fi_info& hints) { hints.domain_attr->mr_mode = FI_MR_HMEM; };
  run_ranks(setup, [](Rank& r) {
    const Buffer buffer(r, ordinary, 40'000, r.rank == 1 ? remote_rights : 0);
    buffer.fill(r.rank);
    Process::barrier();
    if (r.rank == 0) {
      EXPECT_EQ(buffer.write(1, {1, 0}), FI_EACCES);
      EXPECT_EQ(buffer.write(1, {0, 0}), 0);
    }
    Process::barrier();
    EXPECT_TRUE(holds(buffer.get(), 0));
  });
}

TEST(GpuCalls, AtomicsFromSeveralEndpointsAndThreadsAllCount) {
  RankJob setup = GpuJob{}.ranks();
  setup.job.settings["FI_PINION_PROGRESS"] = "thread";
  run_ranks(setup, [&](Rank& r) {
    const uint64_t rounds = scaled(300, 20);
    const Allocation word(ordinary, 8);
    word.put(Bytes(8));
    // A domain of its own has a helper thread of its own.
    Endpoint second(setup.options);
    std::array<Owned<fid_mr>, 2> regions;
    must(register_cuda(r.domain, word.data(), 8, remote_rights, regions[0]));
    must(register_cuda(second.domain, word.data(), 8, remote_rights, regions[1]));
    const std::array<fi_addr_t, 2> peers{1, r.insert(r.exchange(second.name())[1])};
    const auto keys = r.exchange(std::array{fi_mr_key(regions[0].get()), fi_mr_key(regions[1].get())})[1];
    const uint64_t address = r.exchange(reinterpret_cast<uintptr_t>(word.data()))[1];
    const uint64_t one = 1;
    for (uint64_t round = 0; r.rank == 0 && round < 2 * rounds; ++round) {
      r.post([&] {
        return fi_atomic(r.ep, &one, 1, nullptr, peers[round % 2], address, keys[round % 2], FI_UINT64,
                         FI_SUM, &r);
      });
    }
    if (r.rank == 0) r.complete_all(2 * rounds);
    Process::barrier(Progress::no);
    uint64_t expected = r.rank == 1 ? 2 * rounds : 0;
    EXPECT_TRUE(same(word.get(), bytes_in(expected)));
  });
}

}  // namespace
}  // namespace pinion::test
