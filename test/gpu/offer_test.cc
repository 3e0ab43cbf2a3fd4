// What callers are offered: FI_HMEM and its modes, the self-test's verdict, dma-bufs and NCCL's options.
#include <dlfcn.h>
#include <unistd.h>

#include "test/gpu/gpu_ranks.h"

namespace pinion::test {
namespace {

using enum Place;

constexpr int basic_modes = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

Owned<fi_info> answer_to(const fi_info* hints) {
  fi_info* found = nullptr;
  fi_getinfo(api_version, nullptr, nullptr, 0, hints, &found);
  return Owned<fi_info>(found);
}

Owned<fi_info> answer_to(uint64_t caps, int mr_mode, uint64_t mode = 0) {
  const Owned<fi_info> hints = make_hints({.caps = caps});
  hints->domain_attr->mr_mode = mr_mode;
  hints->mode = mode;
  return answer_to(hints.get());
}

int set_switch(fid_ep* ep, int option, bool value) {
  return fi_setopt(&ep->fid, FI_OPT_ENDPOINT, option, &value, sizeof value);
}

// As `struct fi_mr_dmabuf` of API 1.20.
int register_dmabuf(fid_domain* domain, const Allocation& memory, size_t offset, fi_hmem_iface iface,
                    Owned<fid_mr>& region) {
  struct {
    int fd;
    uint64_t offset;
    size_t length;
    void* base;
  } part{-1, offset, memory.size - offset, memory.data()};
  check(driver().handle_for_range(&part.fd, cuda::pointer_to(memory.data()), memory.size,
                                  cuda::dma_buf_handle, 0));
  const fi_mr_attr attributes{.mr_iov = reinterpret_cast<const iovec*>(&part),
                              .iov_count = 1,
                              .access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | remote_rights,
                              .iface = iface};
  fid_mr* opened = nullptr;
  const int result = fi_mr_regattr(domain, &attributes, uint64_t{1} << 40, &opened);
  close(part.fd);
  region.reset(opened);
  return result;
}

// Messages, a write, a read and an atomic between the ranks' regions, which start at `start`.
void exercise(Rank& r, const Allocation& memory, size_t start, fid_mr* region) {
  uint8_t* data = memory.data() + start;
  void* descriptor = fi_mr_desc(region);
  const Target peer = r.exchange(Target{reinterpret_cast<uintptr_t>(data), fi_mr_key(region)})[r.other];
  uint64_t seed = 0;
  const auto step = [&](size_t size, int source, const std::function<ssize_t()>& call, bool both_call) {
    ++seed;
    memory.put(r.rank == source ? pattern(size, seed) : Bytes(size), start);
    Process::barrier();
    if (both_call || r.rank == 0) r.post(call), r.complete(&r);
    Process::barrier();
    EXPECT_TRUE(holds(std::span<const uint8_t>(memory.get()).subspan(start, size), seed)) << "step " << seed;
  };
  for (const size_t size : {size_t{8}, memory.size - start}) {
    step(
        size, 0,
        [&] {
          return r.rank == 0 ? fi_send(r.ep, data, size, descriptor, 1, &r)
                             : fi_recv(r.ep, data, size, descriptor, 0, &r);
        },
        true);
    step(
        size, 0, [&] { return fi_write(r.ep, data, size, descriptor, 1, peer.address, peer.key, &r); },
        false);
    step(
        size, 1, [&] { return fi_read(r.ep, data, size, descriptor, 1, peer.address, peer.key, &r); }, false);
  }
  step(
      8, 0,
      [&] { return fi_atomic(r.ep, data, 1, descriptor, 1, peer.address, peer.key, FI_UINT64, FI_SUM, &r); },
      false);
}

TEST(GpuOffer, WithoutADriverThereIsNoHmem) {
  run_ranks({.job = {.ranks = 1}}, [](Rank& r) {
    if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) GTEST_SKIP() << "this machine has a driver";
    EXPECT_FALSE(answer_to(FI_MSG | FI_HMEM, basic_modes | FI_MR_HMEM));
    EXPECT_EQ(answer_to(nullptr)->caps & FI_HMEM, 0);
    EXPECT_EQ(set_switch(r.ep, cuda_api_permitted, false), -FI_EINVAL);
  });
}

TEST(GpuOffer, DescriptorsAreRequiredOfAllWhoOfferThemButMpich) {
  run_processes({.ranks = 1}, [](Process& /*process*/) {
    driver();
    const auto modes = [](uint64_t caps, int offered, uint64_t mode = 0) {
      const Owned<fi_info> info = answer_to(caps, offered, mode);
      EXPECT_EQ(info->caps & info->tx_attr->caps & info->rx_attr->caps & FI_HMEM, caps & FI_HMEM);
      return info->domain_attr->mr_mode;
    };
    EXPECT_EQ(modes(FI_TAGGED | FI_HMEM, FI_MR_HMEM | FI_MR_ALLOCATED, FI_CONTEXT), FI_MR_HMEM);
    EXPECT_EQ(modes(FI_RMA | FI_HMEM, basic_modes | FI_MR_HMEM | FI_MR_LOCAL), basic_modes | FI_MR_HMEM);
    EXPECT_EQ(modes(FI_RMA | FI_HMEM, basic_modes), basic_modes);
    EXPECT_EQ(modes(FI_RMA, basic_modes | FI_MR_HMEM), basic_modes);
    EXPECT_EQ(modes(FI_RMA | FI_HMEM, FI_MR_HMEM, FI_CONTEXT | FI_ASYNC_IOV | FI_RX_CQ_DATA), 0);
    EXPECT_EQ(answer_to(nullptr)->caps & FI_HMEM, FI_HMEM);
    EXPECT_EQ(answer_to(nullptr)->domain_attr->mr_mode & FI_MR_HMEM, 0);
    setenv("FI_PINION_GPU", "no", 1);
    EXPECT_FALSE(answer_to(FI_MSG | FI_HMEM, basic_modes));
  });
}

TEST(GpuOffer, CudaMayBeInitialisedLateAndPinionNeverDoesIt) {
  RankJob setup = GpuJob{.descriptors = false}.ranks();
  setup.prepare = [](Process& /*process*/) { driver(); };
  run_ranks(setup, [](Rank& r) {
    expect_messages_flow(r, r.other);
    int count = 0;
    EXPECT_EQ(driver().device_count(&count), cuda::not_initialized);
    use_gpu();
    const Buffer buffer(r, ordinary, 100 * kib);
    buffer.fill(r.rank);
    r.rank == 0 ? buffer.send(1) : void(buffer.receive(0));
    EXPECT_TRUE(holds(buffer.get(), 0));
  });
}

TEST(GpuOffer, TheSelfTestChoosesThePath) {
  NEEDS_FAKE_DRIVER();
  NEEDS_ADAPTER();
  run_on_gpus([](Rank& r) {
    struct Case {
      Adapter adapter;
      const char *path, *reason;
    };
    for (const Case& one : {Case{Adapter::peer_memory, "peer_memory", "dmabuf: the adapter cannot register"},
                            Case{Adapter::as_it_is, "staged", "peer memory: the adapter cannot register"},
                            Case{Adapter::misrouting, "staged", "the adapter read wrong bytes"}}) {
      pretend_adapter(one.adapter);
      Endpoint endpoint(GpuJob{}.ranks().options);
      endpoint.insert(r.exchange(endpoint.name())[r.other]);
      const Buffer buffer(endpoint, ordinary, 50 * kib);
      const fi_pinion_gpu_path path = gpu_path(endpoint, buffer.data());
      EXPECT_STREQ(path.between_nodes, one.path);
      EXPECT_TRUE(contains(path.reason, one.reason)) << path.reason;
      buffer.fill(r.rank);
      r.rank == 0 ? buffer.send(0) : void(buffer.receive(0));
      EXPECT_TRUE(holds(buffer.get(), 0));
      Process::barrier();
    }
  });
}

TEST(GpuOffer, ACudaDmabufWorksWithOrWithoutAnAdapter) {
  NEEDS_FAKE_DRIVER();
  run_on_gpus([](Rank& r) {
    const Allocation memory(ordinary, 64 * kib);
    Owned<fid_mr> region;
    must(register_dmabuf(r.domain, memory, 4096 + 8, FI_HMEM_CUDA, region));
    exercise(r, memory, 4096 + 8, region.get());
  });
}

TEST(GpuOffer, AnotherMakersDmabufIsReachedOnlyByTheAdapter) {
  NEEDS_FAKE_DRIVER();
  GpuJob setup{
      .job = {.must_warn = {over_verbs() ? "outside the region" : "only an RDMA adapter may reach"}}};
  run_on_gpus(setup, [](Rank& r) {
    r.connect_all();
    const Allocation memory(ordinary, 64 * kib);
    unsigned yes = 1;
    check(driver().pointer_set_attribute(&yes, cuda::PointerAttribute::sync_memops,
                                         cuda::pointer_to(memory.data())));
    Owned<fid_mr> region;
    ASSERT_EQ(register_dmabuf(r.domain, memory, 4096, FI_HMEM_ZE, region), over_verbs() ? 0 : -FI_EOPNOTSUPP);
    if (!over_verbs()) return;
    exercise(r, memory, 4096, region.get());
    EXPECT_EQ(fi_send(r.ep, memory.data(), 8, fi_mr_desc(region.get()), r.other, &r), -FI_EINVAL);
  });
}

TEST(GpuOffer, ARegionMayBeRoundedUpToWholePages) {
  NEEDS_FAKE_DRIVER();
  run_on_gpus({.job = {.must_warn = {"run past the end"}}}, [](Rank& r) {
    const Allocation memory(ordinary, 60 * kib + 512);
    Owned<fid_mr> region;
    EXPECT_EQ(register_cuda(r.domain, memory.data(), 128 * kib, remote_rights, region), -FI_EFAULT);
    must(register_cuda(r.domain, memory.data(), 64 * kib,
                       FI_SEND | FI_RECV | FI_READ | FI_WRITE | remote_rights, region));
    exercise(r, memory, 0, region.get());
  });
}

TEST(GpuOffer, NcclsOptionsAreRefusedUnlessTheyCanBeMet) {
  NEEDS_FAKE_DRIVER();
  run_on_gpus({.adapter = Adapter::as_it_is, .job = {.ranks = 1}}, [](Rank& r) {
    fid_ep* opened = nullptr;
    must(fi_endpoint(r.domain, r.info, &opened, nullptr));
    const Owned<fid_ep> ep(opened);
    EXPECT_EQ(set_switch(opened, cuda_api_permitted, true), 0);
    EXPECT_EQ(set_switch(opened, cuda_api_permitted, false), -FI_EOPNOTSUPP);
    EXPECT_EQ(set_switch(opened, shared_memory_permitted, false), over_verbs() ? 0 : -FI_EOPNOTSUPP);
    EXPECT_EQ(set_switch(r.ep, shared_memory_permitted, false), -FI_EOPBADSTATE);
    bool permitted = false;
    size_t length = sizeof permitted;
    must(fi_getopt(&opened->fid, FI_OPT_ENDPOINT, cuda_api_permitted, &permitted, &length));
    EXPECT_TRUE(permitted);
  });
}

TEST(GpuOffer, UnderNcclsOptionsTheDataPathUsesOnlyTheAdapter) {
  NEEDS_FAKE_DRIVER();
  NEEDS_ADAPTER();
  RankJob setup = GpuJob{.job = {.settings = {{"FI_PINION_LINK", "auto"}}}}.ranks();
  setup.options.before_enable = [](fid_ep* ep) {
    must(set_switch(ep, shared_memory_permitted, false));
    must(set_switch(ep, cuda_api_permitted, false));
    setenv("FI_PINION_LINK", "verbs", 1);  // the link on which the harness expects all traffic
  };
  run_ranks(setup, [](Rank& r) {
    const Buffer buffer(r, ordinary, 64 * kib, remote_rights);
    // The test's own copies are the only calls: two for each step.
    const uint64_t calls = fake().calls;
    exercise(r, buffer, 0, buffer.region.get());
    EXPECT_EQ(fake().calls - calls, 2 * 7);
    Bytes flushed(4);
    EXPECT_EQ(r.read(r.rank, flushed, buffer.target()), 0);
    EXPECT_EQ(fake().calls - calls, 2 * 7);
    EXPECT_TRUE(holds(flushed, 7));
  });
}

}  // namespace
}  // namespace pinion::test
