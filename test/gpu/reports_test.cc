// Ten failures that users have reported of other stacks, each under the name of its report. A test of
// staleness has a control: with a driver that defeats the remedy, the same steps deliver old bytes.
#include <sys/resource.h>

#include "test/gpu/gpu_ranks.h"

namespace pinion::test {
namespace {

using enum Place;

// Sends a new pattern from rank 0, and says at rank 1 whether that arrived.
bool delivers(Rank& r, const Buffer& buffer, uint64_t seed, size_t bytes = SIZE_MAX) {
  if (r.rank == 0) return buffer.fill(seed), buffer.send(1, bytes), true;
  const size_t length = buffer.receive(0).len;
  return holds(std::span<const uint8_t>(buffer.get()).first(length), seed);
}

// ofiwg/libfabric#6124
TEST(GpuReports, AReceiveCompletesWhileAKernelWaitsForIt) {
  run_on_gpus([](Rank& r) {
    for (const Place from : {ordinary, host}) {
      for (const size_t size : {size_t{64}, 100 * kib}) {
        const Buffer buffer(r, r.rank == 0 ? from : ordinary, size);
        if (r.rank == 1) {
          buffer.put(Bytes(size));
          spin_until_set(buffer.data() + size - 4);
        }
        EXPECT_TRUE(delivers(r, buffer, size));
      }
    }
  });
}

// Nothing has seen a bare pointer before its first send.
void copy_and_send(bool hides_copies) {
  run_on_gpus({.descriptors = false}, [hides_copies](Rank& r) {
    if (hides_copies && r.rank == 0) fake().hides_copies = true;
    for (const Place place : {ordinary, virtual_memory}) {
      for (const size_t size : {size_t{64}, 60 * kib}) {
        const Buffer buffer(r, r.rank == 0 ? place : ordinary, size);
        for (int round = 0; round < scaled(20, 2); ++round)
          EXPECT_EQ(delivers(r, buffer, size + round), r.rank == 0 || !hides_copies);
      }
    }
  });
}

// openucx/ucx#4188
TEST(GpuReports, BytesCopiedJustBeforeASendAreTheOnesSent) { copy_and_send(false); }

TEST(GpuReports, ControlBytesJustCopiedAreStaleIfNothingWaitsForThem) {
  NEEDS_FAKE_DRIVER();
  copy_and_send(true);
}

void reallocate_and_send(bool ids_repeat) {
  run_on_gpus([ids_repeat](Rank& r) {
    if (ids_repeat) fake().repeats_ids = true;
    const Buffer in(r, ordinary, 200 * kib);
    std::optional<Buffer> out(std::in_place, r, ordinary, 100 * kib);
    const void* address = out->data();
    EXPECT_TRUE(delivers(r, r.rank == 0 ? *out : in, 1));
    const uint64_t misses = cache_in_use(r).misses;
    out.emplace(r, ordinary, 200 * kib);
    if (!uses_real_gpu()) {
      ASSERT_EQ(out->data(), address);
    }
    EXPECT_EQ(delivers(r, r.rank == 0 ? *out : in, 2, 100 * kib), r.rank == 0 || !ids_repeat);
    if (ids_repeat) return;
    EXPECT_TRUE(delivers(r, r.rank == 0 ? *out : in, 3));
    EXPECT_EQ(cache_in_use(r).misses - misses, r.rank == (over_verbs() ? 0 : 1) ? 1 : 0);
    Process::barrier();
  });
}

// pmodels/mpich#7819
TEST(GpuReports, ANewAllocationAtAnOldAddressIsOneMiss) { reallocate_and_send(false); }

TEST(GpuReports, ControlANewAllocationIsStaleIfIdsRepeat) {
  NEEDS_FAKE_DRIVER();
  reallocate_and_send(true);
}

// openucx/ucx#4410. Several buffers live at once, so that the next one has another address.
TEST(GpuReports, CachesDoNotExhaustTheGpuAndGiveItsMemoryBack) {
  run_on_gpus([](Rank& r) {
    constexpr size_t sent_bytes = 40 * kib;
    const Buffer in(r, ordinary, sent_bytes);
    EXPECT_TRUE(delivers(r, in, 0));
    Process::barrier();
    const size_t before = free_gpu_bytes();
    const size_t size = before / 8;
    Process::barrier();
    for (int round = 0; round < scaled(20, 3); ++round) {
      std::deque<Buffer> buffers;
      for (int count = 0; count < 4; ++count) {
        if (r.rank == 1) {
          in.receive(0);
          EXPECT_TRUE(holds(in.get(), round + count));
          continue;
        }
        buffers.emplace_back(r, ordinary, size).put(pattern(sent_bytes, round + count));
        buffers.back().send(1, sent_bytes);
      }
    }
    // Neither rank makes a call into Pinion meanwhile.
    while (r.rank == 0 && free_gpu_bytes() < before - size / 2) relax();
    Process::barrier(Progress::no);
    if (r.rank == (over_verbs() ? 0 : 1)) {
      EXPECT_GT(cache_in_use(r).evictions + cache_in_use(r).invalidations, 0);
    }
  });
}

// ofiwg/libfabric#10162
TEST(GpuReports, PooledMemoryIsStagedWithinANode) {
  run_on_gpus([](Rank& r) {
    const Buffer buffer(r, pooled, 100 * kib);
    EXPECT_TRUE(delivers(r, buffer, 1));
    if (over_verbs()) return;
    EXPECT_EQ(gpu_stats(r).staged_bytes, buffer.size);
    EXPECT_STREQ(gpu_path(r, buffer.data()).within_node, "staged");
  });
}

// ofiwg/libfabric#12853
TEST(GpuReports, RmaWorksOnVirtualMemoryThatRefusesSyncMemops) {
  run_on_gpus([](Rank& r) {
    const Buffer buffer(r, virtual_memory, 100 * kib, remote_rights);
    buffer.fill(r.rank);
    const Target target = r.exchange(buffer.target())[1];
    if (r.rank == 0) {
      EXPECT_EQ(buffer.read(1, target), 0);
      EXPECT_TRUE(holds(buffer.get(), 1));
      buffer.fill(2);
      EXPECT_EQ(buffer.write(1, target), 0);
    }
    Process::barrier();
    EXPECT_TRUE(holds(buffer.get(), 2));
  });
}

void remap_and_send(bool ids_repeat) {
  run_on_gpus([ids_repeat](Rank& r) {
    if (ids_repeat) fake().repeats_ids = true;
    constexpr size_t chunk = cuda::virtual_chunk_bytes;
    const Allocation memory(virtual_memory, 3 * chunk);
    // As Open MPI's, the region covers only the allocation that holds the start.
    Owned<fid_mr> region;
    must(register_cuda(r.domain, memory.data(), chunk, FI_SEND | FI_RECV, region));
    uint8_t* start = memory.data() + chunk - 100;
    constexpr size_t length = chunk + 200;
    for (uint64_t seed = 1; seed <= 2; ++seed) {
      void* descriptor = fi_mr_desc(region.get());
      if (r.rank == 0) memory.put(pattern(length, seed), chunk - 100);
      r.post([&] {
        return r.rank == 0 ? fi_send(r.ep, start, length, descriptor, 1, &r)
                           : fi_recv(r.ep, start, length, descriptor, 0, &r);
      });
      r.complete(&r);
      const auto all = memory.get();
      const bool stale = ids_repeat && seed == 2 && r.rank == 1;
      EXPECT_EQ(static_cast<bool>(holds(std::span(all).subspan(chunk - 100, length), seed)), !stale);
      memory.remap(1);
    }
  });
}

// openucx/ucx#11461
TEST(GpuReports, AMessageSpansVirtualChunksThatAreRemapped) { remap_and_send(false); }

TEST(GpuReports, ControlARemappedChunkIsStaleIfIdsRepeat) {
  NEEDS_FAKE_DRIVER();
  NEEDS_ADAPTER();  // within a node such memory is staged, and so in no cache
  remap_and_send(true);
}

// ofiwg/libfabric#12828
TEST(GpuReports, RegistrationsLeakNoDescriptors) {
  run_on_gpus({.job = {.ranks = 1}}, [](Rank& r) {
    const Buffer buffer(r, ordinary, 4096, remote_rights);
    const size_t before = open_descriptors();
    const rlimit limit{scaled<rlim_t>(1024, before + 50), 1024};
    must(setrlimit(RLIMIT_NOFILE, &limit));
    std::vector<Owned<fid_mr>> regions(scaled(5000, 100));
    for (Owned<fid_mr>& region : regions)
      must(register_cuda(r.domain, buffer.data(), 4096, remote_rights, region));
    EXPECT_EQ(open_descriptors(), before);
    if (uses_real_gpu()) return;
    EXPECT_EQ(device_registrations(), over_verbs() ? regions.size() + 1 : 0);
    regions.clear();
    EXPECT_EQ(device_registrations(), over_verbs() ? 1 : 0);
  });
}

// ai-dynamo/nixl#2103
TEST(GpuReports, TheHelperThreadServesAReceiveWithoutMakingAContext) {
  run_on_gpus([](Rank& r) {
    r.connect_all();
    for (const Place place : {ordinary, virtual_memory}) {
      const Buffer buffer(r, place, 100 * kib);
      buffer.fill(r.rank);
      if (r.rank == 1) buffer.start_receive(0);
      Process::barrier(Progress::no);
      if (r.rank == 0) buffer.send(1);
      Process::barrier(Progress::no);
      EXPECT_TRUE(holds(buffer.get(), 0));
      if (r.rank == 1) r.complete(buffer.data());
    }
    if (uses_real_gpu()) return;
    EXPECT_EQ(fake().contexts_created, 1);
  });
}

// open-mpi/ompi#14337
TEST(GpuReports, HostMessagesMakeNoDriverCall) {
  NEEDS_FAKE_DRIVER();
  run_on_gpus([](Rank& r) {
    const Buffer on_gpu(r, ordinary, 64);
    EXPECT_TRUE(delivers(r, on_gpu, 1));
    const uint64_t calls = fake().calls;
    expect_messages_flow(r, r.other);
    const Buffer window(r, host, 100 * kib, remote_rights);
    const Target target = r.exchange(window.target())[r.other];
    EXPECT_EQ(window.write(r.other, target), 0);
    r.post([&] { return fi_recv(r.ep, window.data(), 8, fi_mr_desc(window.region.get()), r.other, &r); });
    r.post([&] { return fi_inject(r.ep, &calls, 8, r.other); });
    r.complete(&r);
    Process::barrier();
    EXPECT_EQ(fake().calls, calls);
  });
}

}  // namespace
}  // namespace pinion::test
