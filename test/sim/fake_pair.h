// Two processes that call the fake libraries directly, for the tests of the fake itself.
#pragma once

#include <fcntl.h>
#include <gtest/gtest.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstring>
#include <optional>

#include "test/sim/fake/world.h"

namespace pinion::sim {

inline constexpr int all_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
inline constexpr uint32_t queue_depth = 8;
inline constexpr uint64_t ample_ns = 10 * millisecond_ns;

struct Event {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
};

// One process, with one of everything.
struct Side {
  Side(Node& node, size_t rail, int cq_entries) : process(world().spawn(node)), nic(node.nics[rail]) {
    const RunAs scope(process);
    ibv_device** devices = ibv_get_device_list(nullptr);
    context = ibv_open_device(devices[rail]);
    ibv_free_device_list(devices);
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    pd = ibv_alloc_pd(context);
    cq = ibv_create_cq(context, cq_entries, nullptr, nullptr, 0);
    ibv_srq_init_attr shared{.attr = {.max_wr = queue_depth, .max_sge = 1}};
    srq = ibv_create_srq(pd, &shared);
    ibv_qp_init_attr wanted{
        .send_cq = cq,
        .recv_cq = cq,
        .srq = srq,
        .cap = {queue_depth, queue_depth, 1, 1, std::min(nic.profile.max_inline_bytes, 64U)},
        .qp_type = IBV_QPT_RC};
    qp = ibv_create_qp(pd, &wanted);
    mr = ibv_reg_mr(pd, memory.data(), memory.size(), all_access);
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
                        .send_flags = flags,
                        .imm_data = 77};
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
  Nic& nic;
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
    a.emplace(cluster.add_node(profile), 0, cq_entries);
    b.emplace(cluster.add_node(profile), 0, cq_entries);
  }

  Event await_event(const Side& side) {
    for (int i = 0; i < 100'000; ++i) {
      if (const auto event = side.next_event()) return *event;
      cluster.advance(millisecond_ns);
    }
    return {RDMA_CM_EVENT_MULTICAST_ERROR};
  }

  static int bind(rdma_cm_id* id, Address name, uint16_t port) {
    name.port = port;
    sockaddr_storage address = name.to_sockaddr();
    return rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&address)) == 0 ? 0 : errno;
  }

  // From the first side, with a new identifier.
  Event resolve(Address name, uint16_t port = 7000) {
    name.port = port;
    sockaddr_storage source = a->nic.ip.to_sockaddr();
    sockaddr_storage target = name.to_sockaddr();
    rdma_create_id(a->channel, &a->id, nullptr, RDMA_PS_TCP);
    EXPECT_EQ(rdma_resolve_addr(a->id, reinterpret_cast<sockaddr*>(&source),
                                reinterpret_cast<sockaddr*>(&target), 1000),
              0);
    return await_event(*a);
  }

  void request(const Address& ip, uint16_t port = 7000) {
    ASSERT_EQ(resolve(ip, port).type, RDMA_CM_EVENT_ADDR_RESOLVED);
    ASSERT_EQ(rdma_resolve_route(a->id, 1000), 0);
    ASSERT_EQ(await_event(*a).type, RDMA_CM_EVENT_ROUTE_RESOLVED);
    rdma_conn_param offer = offer_of(*a);
    ASSERT_EQ(rdma_connect(a->id, &offer), 0);
  }

  void dial(bool listen = true) {
    if (listen) {
      ASSERT_EQ(bind(b->id, b->nic.ip, 7000), 0);
      ASSERT_EQ(rdma_listen(b->id, 0), 0);
    }
    request(b->nic.ip);
  }

  void connect(uint8_t read_depth = 1) {
    if (!a) open();
    dial();
    const Event asked = await_event(*b);
    ASSERT_EQ(asked.type, RDMA_CM_EVENT_CONNECT_REQUEST);
    b->id = asked.id;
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

}  // namespace pinion::sim
