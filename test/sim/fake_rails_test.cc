// The fake's several devices, their faults, their rates, and its subnet manager.
#include "test/sim/cluster.h"
#include "test/sim/fake_pair.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

using AsyncEvents = std::vector<ibv_event_type>;

AsyncEvents async_events(const Side& side) {
  AsyncEvents types;
  for (ibv_async_event event{}; ibv_get_async_event(side.context, &event) == 0; ibv_ack_async_event(&event)) {
    types.push_back(event.event_type);
  }
  return types;
}

class FakeRails : public Fake {
 protected:
  void open_rails(Wiring wiring, size_t own_rail, size_t far_rail) {
    a.emplace(cluster.add_node(mlx5_like, 2, wiring), own_rail, 64);
    b.emplace(cluster.add_node(mlx5_like, 2, wiring), far_rail, 64);
  }

  Statuses write_and_wait(uint64_t duration_ns) {
    a->post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, *b);
    cluster.advance(duration_ns);
    return a->poll();
  }
};

TEST_F(FakeRails, OnlyASharedSubnetOrARouterJoinsDifferentRails) {
  for (const Wiring wiring : {Wiring::shared, Wiring::routed}) {
    open_rails(wiring, 0, 1);
    connect();
    EXPECT_EQ(write_and_wait(ample_ns), Statuses{IBV_WC_SUCCESS});
  }
  open_rails(Wiring::separate, 1, 1);
  connect();
  EXPECT_EQ(write_and_wait(ample_ns), Statuses{IBV_WC_SUCCESS});
  EXPECT_EQ(resolve(b->process.node.ip).type, RDMA_CM_EVENT_ADDR_ERROR);
}

TEST_F(FakeRails, AKeyWorksOnItsOwnRailOnly) {
  open_rails(Wiring::shared, 0, 0);
  connect();
  const Side other(b->process.node, 1, 64);
  b->mr = ibv_reg_mr(other.pd, b->memory.data(), b->memory.size(), all_access);
  EXPECT_EQ(write_and_wait(ample_ns), Statuses{IBV_WC_REM_ACCESS_ERR});
}

TEST_F(FakeRails, OneChannelListensOnOnePortOfEachAddress) {
  open_rails(Wiring::shared, 0, 0);
  for (const Nic& nic : b->process.node.nics) {
    rdma_cm_id* listener = nullptr;
    rdma_create_id(b->channel, &listener, nullptr, RDMA_PS_TCP);
    ASSERT_EQ(bind(listener, nic.ip, 7000), 0);
    ASSERT_EQ(rdma_listen(listener, 0), 0);
    EXPECT_EQ(bind(b->id, nic.ip, 7000), EADDRINUSE);
    request(nic.ip);
    const Event event = await_event(*b);
    ASSERT_EQ(event.type, RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_EQ(ibv_get_device_name(event.id->verbs->device), nic.name);
    EXPECT_TRUE(Address::from_sockaddr(rdma_get_local_addr(event.id), sizeof(sockaddr_in))->same_ip(nic.ip));
  }
}

TEST_F(FakeRails, TheKernelRejectsPortZeroWhateverItsProcessesDo) {
  open();
  cluster.kill(b->process);
  request(b->nic.ip, 0);
  EXPECT_EQ(await_event(*a).status, 8);
}

TEST_F(FakeRails, ASendCarriesImmediateData) {
  connect();
  for (const unsigned flags : {0U, unsigned{IBV_SEND_INLINE}}) {
    b->post_receive();
    a->post(IBV_WR_SEND_WITH_IMM, flags, *b);
    cluster.advance(ample_ns);
    ibv_wc completion{};
    ASSERT_EQ(ibv_poll_cq(b->cq, 1, &completion), 1);
    EXPECT_EQ(completion.opcode, IBV_WC_RECV);
    EXPECT_EQ(completion.wc_flags, unsigned{IBV_WC_WITH_IMM});
    EXPECT_EQ(completion.imm_data, 77U);
  }
}

TEST_F(FakeRails, AShortLossOfCarrierIsRetriedUnlessTheQueuePairHangs) {
  connect();
  for (const double hang : {0, 1}) {
    cluster.faults.hang = hang;
    b->nic.lose_carrier();
    EXPECT_EQ(write_and_wait(second_ns), Statuses{});
    b->nic.restore_carrier();
    cluster.advance(1000 * second_ns);
    EXPECT_EQ(a->poll(), hang == 0 ? Statuses{IBV_WC_SUCCESS} : Statuses{});
  }
  ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
  ibv_modify_qp(a->qp, &error, IBV_QP_STATE);
  cluster.advance(ample_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_WR_FLUSH_ERR});
  EXPECT_EQ(async_events(*b), AsyncEvents{});
  b->nic.lose_carrier(true);
  b->nic.restore_carrier();
  EXPECT_EQ(async_events(*b), (AsyncEvents{IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE}));
}

TEST_F(FakeRails, NothingPassesWithoutAnAddress) {
  connect();
  a->nic.remove_address();
  rdma_cm_id* id = nullptr;
  rdma_create_id(a->channel, &id, nullptr, RDMA_PS_TCP);
  EXPECT_EQ(bind(id, a->nic.ip, 0), EADDRNOTAVAIL);
  EXPECT_EQ(write_and_wait(second_ns), Statuses{});
  a->nic.restore_address();
  EXPECT_EQ(bind(id, a->nic.ip, 0), 0);
  cluster.advance(10 * second_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_SUCCESS});
}

TEST_F(FakeRails, ARemovedDeviceKeepsItsCompletionsAndMayNeverFlush) {
  for (const bool flushes : {true, false}) {
    open();
    connect();
    a->post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, *b);
    cluster.advance(ample_ns);
    a->post(IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, *b);
    a->nic.remove({.flushes = flushes});
    EXPECT_EQ(await_event(*a).type, RDMA_CM_EVENT_DEVICE_REMOVAL);
    cluster.advance(100 * second_ns);
    EXPECT_EQ(a->poll(),
              (flushes ? Statuses{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR} : Statuses{IBV_WC_SUCCESS}));
    EXPECT_EQ(async_events(*a), AsyncEvents{IBV_EVENT_DEVICE_FATAL});
    EXPECT_EQ(errno, EIO);
    EXPECT_EQ(ibv_reg_mr(a->pd, a->memory.data(), 1, 0), nullptr);
    EXPECT_EQ(ibv_destroy_qp(a->qp), EIO);
  }
}

TEST_F(FakeRails, ADyingDeviceLosesWhatItHasAcknowledged) {
  connect();
  b->post_receive();
  b->nic.remove_after_next_acknowledgement();
  a->post(IBV_WR_SEND, IBV_SEND_SIGNALED, *b);
  cluster.advance(ample_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_SUCCESS});
  EXPECT_EQ(b->poll(), Statuses{IBV_WC_WR_FLUSH_ERR});
  EXPECT_EQ(b->nic.lost_acknowledged, 1U);
}

TEST_F(FakeRails, ALateWriteOutlivesItsQueuePairButNotTheResponders) {
  cluster.faults.late_request = 1;
  for (const bool responder_lives : {true, false}) {
    open();
    connect();
    a->nic.lose_carrier();
    a->memory[0] = 'x';
    write_and_wait(second_ns);
    ibv_destroy_qp(a->qp);
    ibv_qp_attr error{.qp_state = IBV_QPS_ERR};
    if (!responder_lives) ibv_modify_qp(b->qp, &error, IBV_QP_STATE);
    EXPECT_EQ(b->memory[0], 0);
    cluster.advance(10 * second_ns);
    EXPECT_EQ(b->memory[0], responder_lives ? 'x' : 0);
  }
}

TEST_F(FakeRails, ALateSendAndItsRetransmissionArriveOnce) {
  cluster.faults = {.late_request = 1, .lateness_ns = 100 * millisecond_ns};
  connect();
  b->post_receive();
  b->post_receive();
  a->nic.lose_carrier();
  a->post(IBV_WR_SEND, IBV_SEND_SIGNALED, *b);
  cluster.advance(second_ns);
  EXPECT_EQ(b->poll(), Statuses{IBV_WC_SUCCESS});
  a->nic.restore_carrier();
  cluster.advance(10 * second_ns);
  EXPECT_EQ(a->poll(), Statuses{IBV_WC_SUCCESS});
  EXPECT_EQ(b->poll(), Statuses{});
}

TEST_F(FakeRails, OnlyInfiniBandAsksASubnetManagerWhichMayBeBusy) {
  cluster.faults.busy_subnet_manager = 1;
  connect();
  EXPECT_EQ(cluster.totals.path_queries, 0U);
  open(infiniband);
  resolve(b->nic.ip);
  ASSERT_EQ(rdma_resolve_route(a->id, 1000), 0);
  const Event event = await_event(*a);
  EXPECT_EQ(event.type, RDMA_CM_EVENT_ROUTE_ERROR);
  EXPECT_EQ(event.status, -EINVAL);
  EXPECT_EQ(cluster.totals.path_queries, 1U);
}

TEST_F(FakeRails, AGivenPathNeedsNoQueryAndMayBeStale) {
  open(infiniband);
  connect();
  const ibv_sa_path_rec known = *a->id->route.path_rec;
  ibv_path_data data{.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
                     .path = {.dgid = known.dgid,
                              .sgid = known.sgid,
                              .dlid = known.dlid,
                              .slid = known.slid,
                              .reversible_numpath = 0x81,
                              .pkey = known.pkey,
                              .mtu = known.mtu,
                              .rate = known.rate,
                              .packetlifetime = known.packet_life_time}};
  for (const rdma_cm_event_type answer : {RDMA_CM_EVENT_REJECTED, RDMA_CM_EVENT_UNREACHABLE}) {
    resolve(b->nic.ip, 0);
    ASSERT_EQ(rdma_set_option(a->id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &data, sizeof data), 0);
    ASSERT_EQ(await_event(*a).type, RDMA_CM_EVENT_ROUTE_RESOLVED);
    rdma_conn_param offer = offer_of(*a);
    ASSERT_EQ(rdma_connect(a->id, &offer), 0);
    EXPECT_EQ(await_event(*a).type, answer);
    b->nic.lid += 100;
  }
  EXPECT_EQ(cluster.totals.path_queries, 1U);
}

TEST_F(FakeRails, AFullBacklogRejects) {
  open({.max_backlog = 1});
  dial();
  cluster.advance(ample_ns);
  request(b->nic.ip);
  const Event event = await_event(*a);
  EXPECT_EQ(event.type, RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(event.status, 28);
}

TEST_F(FakeRails, QueuePairsTakeTimeAndRunOut) {
  open({.max_queue_pairs = 2, .queue_pair_creation_ns = millisecond_ns});
  ibv_qp_init_attr wanted{.send_cq = a->cq, .recv_cq = a->cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  EXPECT_NE(ibv_create_qp(a->pd, &wanted), nullptr);
  EXPECT_EQ(ibv_create_qp(a->pd, &wanted), nullptr);
  EXPECT_EQ(errno, ENOMEM);
  cluster.advance(millisecond_ns);
  EXPECT_FALSE(a->process.runs());
  cluster.advance(millisecond_ns);
  EXPECT_TRUE(a->process.runs());
}

TEST_F(FakeRails, ReadsAndWritesTakeTheTimeOfTheSlowerPort) {
  constexpr uint32_t length = 1'000'000;
  std::vector<char> own(length), far(length);
  a.emplace(cluster.add_node({.gigabits = 100}), 0, 64);
  b.emplace(cluster.add_node({.gigabits = 40}), 0, 64);
  connect();
  ibv_sge piece{reinterpret_cast<uintptr_t>(own.data()), length,
                ibv_reg_mr(a->pd, own.data(), length, all_access)->lkey};
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    ibv_send_wr work{.sg_list = &piece, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
    work.wr.rdma = {reinterpret_cast<uintptr_t>(far.data()),
                    ibv_reg_mr(b->pd, far.data(), length, all_access)->rkey};
    ibv_send_wr* bad = nullptr;
    for (int i = 0; i < 5; ++i) ASSERT_EQ(ibv_post_send(a->qp, &work, &bad), 0);
    cluster.advance(999 * microsecond_ns);
    EXPECT_EQ(a->poll().size(), 4U);
    cluster.advance(20 * microsecond_ns);
    EXPECT_EQ(a->poll().size(), 1U);
  }
}

SCENARIO(RailCluster, ALargeMessageTakesLittleMoreThanItsTimeOnTheWire) {
  constexpr size_t length = 8 << 20;
  constexpr uint64_t wire_ns = length * 8 / 25;
  Seat& sender = cluster.add({.gigabits = 25});
  Seat& receiver = cluster.add({.gigabits = 25});
  uint64_t began_ns = 0;
  for (const size_t bytes : {size_t{100'000}, length}) {
    began_ns = cluster.world.now();
    cluster.ledger.receive(*receiver.rank, {.capacity = bytes});
    cluster.ledger.send(*sender.rank, receiver, {.length = bytes});
    ASSERT_TRUE(cluster.settle());
  }
  EXPECT_GT(cluster.world.now() - began_ns, wire_ns);
  EXPECT_LT(cluster.world.now() - began_ns, wire_ns + 50 * microsecond_ns);
}

SCENARIO(RailCluster, AnyRailCanBeTheHome) {
  Seat& sender = cluster.add(cluster.world.add_node(mlx5_like, 2, Wiring::separate), 1);
  Seat& receiver = cluster.add(cluster.world.add_node(mlx5_like, 2, Wiring::separate), 1);
  cluster.ledger.receive(*receiver.rank);
  cluster.ledger.send(*sender.rank, receiver);
  ASSERT_TRUE(cluster.settle());
  EXPECT_GT(sender.node.nics[1].bytes_sent, 0U);
}

}  // namespace
}  // namespace pinion::sim
