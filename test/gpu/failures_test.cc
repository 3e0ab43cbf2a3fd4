// Device memory that cannot be served, copies that fail, and transfers that end early.
#include <unistd.h>

#include "test/gpu/gpu_ranks.h"

namespace pinion::test {
namespace {

using enum Place;

TEST(GpuFailures, TheFakesMemoryFaultsWhenTheCpuTouchesIt) {
  NEEDS_FAKE_DRIVER();
  run_processes({.ranks = 1}, [](Process& /*process*/) {
    use_gpu();
    const Allocation memory(ordinary, 8);
    // The kernel's own access gives an error where ours would give a signal.
    EXPECT_EQ(write(STDERR_FILENO, memory.data(), 8), -1);
    EXPECT_EQ(errno, EFAULT);
  });
}

TEST(GpuFailures, PointersThatCannotBeServedGetErrors) {
  NEEDS_FAKE_DRIVER();
  const Job job{.ranks = 1,
                .must_warn = {"run past the end", "has been freed", "neither CUDA's memory nor the host's",
                              "no usable context"}};
  run_on_gpus({.job = job}, [](Rank& r) {
    std::optional<Allocation> memory(std::in_place, ordinary, 4096);
    uint8_t* address = memory->data();
    Owned<fid_mr> region;
    Owned<fid_mr> refused;
    must(register_cuda(r.domain, address, 4096, FI_SEND, region));
    EXPECT_EQ(fi_send(r.ep, address, 4097, fi_mr_desc(region.get()), 0, &r), -FI_EFAULT);
    memory.reset();
    EXPECT_EQ(fi_send(r.ep, address, 8, fi_mr_desc(region.get()), 0, &r), -FI_EFAULT);
    EXPECT_EQ(register_cuda(r.domain, address, 8, FI_SEND, refused), -FI_EFAULT);

    const iovec range{address, 8};
    const fi_mr_attr attributes{.mr_iov = &range, .iov_count = 1, .access = FI_SEND, .iface = FI_HMEM_ROCR};
    fid_mr* opened = nullptr;
    EXPECT_EQ(fi_mr_regattr(r.domain, &attributes, 0, &opened), -FI_EOPNOTSUPP);

    const Allocation unused_gpus(virtual_memory, 8, 1);
    check(driver().primary_reset(0));
    EXPECT_EQ(register_cuda(r.domain, unused_gpus.data(), 8, FI_SEND, refused), -FI_ENODEV);
    EXPECT_EQ(fake().contexts_created, 1);
    use_gpu();
  });
}

TEST(GpuFailures, AFailedCopyFailsItsOperationAndNothingElse) {
  NEEDS_FAKE_DRIVER();
  GpuJob setup{.staged = over_verbs(), .job = {.must_warn = {"CUDA_ERROR_LAUNCH_FAILED"}}};
  run_on_gpus(setup, [](Rank& r) {
    const Buffer on_gpu(r, ordinary, 300 * kib, remote_rights);
    const Buffer on_host(r, host, 300 * kib);
    const Target target = r.exchange(on_gpu.target())[r.other];
    const auto add = [&](const Buffer& operand) {
      r.post([&] {
        return fi_atomic(r.ep, operand.data(), 1, operand.descriptor(), r.other, target.address, target.key,
                         FI_UINT64, FI_SUM, &r);
      });
      return r.result(&r).err;
    };
    fake().copies_fail = r.rank == 1;
    Process::barrier();
    if (r.rank == 0) {
      for (const size_t size : {size_t{8}, on_gpu.size}) {
        EXPECT_EQ(on_host.write(1, target, size), FI_EREMOTEIO);
        EXPECT_EQ(on_host.read(1, target, size), FI_EREMOTEIO);
        on_gpu.start_send(1, size);
        EXPECT_EQ(r.result(on_gpu.data()).err, size == 8 ? 0 : FI_EREMOTEIO);
      }
      EXPECT_EQ(add(on_host), FI_EREMOTEIO);
      on_host.start_receive(1);
      EXPECT_EQ(r.result(on_host.data()).err, FI_EREMOTEIO);
    } else {
      for (int count = 0; count < 2; ++count) {
        on_gpu.start_receive(0);
        const Completion completion = r.result(on_gpu.data());
        EXPECT_EQ(completion.err, FI_EIO);
        EXPECT_TRUE(contains(completion.text, "device memory"));
      }
      for (const size_t size : {size_t{8}, on_gpu.size}) {
        on_gpu.start_send(0, size);
        EXPECT_EQ(r.result(on_gpu.data()).err, FI_EIO);
      }
      EXPECT_EQ(add(on_gpu), FI_EIO);
      EXPECT_EQ(on_gpu.read(0, target, 8), FI_EIO);
    }
    Process::barrier();
    fake().copies_fail = false;
    on_gpu.fill(r.rank);
    r.rank == 0 ? on_gpu.send(1) : void(on_gpu.receive(0));
    EXPECT_TRUE(holds(on_gpu.get(), 0));
  });
}

// The fake ends a process that frees memory under a copy.
TEST(GpuFailures, ClosingAndCancellingWaitForCopies) {
  NEEDS_FAKE_DRIVER();
  GpuJob setup{.staged = over_verbs(), .job = {.may_warn = {"lost peer"}}};
  run_on_gpus(setup, [](Rank& r) {
    Buffer buffer(r, ordinary, 100 * kib, remote_rights);
    const Buffer other(r, ordinary, 100 * kib);
    const Target target = r.exchange(buffer.target())[r.other];
    const auto await_copy = [&] { r.poll_until([] { return fake().copies_under_way != 0; }); };
    fake().copies_stall = r.rank == 1;
    Process::barrier();
    if (r.rank == 1) {
      r.post([&] {
        return fi_read(r.ep, other.data(), other.size, other.descriptor(), 0, target.address, target.key, &r);
      });
      await_copy();
      must(fi_cancel(&r.ep->fid, &r));
      EXPECT_EQ(r.result(&r).err, FI_ECANCELED);
      EXPECT_EQ(fake().copies_under_way, 0);
      Process::tell(0);

      await_copy();
      buffer.region.reset();
      EXPECT_EQ(fake().copies_under_way, 0);

      other.start_receive(0);
      await_copy();
      r.drop();
      EXPECT_EQ(fake().copies_under_way, 0);
    } else {
      Process::hear(1);
      EXPECT_EQ(other.write(1, target), FI_EACCES);
      other.start_send(1);
      EXPECT_NE(r.result(other.data()).err, 0);
    }
    Process::barrier();
  });
}

TEST(GpuFailures, AReceiverIsToldIfItsSenderTookTheBufferBackDuringTheCopy) {
  NEEDS_FAKE_DRIVER();
  if (over_verbs()) GTEST_SKIP() << "it is about IPC";
  run_on_gpus([](Rank& r) {
    Buffer buffer(r, ordinary, 100 * kib, remote_rights);
    const Target target = r.exchange(buffer.target())[0];
    if (r.rank == 0) {
      Process::hear(1);
      buffer.region.reset();
      Process::tell(1);
      return Process::barrier();
    }
    fake().copies_stall = true;
    r.post([&] {
      return fi_read(r.ep, buffer.data(), buffer.size, buffer.descriptor(), 0, target.address, target.key,
                     &r);
    });
    r.poll_until([] { return fake().copies_under_way != 0; });
    Process::tell(0);
    Process::hear(0, Progress::no);
    fake().copies_stall = false;
    EXPECT_EQ(r.result(&r).err, FI_EACCES);
    Process::barrier();
  });
}

TEST(GpuFailures, NoCopyOutlivesASenderOfTheSameProcess) {
  NEEDS_FAKE_DRIVER();
  if (over_verbs()) GTEST_SKIP() << "it is about IPC";
  run_on_gpus({.job = {.ranks = 1, .may_warn = {"lost peer"}}}, [](Rank& r) {
    Endpoint sender(GpuJob{}.ranks().options, r.home);
    const Buffer out(sender, pooled, 100 * kib);
    const Buffer in(r, ordinary, out.size);
    fake().copies_stall = true;
    in.start_receive(FI_ADDR_UNSPEC);
    out.start_send(sender.insert(r.name()));
    r.poll_until([&] { return gpu_stats(r).ipc_bytes != 0; });
    sender.drop();
    EXPECT_EQ(fake().copies_under_way, 0);
    fake().copies_stall = false;
    std::ignore = r.result(in.data());
    sender.completions.clear();
  });
}

TEST(GpuFailures, AHandleThatCannotBeOpenedMeansStaging) {
  NEEDS_FAKE_DRIVER();
  if (over_verbs()) GTEST_SKIP() << "it is about IPC";
  run_on_gpus([](Rank& r) {
    fake().refuses_ipc = true;
    const Buffer buffer(r, ordinary, large_bytes);
    buffer.fill(r.rank);
    r.rank == 0 ? buffer.send(1) : void(buffer.receive(0));
    EXPECT_TRUE(holds(buffer.get(), 0));
    EXPECT_EQ(gpu_stats(r).staged_bytes, large_bytes);
  });
}

TEST(GpuFailures, TransfersGoOnAfterTheDeviceIsReset) {
  run_on_gpus({.staged = over_verbs()}, [](Rank& r) {
    for (uint64_t round = 0; round < 2; ++round) {
      for (const size_t size : {size_t{8}, 100 * kib}) {
        const Buffer buffer(r, ordinary, size);
        buffer.fill(round + r.rank);
        r.rank == 0 ? buffer.send(1) : void(buffer.receive(0));
        EXPECT_TRUE(holds(buffer.get(), round));
      }
      Process::barrier();
      check(driver().primary_reset(0));
      use_gpu();
    }
  });
}

TEST(GpuFailures, ACacheLeavesADestroyedContextAlone) {
  NEEDS_FAKE_DRIVER();
  run_on_gpus([](Rank& r) {
    {
      const Buffer buffer(r, ordinary, 100 * kib);
      r.rank == 0 ? buffer.send(1) : void(buffer.receive(0));
    }
    Process::barrier();
    check(driver().primary_reset(0));
    must(r.home->ops->cache_flush(r.domain));
    EXPECT_EQ(fake().dead_context_uses, 0);
    use_gpu();
  });
}

TEST(GpuFailures, ACacheKeepsToItsBudget) {
  run_on_gpus({.job = {.settings = {{"FI_PINION_GPU_CACHE_MAX_SIZE", "1M"}}}}, [](Rank& r) {
    std::deque<Buffer> buffers;
    for (const size_t size : {256 * kib, 256 * kib, 256 * kib, 256 * kib, 256 * kib, 3 * mib}) {
      const Buffer& buffer = buffers.emplace_back(r, ordinary, size);
      buffer.fill(buffers.size() + r.rank);
      r.rank == 0 ? buffer.send(1, 40 * kib) : void(buffer.receive(0));
      EXPECT_TRUE(holds(std::span<const uint8_t>(buffer.get()).first(40 * kib), buffers.size()));
      EXPECT_LE(cache_in_use(r).bytes, mib);
    }
    EXPECT_EQ(cache_in_use(r).evictions != 0, has_cache(r));
    Process::barrier();
    must(r.home->ops->cache_flush(r.domain));
    EXPECT_EQ(cache_in_use(r).entries, 0);
  });
}

}  // namespace
}  // namespace pinion::test
