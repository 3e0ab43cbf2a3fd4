// The fake must punish what adapters punish, or the simulations that rest on it prove nothing.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstring>
#include <optional>

#include "test/sim/fake/world.h"

namespace pinion::sim {
namespace {

constexpr int all_rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
constexpr uint32_t queue_depth = 8;
constexpr uint64_t ample_ns = 10 * millisecond_ns;

struct Event {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
};

// One process, with one of everything.
struct Side {
  Side(World& world, const Profile& profile, int cq_entries) : process(world.spawn(world.add_node(profile))) {
    const RunAs scope(process);
    context = ibv_open_device(nullptr);
    pd = ibv_alloc_pd(context);
    cq = ibv_create_cq(context, cq_entries, nullptr, nullptr, 0);
    ibv_srq_init_attr shared{.attr = {.max_wr = queue_depth, .max_sge = 1}};
    srq = ibv_create_srq(pd, &shared);
    ibv_qp_init_attr wanted{.send_cq = cq,
                            .recv_cq = cq,
                            .srq = srq,
                            .cap = {queue_depth, queue_depth, 1, 1, std::min(profile.max_inline_bytes, 64U)},
                            .qp_type = IBV_QPT_RC};
    qp = ibv_create_qp(pd, &wanted);
    mr = ibv_reg_mr(pd, memory.data(), memory.size(), all_rights);
    channel = rdma_create_event_channel();
    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP);
  }

  std::optional<Event> next_event() const {
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(channel, &event) != 0) return std::nullopt;
    const Event copy{event->event, event->status, event->id};
    rdma_ack_cm_event(event);
    return copy;
  }

  void make_ready(uint8_t read_depth) const {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
      ibv_qp_attr attributes{.qp_state = state};
      int mask = 0;
      ASSERT_EQ(rdma_init_qp_attr(id, &attributes, &mask), 0);
      attributes.max_rd_atomic = read_depth;
      attributes.max_dest_rd_atomic = 1;
      ASSERT_EQ(ibv_modify_qp(qp, &attributes, mask), 0);
    }
  }

  int post(ibv_wr_opcode opcode, unsigned flags, const Side& target, uint32_t length = 8) {
    ibv_sge piece{reinterpret_cast<uintptr_t>(memory.data()), length, mr->lkey};
    ibv_send_wr request{.wr_id = ++posts,
                        .sg_list = &piece,
                        .num_sge = length != 0 ? 1 : 0,
                        .opcode = opcode,
                        .send_flags = flags};
    request.wr.rdma = {reinterpret_cast<uintptr_t>(target.memory.data()), target.mr->rkey};
    ibv_send_wr* bad = nullptr;
    return ibv_post_send(qp, &request, &bad);
  }

  void post_receive() {
    ibv_sge piece{reinterpret_cast<uintptr_t>(memory.data()), 64, mr->lkey};
    ibv_recv_wr request{.sg_list = &piece, .num_sge = 1};
    ibv_recv_wr* bad = nullptr;
    ASSERT_EQ(srq != nullptr ? ibv_post_srq_recv(srq, &request, &bad) : ibv_post_recv(qp, &request, &bad), 0);
  }

  [[nodiscard]] std::vector<ibv_wc_status> poll() const {
    std::vector<ibv_wc_status> statuses;
    for (ibv_wc completion{}; ibv_poll_cq(cq, 1, &completion) == 1;) statuses.push_back(completion.status);
    return statuses;
  }

  Process& process;
  std::array<char, 64> memory{};
  uint64_t posts = 0;
  ibv_context* context;
  ibv_pd* pd;
  ibv_cq* cq;
  ibv_srq* srq;
  ibv_qp* qp;
  ibv_mr* mr;
  rdma_event_channel* channel;
  rdma_cm_id* id = nullptr;
};

using Statuses = std::vector<ibv_wc_status>;

class Fake : public testing::Test {
 protected:
  void open(const Profile& profile = mlx5_like, int cq_entries = 64) {
    a.emplace(cluster, profile, cq_entries);
    b.emplace(cluster, profile, cq_entries);
  }

  Event await_event(const Side& side) {
    for (int i = 0; i < 100'000; ++i) {
      if (const auto event = side.next_event()) return *event;
      cluster.advance(millisecond_ns);
    }
    return {RDMA_CM_EVENT_DEVICE_REMOVAL};
  }

  void dial(bool listen = true) {
    Address name = b->process.node.ip;
    name.port = 7000;
    sockaddr_storage address = name.to_sockaddr();
    if (listen) {
      ASSERT_EQ(rdma_bind_addr(b->id, reinterpret_cast<sockaddr*>(&address)), 0);
      ASSERT_EQ(rdma_listen(b->id, 0), 0);
    }
    ASSERT_EQ(rdma_resolve_addr(a->id, nullptr, reinterpret_cast<sockaddr*>(&address), 1000), 0);
    ASSERT_EQ(await_event(*a).type, RDMA_CM_EVENT_ADDR_RESOLVED);
    ASSERT_EQ(rdma_resolve_route(a->id, 1000), 0);
    ASSERT_EQ(await_event(*a).type, RDMA_CM_EVENT_ROUTE_RESOLVED);
    rdma_conn_param offer = offer_of(*a);
    ASSERT_EQ(rdma_connect(a->id, &offer), 0);
  }

  void connect(uint8_t read_depth = 1) {
    if (!a) open();
    dial();
    const Event request = await_event(*b);
    ASSERT_EQ(request.type, RDMA_CM_EVENT_CONNECT_REQUEST);
    b->id = request.id;
    b->make_ready(1);
    rdma_conn_param offer = offer_of(*b);
    ASSERT_EQ(rdma_accept(b->id, &offer), 0);
    ASSERT_EQ(await_event(*a).type, RDMA_CM_EVENT_CONNECT_RESPONSE);
    a->make_ready(read_depth);
    ASSERT_EQ(rdma_establish(a->id), 0);
  }

  static rdma_conn_param offer_of(const Side& side) {
    return {.responder_resources = 1,
            .initiator_depth = 1,
            .retry_count = 7,
            .rnr_retry_count = 7,
            .qp_num = side.qp->qp_num};
  }

  void expect_violation(const char* text) {
    ASSERT_FALSE(cluster.violations().empty());
    EXPECT_NE(cluster.violations()[0].find(text), std::string::npos) << cluster.violations()[0];
    expects_violation = true;
  }

  // In how many of 200 rounds was a write still missing when the request after it had completed?
  int late_writes(uint32_t read_bytes) {
    int late = 0;
    for (int round = 1; round <= 200; ++round) {
      a->memory[0] = static_cast<char>(round);
      a->post(IBV_WR_RDMA_WRITE, IBV_SEND_INLINE, *b);
      a->post(IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, *b, read_bytes);
      while (a->poll().empty()) cluster.advance(100);
      if (b->memory[0] != static_cast<char>(round)) ++late;
    }
    return late;
  }

  void TearDown() override {
    if (!expects_violation) {
      EXPECT_EQ(cluster.violations(), std::vector<std::string>{});
    }
  }

  World cluster{1};
  std::optional<Side> a, b;
  bool expects_violation = false;
};

TEST_F(Fake, ReadsABufferAfterThePostUnlessItIsInline) {
  connect();
  for (const unsigned flags : {0U, unsigned{IBV_SEND_INLINE}}) {
    b->post_receive();
    a->memory[0] = 'p';
    ASSERT_EQ(a->post(IBV_WR_SEND, flags, *b), 0);
    a->memory[0] = 'l';
    cluster.advance(ample_ns);
    EXPECT_EQ(b->poll(), Statuses{IBV_WC_SUCCESS});
    EXPECT_EQ(b->memory[0], flags == 0 ? 'l' : 'p');
  }
}

TEST_F(Fake, OnlyAReadOfSomeBytesProvesThatAWriteWasPlaced) {
  connect();
  EXPECT_GT(late_writes(0), 0);
  EXPECT_EQ(late_writes(1), 0);
}

TEST_F(Fake, FreesSendSlotsOnlyWhenACompletionIsPolled) {
  connect();
  for (uint32_t i = 0; i < queue_depth; ++i) ASSERT_EQ(a->post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, *b), 0);
  cluster.advance(ample_ns);
  EXPECT_EQ(a->post(IBV_WR_RDMA_WRITE, 0, *b), ENOMEM);
  expect_violation("send queue is full");
  EXPECT_EQ(a->poll().size(), queue_depth);
  EXPECT_EQ(a->post(IBV_WR_RDMA_WRITE, 0, *b), 0);
}

TEST_F(Fake, ABadKeyBreaksBothQueuePairsAndFlushesUnsignalledRequests) {
  connect();
  b->mr->rkey ^= 1;
  a->memory[0] = 'x';
  a->post(IBV_WR_RDMA_WRITE, 0, *b);
  a->post(IBV_WR_SEND, 0, *b);
  cluster.advance(ample_ns);
  EXPECT_EQ(a->poll(), (Statuses{IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR}));
  EXPECT_EQ(b->memory[0], 0);
  ibv_async_event event{};
  for (const ibv_event_type expected : {IBV_EVENT_QP_ACCESS_ERR, IBV_EVENT_QP_LAST_WQE_REACHED}) {
    ASSERT_EQ(ibv_get_async_event(b->context, &event), 0);
    EXPECT_EQ(event.event_type, expected);
  }
  ibv_destroy_qp(b->qp);
  expect_violation("would wait");
}

TEST_F(Fake, ChecksTheRangeAndRightsOfAKey) {
  connect();
  b->mr = ibv_reg_mr(b->pd, b->memory.data(), 8, IBV_ACCESS_REMOTE_READ);
  a->post(IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, *b, 8);
  a->post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, *b, 8);
  cluster.advance(ample_ns);
  EXPECT_EQ(a->poll(), (Statuses{IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR}));
  open();
  connect();
  b->mr = ibv_reg_mr(b->pd, b->memory.data(), 8, all_rights);
  a->post(IBV_WR_RDMA_READ, 0, *b, 9);
  cluster.advance(ample_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_REM_ACCESS_ERR});
}

TEST_F(Fake, ReportsAnOverrunOfACompletionQueue) {
  open(mlx5_like, 2);
  connect();
  for (int i = 0; i < 3; ++i) a->post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, *b);
  cluster.advance(ample_ns);
  expect_violation("overran");
}

TEST_F(Fake, DropsUnpolledCompletionsWithTheirQueuePair) {
  connect();
  b->post_receive();
  a->post(IBV_WR_SEND, 0, *b);
  cluster.advance(ample_ns);
  ibv_destroy_qp(b->qp);
  EXPECT_EQ(b->poll(), Statuses{});
}

TEST_F(Fake, ReportsABufferThatIsDeregisteredInUse) {
  connect();
  a->post(IBV_WR_RDMA_WRITE, 0, *b);
  ibv_dereg_mr(a->mr);
  cluster.advance(ample_ns);
  expect_violation("deregistered");
}

TEST_F(Fake, ReportsARegistrationThatOutlivedItsPages) {
  connect();
  cluster.replace_pages(a->process, a->memory.data(), 1);
  a->post(IBV_WR_RDMA_WRITE, 0, *b);
  cluster.advance(ample_ns);
  expect_violation("stale");
}

TEST_F(Fake, WaitsOutTheLongDefaultRnrTimer) {
  open(no_srq);
  connect();
  EXPECT_EQ(b->srq, nullptr);
  a->post(IBV_WR_SEND, IBV_SEND_SIGNALED, *b);
  cluster.advance(ample_ns);
  b->post_receive();
  cluster.advance(600 * millisecond_ns);
  EXPECT_EQ(a->poll(), Statuses{});
  cluster.advance(100 * millisecond_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_SUCCESS});
}

TEST_F(Fake, ReportsReadsBeyondTheRespondersDepth) {
  connect(8);
  for (uint32_t i = 0; i < queue_depth; ++i) a->post(IBV_WR_RDMA_READ, 0, *b);
  cluster.advance(ample_ns);
  expect_violation("more reads");
}

TEST_F(Fake, RefusesARequestAboveTheLargestMessage) {
  open(frugal);
  connect();
  EXPECT_EQ(a->post(IBV_WR_RDMA_WRITE, 0, *b, frugal.max_message_bytes + 1), EINVAL);
  expect_violation("max_msg_sz");
}

TEST_F(Fake, LimitsKeysAndPinnedBytes) {
  open({.max_keys = 2, .max_pinned_bytes = 64 << 10});
  std::vector<char> bytes(64 << 10);
  EXPECT_EQ(ibv_reg_mr(a->pd, bytes.data(), bytes.size(), 0), nullptr);
  EXPECT_NE(ibv_reg_mr(a->pd, bytes.data(), 1, 0), nullptr);
  EXPECT_EQ(ibv_reg_mr(a->pd, bytes.data(), 1, 0), nullptr);
  EXPECT_EQ(errno, ENOMEM);
}

TEST_F(Fake, AnnouncesADeadProcessButNotALostNode) {
  connect();
  ASSERT_EQ(await_event(*b).type, RDMA_CM_EVENT_ESTABLISHED);
  cluster.kill(b->process);
  EXPECT_EQ(await_event(*a).type, RDMA_CM_EVENT_DISCONNECTED);

  open();
  connect();
  cluster.lose(b->process.node);
  a->post(IBV_WR_RDMA_WRITE, 0, *b);
  cluster.advance(10 * second_ns);
  EXPECT_EQ(a->poll(), Statuses{});
  cluster.advance(30 * second_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_RETRY_EXC_ERR});
  EXPECT_FALSE(a->next_event());
}

TEST_F(Fake, RejectsAConnectionToNobody) {
  open();
  dial(false);
  const Event event = await_event(*a);
  EXPECT_EQ(event.type, RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(event.status, 8);
}

TEST_F(Fake, RepeatsLostHandshakesAndThenGivesUp) {
  cluster.faults.handshake_loss = 0.5;
  for (int i = 0; i < 4; ++i) {
    open();
    connect();
  }
  EXPECT_GT(cluster.totals.lost_handshakes, 0U);
  cluster.faults.handshake_loss = 1;
  open();
  dial();
  EXPECT_EQ(await_event(*a).type, RDMA_CM_EVENT_UNREACHABLE);
}

TEST_F(Fake, LetsDataBeatTheEstablishedEvent) {
  connect();
  b->post_receive();
  a->post(IBV_WR_SEND, 0, *b);
  cluster.advance(ample_ns);
  EXPECT_EQ(cluster.totals.data_before_established, 1U);
}

TEST_F(Fake, ListsLeakedObjects) {
  open();
  EXPECT_NE(cluster.leaks().find("2 queue pair"), std::string::npos);
  EXPECT_EQ(ibv_dealloc_pd(a->pd), EBUSY);
  expect_violation("in use");
}

}  // namespace
}  // namespace pinion::sim
