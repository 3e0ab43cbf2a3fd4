// The fake must punish what adapters punish, or the simulations that rest on it prove nothing.
#include "test/sim/fake_pair.h"

namespace pinion::sim {
namespace {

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
  b->mr = ibv_reg_mr(b->pd, b->memory.data(), 8, all_access);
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
