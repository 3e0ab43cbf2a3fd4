// The fake librdmacm, for callers that move their queue pairs through their states themselves.
#include <endian.h>

#include <algorithm>
#include <cstring>

#include "test/sim/fake/handshake.h"

namespace pinion::sim {
namespace {

using State = CmId::State;
using Type = CmMessage::Type;

constexpr uint16_t first_ephemeral_port = 32768, last_ephemeral_port = 60999;

Address address_in(const sockaddr* address) {
  return Address::from_sockaddr(address, sizeof(sockaddr_in6)).value_or(Address{});
}

int result_of(int error) { return error == 0 ? 0 : minus_one_with(error); }

bool is_usable(const Nic& nic) { return nic.has_address && !nic.removed; }

// Calls on such an identifier fail, and their caller could not have known.
bool is_orphan(const CmId& id) { return id.process->dead() || (id.nic != nullptr && id.nic->removed); }

Address source_for(const Node& node, const Address& far) {
  for (const Nic& nic : node.nics) {
    if (is_usable(nic) && nic.subnet.contains(far)) return nic.ip;
  }
  return node.ip;
}

int bind_to(CmId& id, Address address) {
  Node& node = id.process->node;
  if (id.holds_port || id.state != State::idle) return misuse(EINVAL, "rdma_bind_addr: bound already");
  if (address.family == AF_UNSPEC) return EAFNOSUPPORT;
  const auto has_it = [&](const Nic& nic) {
    return is_usable(nic) && (address.same_ip(nic.ip) || address.same_ip(nic.link_local()));
  };
  if (!address.is_wildcard() && std::ranges::none_of(node.nics, has_it)) return EADDRNOTAVAIL;
  if (address.port == 0) {
    if (node.ports.size() > last_ephemeral_port - first_ephemeral_port) return EADDRNOTAVAIL;
    do {
      address.port = static_cast<uint16_t>(world().random.between(first_ephemeral_port, last_ephemeral_port));
    } while (node.ports.contains(address.port));
  }
  for (auto [entry, end] = node.ports.equal_range(address.port); entry != end; ++entry) {
    const Address& taken = entry->second->local;
    if (address.is_wildcard() || taken.is_wildcard() || taken.same_ip(address)) return EADDRINUSE;
  }
  node.ports.emplace(address.port, &id);
  id.holds_port = true;
  id.set_addresses(address, {});
  return 0;
}

// The retry count is the requester's for both sides, and each side's RNR count is for the other.
int attributes_for(const CmId& id, ibv_qp_attr& attributes, int& mask) {
  const ibv_qp_state wanted = attributes.qp_state;
  const rdma_conn_param& own = id.own_offer.parameters;
  const rdma_conn_param& far = id.remote_offer.parameters;
  const uint8_t responder_depth = id.is_passive ? own.responder_resources : far.initiator_depth;
  if (is_orphan(id)) return EINVAL;
  attributes = {.qp_state = wanted};
  if (wanted == IBV_QPS_INIT) {
    attributes.port_num = 1;
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (far.initiator_depth != 0) attributes.qp_access_flags |= IBV_ACCESS_REMOTE_READ;
    mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    return 0;
  }
  if (id.state < State::request_received || id.state > State::established) return EINVAL;
  if (wanted == IBV_QPS_RTR) {
    const int gid_index = id.local.is_link_local() ? link_local_gid_index : routable_gid_index;
    attributes.ah_attr = {
        .grh = {.dgid = gid_of(id.remote), .sgid_index = static_cast<uint8_t>(gid_index), .hop_limit = 64},
        .is_global = 1,
        .port_num = 1};
    attributes.path_mtu = IBV_MTU_1024;
    attributes.dest_qp_num = far.qp_num;
    attributes.rq_psn = id.remote_offer.psn;
    attributes.max_dest_rd_atomic = responder_depth;
    mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    return 0;
  }
  if (wanted != IBV_QPS_RTS) return EINVAL;
  attributes.sq_psn = id.own_offer.psn;
  attributes.timeout = id.ack_timeout;
  attributes.retry_cnt = std::min<uint8_t>(7, id.is_passive ? far.retry_count : own.retry_count);
  attributes.rnr_retry = std::min<uint8_t>(7, far.rnr_retry_count);
  attributes.max_rd_atomic = id.is_passive ? own.initiator_depth : far.responder_resources;
  mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
         IBV_QP_MAX_QP_RD_ATOMIC;
  return 0;
}

int set_data(Offer& offer, const void* data, size_t length, size_t room) {
  if (length > room) return misuse(EINVAL, "too much private data for a connection message");
  offer.data.assign(room, std::byte{});
  std::copy_n(static_cast<const std::byte*>(data), length, offer.data.begin());
  return 0;
}

int make_offer(CmId& id, const rdma_conn_param& wanted, size_t room) {
  const auto max_depth = static_cast<uint8_t>(id.nic->profile.read_depth);
  const rdma_conn_param& far = id.remote_offer.parameters;
  rdma_conn_param& own = id.own_offer.parameters = wanted;
  if (own.initiator_depth == RDMA_MAX_INIT_DEPTH) {
    own.initiator_depth = id.is_passive ? std::min(max_depth, far.responder_resources) : max_depth;
  }
  if (own.responder_resources == RDMA_MAX_RESP_RES) {
    own.responder_resources = id.is_passive ? std::min(max_depth, far.initiator_depth) : max_depth;
  }
  if (own.initiator_depth > max_depth || own.responder_resources > max_depth) {
    return misuse(EINVAL, "a connection's read depth is above the device's");
  }
  return set_data(id.own_offer, wanted.private_data, wanted.private_data_len, room);
}

void finish_resolving(CmId& id, uint64_t delay_ns, State next, rdma_cm_event_type type, int status) {
  id.state = State::resolving;
  world().schedule(delay_ns, id, [&id, next, type, status] {
    if (id.state != State::resolving) return;
    id.state = next;
    id.report(type, status);
  });
}

// As ucma does, it takes the record on trust, and reports the route as resolved.
int take_path(CmId& id, std::span<const ibv_path_data> paths) {
  constexpr uint32_t wanted = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL;
  const auto found = std::ranges::find(paths, wanted, &ibv_path_data::flags);
  if (found == paths.end() || id.state != State::address_resolved) {
    return misuse(EINVAL, "rdma_set_option: no primary path, or no address for it");
  }
  if (!id.nic->profile.is_infiniband) {
    return misuse(EINVAL, "rdma_set_option: connections that share a RoCE path share one route");
  }
  const ibv_path_record& record = found->path;
  id.set_path();
  const ibv_sa_path_rec& known = id.path;
  if (!ip_of(record.dgid).same_ip(id.remote) || !ip_of(record.sgid).same_ip(id.local) ||
      record.pkey != known.pkey || (record.mtu & 0x3f) != known.mtu || (record.rate & 0x3f) != known.rate ||
      (record.packetlifetime & 0x3f) != known.packet_life_time || (record.reversible_numpath & 0x80) == 0) {
    return misuse(EINVAL, "rdma_set_option: the subnet manager never gave that path for these two ports");
  }
  id.path.dlid = record.dlid;
  id.state = State::route_resolved;
  id.report(RDMA_CM_EVENT_ROUTE_RESOLVED);
  return 0;
}

}  // namespace
}  // namespace pinion::sim

using namespace pinion;
using namespace pinion::sim;

rdma_event_channel* rdma_create_event_channel() {
  const Call call;
  auto& channel = create<EventChannel, rdma_event_channel>(call.process());
  channel.fd = channel.readiness.fd();
  return &channel;
}

void rdma_destroy_event_channel(rdma_event_channel* channel) {
  const Call call;
  if (as<EventChannel>(channel).users != 0) {
    return world().violation("rdma_destroy_event_channel: identifiers still use it");
  }
  world().release(channel);
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** id, void* context, rdma_port_space ps) {
  const Call call;
  if (ps != RDMA_PS_TCP) return minus_one_with(EPROTONOSUPPORT);
  *id = &create_cm_id(as<EventChannel>(channel), context);
  return 0;
}

int rdma_destroy_id(rdma_cm_id* id) {
  const Call call;
  auto& self = as<CmId>(id);
  if (self.unacknowledged_events != 0) {
    return minus_one_with(misuse(EBUSY, "rdma_destroy_id would wait for an event's ack"));
  }
  if (self.awaits_path) ++world().totals.abandoned_queries;
  self.destroy();
  return 0;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* addr) {
  const Call call;
  return result_of(bind_to(as<CmId>(id), address_in(addr)));
}

int rdma_listen(rdma_cm_id* id, int backlog) {
  const Call call;
  auto& self = as<CmId>(id);
  if (is_orphan(self)) return minus_one_with(EINVAL);
  if (!self.holds_port || self.state != State::idle)
    return result_of(misuse(EINVAL, "rdma_listen: not bound"));
  self.state = State::listening;
  const int max_backlog = self.process->node.nics.front().profile.max_backlog;
  self.free_backlog = backlog > 0 ? std::min(backlog, max_backlog) : max_backlog;
  return 0;
}

int rdma_resolve_addr(rdma_cm_id* id, sockaddr* src_addr, sockaddr* dst_addr, int timeout_ms) {
  const Call call;
  auto& self = as<CmId>(id);
  if (is_orphan(self)) return minus_one_with(EINVAL);
  if (self.state != State::idle) {
    return result_of(misuse(EINVAL, "rdma_resolve_addr: resolved already"));
  }
  const Address far = address_in(dst_addr);
  const Address routed = source_for(self.process->node, far);
  if (!self.holds_port) {
    if (const int error = bind_to(self, src_addr != nullptr ? address_in(src_addr) : routed)) {
      return minus_one_with(error);
    }
  }
  if (far.family != self.local.family) return minus_one_with(EINVAL);
  Address own = self.local.is_wildcard() ? routed : self.local;
  own.port = self.local.port;
  self.set_addresses(own, far);
  // A node that has just gone may still be in the neighbour table.
  const Nic* target = own.is_link_local() || !self.nic->has_route_to(far) ? nullptr : world().nic_at(far);
  if (target != nullptr &&
      ((self.nic->reaches(*target) && target->has_address) || world().random.chance(0.5))) {
    finish_resolving(self, world().latency(), State::address_resolved, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
  } else if (!own.is_link_local() && !self.nic->has_route_to(far) && world().random.chance(0.5)) {
    // Some kernels say so, and others ask on the link in vain.
    finish_resolving(self, world().latency(), State::idle, RDMA_CM_EVENT_ADDR_ERROR, -ENETUNREACH);
  } else {
    finish_resolving(self, timeout_ms * millisecond_ns, State::idle, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
  }
  return 0;
}

int rdma_resolve_route(rdma_cm_id* id, int timeout_ms) {
  const Call call;
  auto& self = as<CmId>(id);
  if (is_orphan(self)) return minus_one_with(EINVAL);
  if (self.state != State::address_resolved)
    return result_of(misuse(EINVAL, "rdma_resolve_route: no address"));
  World& all = world();
  const bool asks = self.nic->profile.is_infiniband;
  const uint64_t answer_ns = (asks ? 20 : 1) * all.latency();
  if (asks) ++all.totals.path_queries;
  const bool is_silent =
      asks && (!self.nic->carries() || all.random.chance(all.faults.silent_subnet_manager));
  if (is_silent || (asks && all.random.chance(all.faults.busy_subnet_manager))) {
    ++all.totals.route_errors;
    finish_resolving(self, is_silent ? timeout_ms * millisecond_ns : answer_ns, State::address_resolved,
                     RDMA_CM_EVENT_ROUTE_ERROR, is_silent ? -ETIMEDOUT : -EINVAL);
    return 0;
  }
  self.set_path();
  self.awaits_path = asks;
  finish_resolving(self, answer_ns, State::route_resolved, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
  return 0;
}

int rdma_set_option(rdma_cm_id* id, int level, int optname, void* optval, size_t optlen) {
  const Call call;
  auto& self = as<CmId>(id);
  if (is_orphan(self)) return minus_one_with(EINVAL);
  if (level == RDMA_OPTION_IB && optname == RDMA_OPTION_IB_PATH && optlen % sizeof(ibv_path_data) == 0) {
    return result_of(
        take_path(self, {static_cast<const ibv_path_data*>(optval), optlen / sizeof(ibv_path_data)}));
  }
  const bool one_byte = optname == RDMA_OPTION_ID_TOS || optname == RDMA_OPTION_ID_ACK_TIMEOUT;
  if (level != RDMA_OPTION_ID || optlen != (one_byte ? 1 : sizeof(int))) {
    return result_of(misuse(EINVAL, "rdma_set_option: wrong level or size"));
  }
  if (optname == RDMA_OPTION_ID_ACK_TIMEOUT) self.ack_timeout = *static_cast<const uint8_t*>(optval);
  return 0;
}

int rdma_init_qp_attr(rdma_cm_id* id, ibv_qp_attr* qp_attr, int* qp_attr_mask) {
  const Call call;
  return result_of(attributes_for(as<CmId>(id), *qp_attr, *qp_attr_mask));
}

int rdma_connect(rdma_cm_id* id, rdma_conn_param* conn_param) {
  const Call call;
  auto& self = as<CmId>(id);
  if (is_orphan(self)) return minus_one_with(EINVAL);
  if (self.state != State::route_resolved) return result_of(misuse(EINVAL, "rdma_connect: no route"));
  if (const int error = make_offer(self, *conn_param, request_data_bytes)) return minus_one_with(error);
  ++world().totals.connection_requests;
  self.send_until_answered(Type::request, State::request_sent);
  return 0;
}

int rdma_establish(rdma_cm_id* id) {
  const Call call;
  auto& self = as<CmId>(id);
  if (self.state != State::reply_received) return minus_one_with(EINVAL);
  self.state = State::established;
  self.send(Type::ready);
  return 0;
}

int rdma_accept(rdma_cm_id* id, rdma_conn_param* conn_param) {
  const Call call;
  auto& self = as<CmId>(id);
  // The requester may have given up meanwhile.
  if (self.state != State::request_received) return minus_one_with(EINVAL);
  if (const int error = make_offer(self, *conn_param, reply_data_bytes)) return minus_one_with(error);
  self.mark_queue_pair(true);
  self.send_until_answered(Type::reply, State::reply_sent);
  return 0;
}

int rdma_reject(rdma_cm_id* id, const void* private_data, uint8_t private_data_len) {
  const Call call;
  auto& self = as<CmId>(id);
  if (self.state != State::request_received && self.state != State::reply_received)
    return minus_one_with(EINVAL);
  if (const int error = set_data(self.own_offer, private_data, private_data_len, reject_data_bytes)) {
    return minus_one_with(error);
  }
  self.send(Type::reject, reject_by_consumer);
  self.state = State::ended;
  // The kernel forgets the request, so one that is sent again is new.
  self.leave_listener();
  return 0;
}

// The kernel cancels the reply later, from a work queue, and only if the connection is still established.
int rdma_notify(rdma_cm_id* /*id*/, ibv_event_type /*event*/) {
  const Call call;
  return minus_one_with(misuse(EINVAL, "after rdma_notify, rdma_destroy_id may wait for a minute"));
}

int rdma_disconnect(rdma_cm_id* id) {
  const Call call;
  auto& self = as<CmId>(id);
  if (self.state == State::established) {
    self.send_until_answered(Type::disconnect, State::disconnect_sent);
  } else if (self.state == State::disconnect_received) {
    self.send(Type::disconnected);
    self.end_after_timewait();
  }
  return self.state < State::request_sent ? minus_one_with(EINVAL) : 0;
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** event) {
  const Call call;
  auto& self = as<EventChannel>(channel);
  // A control thread in a slow call has not yet come to its next event.
  if (self.events.empty() || (self.process->in_handler && self.process->blocked_until_ns > world().now())) {
    return self.readiness.nothing_to_read("rdma_get_cm_event");
  }
  const std::shared_ptr<CmEvent> next = std::move(self.events.front());
  self.events.pop_front();
  self.readiness.set(!self.events.empty());
  ++next->counted_on->unacknowledged_events;
  if (next->event == RDMA_CM_EVENT_CONNECT_REQUEST) ++next->counted_on->free_backlog;
  if (next->event == RDMA_CM_EVENT_ROUTE_RESOLVED) next->counted_on->awaits_path = false;
  *event = next.get();
  world().adopt(*event, next, *self.process, CmEvent::name);
  return 0;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  const Call call;
  --as<CmEvent>(event).counted_on->unacknowledged_events;
  world().release(event);
  return 0;
}

const char* rdma_event_str(rdma_cm_event_type event) {
  switch (event) {
    case RDMA_CM_EVENT_ADDR_ERROR:
      return "RDMA_CM_EVENT_ADDR_ERROR";
    case RDMA_CM_EVENT_ROUTE_ERROR:
      return "RDMA_CM_EVENT_ROUTE_ERROR";
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return "RDMA_CM_EVENT_DEVICE_REMOVAL";
    case RDMA_CM_EVENT_UNREACHABLE:
      return "RDMA_CM_EVENT_UNREACHABLE";
    case RDMA_CM_EVENT_REJECTED:
      return "RDMA_CM_EVENT_REJECTED";
    default:
      return "another rdma_cm event";
  }
}
