#include "test/sim/fake/handshake.h"

#include <endian.h>

#include <algorithm>

namespace pinion::sim {
namespace {

using Type = CmMessage::Type;

// The kernel's constants: 4.096 us * 2^20, and 15 retries.
constexpr uint64_t response_timeout_ns = uint64_t{4096} << 20;
constexpr int max_tries = 16;

CmId* find_id(uint64_t serial) {
  const auto found = world().cm_ids.find(serial);
  return found == world().cm_ids.end() ? nullptr : found->second;
}

CmId* listener_at(const Node& node, const Address& name) {
  for (auto [entry, end] = node.ports.equal_range(name.port); entry != end; ++entry) {
    CmId& id = *entry->second;
    if (id.state == CmId::State::listening && (id.local.is_wildcard() || id.local.same_ip(name))) return &id;
  }
  return nullptr;
}

// Before the reply, the passive side is known only by the request that made it.
CmId* child_of(const Node& node, const Address& name, uint64_t requester) {
  const CmId* listener = listener_at(node, name);
  if (listener == nullptr) return nullptr;
  const auto child = listener->children.find(requester);
  return child == listener->children.end() ? nullptr : find_id(child->second);
}

void deliver(const CmMessage& message);

void post(CmMessage message, uint64_t delay_ns = 0) {
  const Nic* from = world().nic_at(message.source);
  if (from == nullptr || !from->carries() || !from->has_route_to(message.destination)) return;
  if (world().random.chance(world().faults.handshake_loss)) {
    ++world().totals.lost_handshakes;
    return;
  }
  // Slower than data, and in no particular order.
  world().schedule(delay_ns + 10 * world().latency(), [message = std::move(message)] { deliver(message); });
}

void answer_for_nobody(const CmMessage& message, Type type, int reason) {
  post({.type = type,
        .to = message.from,
        .source = message.destination,
        .destination = message.source,
        .offer = {.data = Bytes(reject_data_bytes)},
        .reason = reason});
}

void deliver(const CmMessage& message) {
  const Nic* nic = world().nic_at(message.destination);
  if (nic == nullptr || !nic->carries() || (message.lid != 0 && message.lid != nic->lid)) return;
  if (message.type == Type::request && !nic->has_address) return;
  CmId* id = message.to != 0 ? find_id(message.to) : child_of(nic->node, message.destination, message.from);
  if (id == nullptr && message.type == Type::request) id = listener_at(nic->node, message.destination);
  if (message.type == Type::request && nic->node.answers_arp_anywhere && nic != &nic->node.nics.front())
    id = nullptr;
  if (id != nullptr) {
    id->receive(message);
  } else if (message.type == Type::request) {
    answer_for_nobody(message, Type::reject, reject_no_listener);
  } else if (message.type == Type::disconnect) {
    answer_for_nobody(message, Type::disconnected, 0);
  }
}

}  // namespace

CmId& create_cm_id(EventChannel& channel, void* context) {
  auto& id = create<CmId, rdma_cm_id>(*channel.process);
  id.attach(channel);
  id.context = context;
  id.ps = RDMA_PS_TCP;
  id.qp_type = IBV_QPT_RC;
  id.own_offer.psn = static_cast<uint32_t>(world().random.next()) & psn_mask;
  world().cm_ids[id.serial] = &id;
  return id;
}

void CmId::attach(EventChannel& events) {
  channel = &events;
  ++events.users;
}

void CmId::set_addresses(const Address& own, const Address& far) {
  local = own;
  remote = far;
  route.addr.src_storage = own.to_sockaddr();
  route.addr.dst_storage = far.to_sockaddr();
  route.addr.addr.ibaddr = {.sgid = gid_of(own), .dgid = gid_of(far), .pkey = 0xffff};
  if (own.is_wildcard()) return;
  for (Nic& each : process->node.nics) {
    if (own.same_ip(each.ip) || own.same_ip(each.link_local())) nic = &each;
  }
  verbs = &cm_context_of(*process, *nic);
  port_num = 1;
}

void CmId::set_path() {
  const Nic* far = world().nic_at(remote);
  constexpr uint8_t exactly = 2;
  path = {.dgid = gid_of(remote),
          .sgid = gid_of(local),
          .dlid = htobe16(far != nullptr ? far->lid : 0),
          .slid = htobe16(nic->lid),
          .reversible = 1,
          .numb_path = 1,
          .pkey = 0xffff,
          .mtu_selector = exactly,
          .mtu = IBV_MTU_1024,
          .rate_selector = exactly,
          .rate = IBV_RATE_100_GBPS,
          .packet_life_time_selector = exactly,
          .packet_life_time = 18};
  // The kernel keeps RoCE's own fields in a union with the LIDs, and reports those bytes as LIDs.
  if (!nic->profile.is_infiniband) path.dlid = htobe16(0x0102);
  route.path_rec = &path;
  route.num_paths = 1;
}

// The kernel destroys its own half, so no call but rdma_destroy_id works any more.
void CmId::on_device_removal() {
  abandon();
  report(RDMA_CM_EVENT_DEVICE_REMOVAL);
}

void CmId::report(rdma_cm_event_type type, int status, const Offer* offer) {
  const auto report = std::make_shared<CmEvent>();
  static_cast<rdma_cm_event&>(*report) = {.id = this, .event = type, .status = status};
  report->counted_on = this;
  if (type == RDMA_CM_EVENT_CONNECT_REQUEST)
    report->listen_id = report->counted_on = find_id(listener_serial);
  if (offer != nullptr) {
    report->data = offer->data;
    rdma_conn_param& seen = report->param.conn = offer->parameters;
    std::swap(seen.initiator_depth, seen.responder_resources);
    seen.private_data = report->data.data();
    seen.private_data_len = static_cast<uint8_t>(report->data.size());
  }
  auto& events = as<EventChannel>(channel);
  events.events.push_back(report);
  events.readiness.set(true);
}

void CmId::send(Type type, int reason) {
  if (process->dead()) return;
  const uint16_t lid = nic != nullptr && nic->profile.is_infiniband ? be16toh(path.dlid) : 0;
  post({type, serial, remote_serial, local, remote, own_offer, reason, lid},
       std::max(process->blocked_until_ns, world().now()) - world().now());
}

void CmId::send_until_answered(Type type, State waiting) {
  state = waiting;
  repeat(type, waiting, max_tries);
}

void CmId::repeat(Type type, State waiting, int tries_left) {
  if (state != waiting) return;
  if (tries_left == 0) {
    state = State::ended;
    return report(type == Type::disconnect ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_UNREACHABLE,
                  -ETIMEDOUT);
  }
  send(type);
  world().schedule(response_timeout_ns, *this,
                   [this, type, waiting, tries_left] { repeat(type, waiting, tries_left - 1); });
}

void CmId::end_after_timewait() {
  state = State::ended;
  world().schedule(world().random.between(millisecond_ns, second_ns), *this,
                   [this] { report(RDMA_CM_EVENT_TIMEWAIT_EXIT); });
}

void CmId::receive_request(const CmMessage& message) {
  // ucma fails the event, and the kernel then destroys the new identifier, which rejects without data.
  if (free_backlog == 0) {
    ++world().totals.backlog_rejections;
    return answer_for_nobody(message, Type::reject, reject_by_consumer);
  }
  --free_backlog;
  CmId& child = create_cm_id(as<EventChannel>(channel), context);
  children[message.from] = child.serial;
  child.listener_serial = serial;
  child.is_passive = true;
  child.state = State::request_received;
  child.remote_serial = message.from;
  child.remote_offer = message.offer;
  child.set_addresses(message.destination, message.source);
  child.set_path();
  child.report(RDMA_CM_EVENT_CONNECT_REQUEST, 0, &message.offer);
}

void CmId::receive(const CmMessage& message) {
  const auto in = [this](auto... states) { return ((state == states) || ...); };
  switch (message.type) {
    case Type::request:
      if (in(State::listening)) receive_request(message);
      if (in(State::reply_sent)) send(Type::reply);
      if (in(State::ended)) answer_for_nobody(message, Type::reject, reject_stale);
      break;
    case Type::reply:
      if (in(State::established) && message.from == remote_serial) send(Type::ready);
      if (!in(State::request_sent)) break;
      state = State::reply_received;
      remote_serial = message.from;
      remote_offer = message.offer;
      report(RDMA_CM_EVENT_CONNECT_RESPONSE, 0, &message.offer);
      break;
    case Type::ready:
      if (in(State::reply_sent)) establish();
      break;
    case Type::reject:
      if (!in(State::request_sent, State::request_received, State::reply_sent, State::reply_received) &&
          !(in(State::established) && message.from == remote_serial)) {
        break;
      }
      state = State::ended;
      report(RDMA_CM_EVENT_REJECTED, message.reason, &message.offer);
      break;
    case Type::disconnect:
      if (in(State::disconnect_sent, State::ended)) send(Type::disconnected);
      if (!in(State::established, State::reply_sent, State::reply_received, State::disconnect_sent)) break;
      state = in(State::disconnect_sent) ? State::ended : State::disconnect_received;
      report(RDMA_CM_EVENT_DISCONNECTED);
      break;
    case Type::disconnected:
      if (!in(State::disconnect_sent)) break;
      report(RDMA_CM_EVENT_DISCONNECTED);
      end_after_timewait();
      break;
  }
}

void CmId::establish() {
  state = State::established;
  mark_queue_pair(false);
  report(RDMA_CM_EVENT_ESTABLISHED);
}

void CmId::mark_queue_pair(bool awaiting_established) {
  const auto found = nic->queue_pairs.find(own_offer.parameters.qp_num);
  if (found != nic->queue_pairs.end()) found->second->awaiting_established = awaiting_established;
}

void CmId::abandon() {
  own_offer.data.assign(reject_data_bytes, std::byte{});
  switch (state) {
    case State::request_sent:
      if (remote.port != 0) ++world().totals.abandoned_requests;
      send(Type::reject, reject_timeout);
      break;
    case State::request_received:
    case State::reply_sent:
    case State::reply_received:
      send(Type::reject, reject_by_consumer);
      break;
    case State::established:
      send(Type::disconnect);  // once only: if it is lost, the peer never hears
      break;
    case State::disconnect_received:
      send(Type::disconnected);
      break;
    default:
      break;
  }
  state = State::ended;
  if (std::exchange(holds_port, false)) {
    auto entry = process->node.ports.lower_bound(local.port);
    while (entry->second != this) ++entry;
    process->node.ports.erase(entry);
  }
  leave_listener();
  world().cm_ids.erase(serial);
}

void CmId::leave_listener() {
  if (CmId* listener = find_id(std::exchange(listener_serial, 0))) listener->children.erase(remote_serial);
}

// Events that nobody fetched go with their identifier, and unfetched requests with their listener.
void CmId::destroy() {
  abandon();
  auto& events = as<EventChannel>(channel);
  std::vector<CmId*> unfetched;
  events.events.remove_if([&](const std::shared_ptr<CmEvent>& pending) {
    if (pending->listen_id == this) unfetched.push_back(static_cast<CmId*>(pending->id));
    return pending->id == this || pending->listen_id == this;
  });
  for (CmId* child : unfetched) child->destroy();
  events.readiness.set(!events.events.empty());
  --events.users;
  world().release(static_cast<rdma_cm_id*>(this));
}

}  // namespace pinion::sim
