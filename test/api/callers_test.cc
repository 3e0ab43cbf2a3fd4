// What well-known programs ask of fi_getinfo and do while they start, each followed by a transfer.
#include "api/objects.h"
#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr int basic = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
constexpr int old_basic = 1;
constexpr uint64_t anywhere = FI_LOCAL_COMM | FI_REMOTE_COMM;
constexpr uint64_t chapel_order = FI_ORDER_SAS | FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW;

struct Caller {
  const char* name;
  uint32_t version;
  uint64_t caps;
  int mr_mode;
  uint64_t order = 0;
  uint64_t op_flags = 0;
  fi_progress progress = FI_PROGRESS_UNSPEC;
  fi_ep_type type = FI_EP_RDM;
  bool whole_space = false;
};

constexpr Caller callers[] = {
    {"aws-ofi-nccl", FI_VERSION(1, 6), FI_TAGGED | FI_MSG | anywhere, basic | FI_MR_LOCAL | FI_MR_ENDPOINT,
     FI_ORDER_SAS},
    {"NIXL", api_version, FI_MSG | FI_RMA | anywhere, basic | FI_MR_LOCAL | FI_MR_HMEM},
    {"Mercury", FI_VERSION(1, 13),
     FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_SOURCE_ERR,
     basic | FI_MR_LOCAL | FI_MR_ENDPOINT, 0, FI_INJECT_COMPLETE, FI_PROGRESS_MANUAL},
    {"OpenSHMEM, basic", FI_VERSION(1, 5), FI_RMA | FI_ATOMIC, basic, 0, FI_DELIVERY_COMPLETE,
     FI_PROGRESS_AUTO},
    {"OpenSHMEM", FI_VERSION(1, 5), FI_RMA | FI_ATOMIC | FI_RMA_EVENT, 0, 0, FI_DELIVERY_COMPLETE,
     FI_PROGRESS_AUTO},
    {"GASNet-EX", FI_VERSION(1, 9), FI_RMA | FI_MSG | FI_MULTI_RECV, basic | FI_MR_ENDPOINT, 0,
     FI_DELIVERY_COMPLETE},
    {"Chapel", api_version, FI_MSG | FI_MULTI_RECV | FI_RMA | anywhere, basic | FI_MR_LOCAL, chapel_order,
     FI_COMPLETION},
    {.name = "Chapel, with no fixed heap",
     .version = api_version,
     .caps = FI_MSG | FI_MULTI_RECV | FI_RMA | FI_ATOMIC | FI_FENCE | anywhere,
     .mr_mode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_LOCAL | FI_MR_ENDPOINT,
     .order = FI_ORDER_SAS | FI_ORDER_ATOMIC_WAW,
     .whole_space = true},
    {"oneCCL", FI_VERSION(1, 10), FI_TAGGED, 0, 0, 0, FI_PROGRESS_MANUAL},
    {"ADIOS2", FI_VERSION(1, 5), FI_MSG | FI_RMA, old_basic},
    {"LCI", FI_VERSION(1, 6), FI_MSG | FI_RMA, basic | FI_MR_LOCAL | FI_MR_ENDPOINT, 0, 0,
     FI_PROGRESS_MANUAL},
    {"librpmem", FI_VERSION(1, 4), FI_MSG | FI_RMA, old_basic, FI_ORDER_RAW | FI_ORDER_SAW, 0,
     FI_PROGRESS_UNSPEC, FI_EP_MSG},
    {"EVPath", FI_VERSION(1, 2), FI_MSG | FI_RMA, old_basic, 0, FI_COMPLETION, FI_PROGRESS_AUTO, FI_EP_MSG},
    {"Open MPI's btl", FI_VERSION(1, 9), FI_RMA | FI_ATOMIC, basic | FI_MR_ENDPOINT, 0, FI_DELIVERY_COMPLETE},
    {.name = "MPICH",
     .version = api_version,
     .caps = FI_MSG | FI_MULTI_RECV | FI_TAGGED | FI_DIRECTED_RECV | FI_RMA | FI_ATOMIC,
     .mr_mode = FI_MR_ENDPOINT,
     .order = FI_ORDER_SAS | FI_ORDER_ATOMIC_RAW,
     .op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE,
     .whole_space = true}};

Owned<fi_info> answer_to(const Caller& caller) {
  const Owned<fi_info> hints = make_hints({.caps = caller.caps});
  hints->ep_attr->type = caller.type;
  hints->tx_attr->msg_order = caller.order;
  hints->tx_attr->op_flags = caller.op_flags;
  hints->domain_attr->mr_mode = caller.mr_mode;
  hints->domain_attr->mr_key_size = 1;
  hints->domain_attr->data_progress = caller.progress;
  fi_info* info = nullptr;
  must(fi_getinfo(caller.version, nullptr, nullptr, 0, hints.get(), &info));
  return Owned<fi_info>(info);
}

TEST(Callers, EachGetsAnAnswerThatItCanUse) {
  alone([] {
    for (const Caller& caller : callers) {
      SCOPED_TRACE(caller.name);
      const auto home = std::make_shared<Domain>();
      home->info = answer_to(caller);
      const int mode = home->info->domain_attr->mr_mode;
      EXPECT_EQ(home->info->caps & caller.caps, caller.caps);
      EXPECT_EQ(home->info->tx_attr->msg_order & caller.order, caller.order);
      EXPECT_EQ(mode & ~(caller.whole_space ? 0 : caller.mr_mode), 0);
      if ((caller.caps & FI_RMA) == 0 || caller.type != FI_EP_RDM) continue;

      fid_domain* domain = nullptr;
      must(fi_domain(home->fabric.get(), home->info.get(), &domain, nullptr));
      home->domain.reset(domain);
      Endpoint e({}, home);
      Bytes window(8);
      const Region region(domain, caller.whole_space ? nullptr : window.data(),
                          caller.whole_space ? SIZE_MAX : 8);
      const bool by_address = mode != 0 || caller.whole_space;
      const Target at{by_address ? reinterpret_cast<uintptr_t>(window.data()) : 0, region.target.key};
      EXPECT_EQ(e.write(e.insert(e.name()), pattern(8, 1), at), 0);
      EXPECT_TRUE(holds(window, 1));
    }
  });
}

// As Sandia OpenSHMEM binds them.
TEST(Callers, CountersBoundAfterEnablingCountAndDriveTheEndpoint) {
  run_ranks([](Rank& r) {
    Bytes window(8);
    const Region region(r.domain, window);
    const Target at = r.exchange(region.target)[r.other];
    EXPECT_EQ(r.write(r.other, Bytes(8), at), 0);
    expect_messages_flow(r, r.other);
    const auto writes = opened(fi_cntr_open, r.home->domain, {.wait_obj = FI_WAIT_UNSPEC});
    const auto arrivals = opened(fi_cntr_open, r.home->domain, {.wait_obj = FI_WAIT_UNSPEC});
    must(fi_ep_bind(r.ep, &writes->fid, FI_WRITE));
    must(fi_ep_bind(r.ep, &arrivals->fid, FI_REMOTE_WRITE));
    EXPECT_EQ(fi_ep_bind(r.ep, &arrivals->fid, FI_WRITE), -FI_EINVAL);
    EXPECT_EQ(fi_close(&writes->fid), -FI_EBUSY);
    r.barrier();
    r.post([&] { return fi_inject_write(r.ep, "x", 1, r.other, at.address, at.key); });
    for (fid_cntr* counter : {writes.get(), arrivals.get()}) {
      EXPECT_EQ(fi_cntr_wait(counter, 1, 30'000), 0);
      EXPECT_EQ(fi_cntr_read(counter), 1);
    }
    EXPECT_EQ(value_of(window[0]), 'x');
    r.barrier();
    r.drop();
  });
}

}  // namespace
}  // namespace pinion::test
