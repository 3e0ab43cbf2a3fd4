// The fake libibverbs: completion queues, receive queues and queue pairs, as their users see them.
#include <algorithm>
#include <bit>
#include <cstring>

#include "test/sim/fake/objects.h"

namespace pinion::sim {
namespace {

constexpr uint32_t first_queue_pair_number = 0x100;

struct Transition {
  ibv_qp_state from, to;
  int required, optional;
};

// The kernel's table for reliable connections.
constexpr int port_attributes = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
constexpr int running_attributes = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
constexpr Transition transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, port_attributes, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, port_attributes},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     running_attributes},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, running_attributes},
};

bool is_legal(ibv_qp_state from, ibv_qp_state to, int mask) {
  return std::ranges::any_of(transitions, [&](const Transition& rule) {
    return rule.from == from && rule.to == to && (mask & rule.required) == rule.required &&
           (mask & ~(rule.required | rule.optional | IBV_QP_STATE)) == 0;
  });
}

const char* fault_in(const ibv_qp_attr& wanted, int mask, const Profile& profile) {
  const auto has = [mask](int bit) { return (mask & bit) != 0; };
  if (has(IBV_QP_PORT) && wanted.port_num != 1) return "no such port";
  if (has(IBV_QP_AV) && wanted.ah_attr.is_global == 0) return "RoCE needs a global route";
  if (has(IBV_QP_AV) && wanted.ah_attr.port_num != 1) return "no such port in the address";
  if (has(IBV_QP_AV) && wanted.ah_attr.grh.sgid_index > routable_gid_index) return "no such GID";
  if (has(IBV_QP_PATH_MTU) && (wanted.path_mtu < IBV_MTU_256 || wanted.path_mtu > IBV_MTU_1024)) {
    return "the path MTU is not one that the port carries";
  }
  if ((has(IBV_QP_MAX_QP_RD_ATOMIC) && wanted.max_rd_atomic > profile.read_depth) ||
      (has(IBV_QP_MAX_DEST_RD_ATOMIC) && wanted.max_dest_rd_atomic > profile.read_depth)) {
    return "the read depth is above the device's";
  }
  if ((has(IBV_QP_RETRY_CNT) && wanted.retry_cnt > 7) || (has(IBV_QP_RNR_RETRY) && wanted.rnr_retry > 7) ||
      (has(IBV_QP_TIMEOUT) && wanted.timeout > 31) ||
      (has(IBV_QP_MIN_RNR_TIMER) && wanted.min_rnr_timer > 31)) {
    return "a retry count or timer is out of range";
  }
  return nullptr;
}

void free_slots(const CompletionQueue::Entry& entry) {
  if (entry.queue_pair == nullptr) return;
  if (entry.is_receive) {
    --entry.queue_pair->receives().used_slots;
  } else {
    entry.queue_pair->freed_sends = entry.sends_through;
  }
}

int poll_cq(ibv_cq* cq, int wanted, ibv_wc* completions) {
  const Call call;
  auto& entries = static_cast<CompletionQueue*>(cq)->entries;  // too frequent to look up
  int count = 0;
  for (; count < wanted && !entries.empty(); ++count) {
    completions[count] = entries.front().completion;
    free_slots(entries.front());
    entries.pop_front();
  }
  return count;
}

// Entries that are there already raise no event.
int req_notify_cq(ibv_cq* cq, int solicited_only) {
  const Call call;
  auto& queue = as<CompletionQueue>(cq);
  queue.armed = std::max(
      queue.armed, solicited_only != 0 ? CompletionQueue::Armed::solicited : CompletionQueue::Armed::all);
  return 0;
}

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad) {
  const Call call;
  auto& pair = as<QueuePair>(qp);
  for (; request != nullptr; request = request->next) {
    if (const int error = pair.nic->refuses_posts ? EIO : pair.post(*request)) {
      *bad = request;
      return error;
    }
  }
  return 0;
}

int post_recv(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad) {
  const Call call;
  auto& pair = as<QueuePair>(qp);
  if (qp->srq != nullptr || pair.attributes.qp_state == IBV_QPS_RESET) {
    *bad = request;
    return misuse(EINVAL, "ibv_post_recv: the queue pair is in reset or has a shared receive queue");
  }
  const int error = pair.own_receives.post(request, bad);
  if (pair.failed()) pair.flush_soon();
  return error;
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* request, ibv_recv_wr** bad) {
  const Call call;
  return as<SharedReceiveQueue>(srq).queue.post(request, bad);
}

void leave_adapter(QueuePair& pair) {
  Nic& nic = *pair.nic;
  const auto found = nic.queue_pairs.find(pair.qp_num);
  if (found == nic.queue_pairs.end() || found->second != &pair) return;
  nic.queue_pairs.erase(found);
  nic.free_queue_pair_numbers.push_back(pair.qp_num);
}

// Numbers are used again at once.
void join_adapter(QueuePair& pair) {
  Nic& nic = *pair.nic;
  pair.qp_num = first_queue_pair_number + static_cast<uint32_t>(nic.queue_pairs.size());
  if (!nic.free_queue_pair_numbers.empty()) {
    pair.qp_num = nic.free_queue_pair_numbers.back();
    nic.free_queue_pair_numbers.pop_back();
  }
  nic.queue_pairs[pair.qp_num] = &pair;
  nic.most_queue_pairs = std::max(nic.most_queue_pairs, nic.queue_pairs.size());
}

void wait_for_firmware(Process& process, Nic& nic) {
  if (nic.profile.queue_pair_creation_ns == 0) return;
  process.blocked_until_ns = nic.firmware_free_ns =
      std::max({world().now(), process.blocked_until_ns, nic.firmware_free_ns}) +
      nic.profile.queue_pair_creation_ns;
}

}  // namespace

void install_queue_operations(ibv_context_ops& operations) {
  operations.poll_cq = poll_cq;
  operations.req_notify_cq = req_notify_cq;
  operations.post_send = post_send;
  operations.post_recv = post_recv;
  operations.post_srq_recv = post_srq_recv;
}

void CompletionQueue::push(Entry entry, bool solicited) {
  if (entries.size() >= static_cast<size_t>(cqe)) {
    world().violation("a completion queue of " + std::to_string(cqe) + " entries overran");
    return;
  }
  ibv_wc& completion = entry.completion;
  completion.qp_num = entry.queue_pair->qp_num;
  if (completion.status != IBV_WC_SUCCESS) {
    // Only wr_id, status, qp_num and vendor_err are defined.
    completion.opcode = world().random.pick({IBV_WC_SEND, IBV_WC_RECV, IBV_WC_RDMA_READ});
    completion.byte_len = completion.imm_data = static_cast<uint32_t>(world().random.next());
    solicited = true;
  }
  entries.push_back(entry);
  process->stir();
  if (channel == nullptr || armed == Armed::no || (armed == Armed::solicited && !solicited)) return;
  armed = Armed::no;
  auto& events = as<CompletionChannel>(channel);
  events.events.push_back(this);
  events.readiness.set(true);
}

int ReceiveQueue::post(ibv_recv_wr* request, ibv_recv_wr** bad) {
  for (; request != nullptr; request = request->next) {
    *bad = request;
    if (used_slots == depth) return misuse(ENOMEM, "a receive was posted to a full queue");
    if (static_cast<uint32_t>(request->num_sge) > max_pieces) {
      return misuse(EINVAL, "a receive has more pieces than its queue allows");
    }
    ++used_slots;
    posted.push_back({request->wr_id, Pieces(request->sg_list, request->sg_list + request->num_sge)});
    most_posted = std::max(most_posted, posted.size());
  }
  return 0;
}

ReceiveQueue& QueuePair::receives() {
  return srq != nullptr ? static_cast<SharedReceiveQueue*>(srq)->queue : own_receives;
}

void QueuePair::on_process_death() {
  enter_error();
  flush();
  leave_adapter(*this);
}

int QueuePair::modify(const ibv_qp_attr& wanted, int mask) {
  const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? wanted.qp_state : attributes.qp_state;
  if (nic->removed) return EIO;
  if (to == IBV_QPS_ERR) {
    enter_error();
    state = to;
    return 0;
  }
  // The caller cannot know that the adapter has just failed the queue pair.
  if (failed() && to != IBV_QPS_RESET) return EINVAL;
  if (!is_legal(attributes.qp_state, to, mask)) {
    return misuse(EINVAL, "ibv_modify_qp: illegal step from state " + std::to_string(attributes.qp_state) +
                              " to " + std::to_string(to) + " with mask " + std::to_string(mask));
  }
  if (const char* fault = fault_in(wanted, mask, nic->profile)) {
    return misuse(EINVAL, std::string("ibv_modify_qp: ") + fault);
  }
  if ((mask & IBV_QP_AV) != 0) {
    if (!nic->has_address && !nic->profile.is_infiniband) return ENODATA;
    far_ = world().nic_at(ip_of(wanted.ah_attr.grh.dgid));
  }
  const auto take = [&](int bit, auto field) {
    if ((mask & bit) != 0) attributes.*field = wanted.*field;
  };
  take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  take(IBV_QP_PORT, &ibv_qp_attr::port_num);
  take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  take(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  attributes.rq_psn &= psn_mask;
  attributes.sq_psn &= psn_mask;
  state = attributes.qp_state = to;
  return 0;
}

int QueuePair::post(const ibv_send_wr& request) {
  if (attributes.qp_state != IBV_QPS_RTS && !failed()) {
    return misuse(EINVAL, "ibv_post_send: the queue pair is not ready to send");
  }
  if (posted_sends - freed_sends == attributes.cap.max_send_wr) {
    return misuse(ENOMEM, "ibv_post_send: the send queue is full");
  }
  if (request.opcode > IBV_WR_RDMA_READ) return misuse(EINVAL, "ibv_post_send: unsupported opcode");
  const Profile& profile = nic->profile;
  Send send{.request = request, .pieces = Pieces(request.sg_list, request.sg_list + request.num_sge)};
  if (send.pieces.size() > attributes.cap.max_send_sge ||
      (send.is_read() && request.num_sge > profile.max_sge_rd)) {
    return misuse(EINVAL, "ibv_post_send: too many pieces");
  }
  for (ibv_sge& piece : send.pieces) {
    const auto region = send.is_inline() ? nic->regions.end() : nic->regions.find(piece.lkey);
    if (region != nic->regions.end() && region->second->is_dmabuf)
      piece.addr = region->second->locate(piece.addr);
    if (piece.length == 0) return misuse(EINVAL, "ibv_post_send: some adapters read a length of 0 as 2 GiB");
    send.length += piece.length;
  }
  if (send.length > profile.max_message_bytes) return misuse(EINVAL, "ibv_post_send: above max_msg_sz");
  if (send.is_inline()) {
    if (send.is_read() || send.length > attributes.cap.max_inline_data) {
      return misuse(ENOMEM, "ibv_post_send: this request cannot be inline");
    }
    send.inline_data = gather(send.pieces);
    send.pieces.clear();
  }
  send.number = ++posted_sends;
  unsent.push_back(std::move(send));
  if (failed()) {
    flush_soon();
  } else {
    start_transmitting(world().latency());
  }
  return 0;
}

}  // namespace pinion::sim

using namespace pinion::sim;

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  const Call call;
  if (nic_of(context).removed) return null_with(EIO);
  auto& channel = create<CompletionChannel, ibv_comp_channel>(call.process(), &nic_of(context));
  channel.context = context;
  channel.fd = channel.readiness.fd();
  return &channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const Call call;
  if (as<CompletionChannel>(channel).refcnt != 0) return misuse(EBUSY, "ibv_destroy_comp_channel: in use");
  world().release(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  const Call call;
  if (cqe < 1 || cqe > nic_of(context).profile.max_cqe || comp_vector != 0) {
    return null_with(misuse(EINVAL, "ibv_create_cq: beyond the limits that the device reports"));
  }
  if (channel != nullptr && channel->context != context) {
    return null_with(misuse(EINVAL, "ibv_create_cq: the channel is another context's"));
  }
  if (nic_of(context).removed) return null_with(EIO);
  auto& queue = create<CompletionQueue, ibv_cq>(call.process(), &nic_of(context));
  queue.context = context;
  queue.channel = channel;
  queue.cq_context = cq_context;
  queue.cqe = cqe;
  if (channel != nullptr) ++as<CompletionChannel>(channel).refcnt;
  return &queue;
}

int ibv_destroy_cq(ibv_cq* cq) {
  const Call call;
  auto& queue = as<CompletionQueue>(cq);
  if (queue.users != 0) return misuse(EBUSY, "ibv_destroy_cq: a queue pair still uses it");
  if (queue.unacknowledged_events != 0) world().violation("ibv_destroy_cq would wait for an event's ack");
  if (cq->channel != nullptr) {
    auto& channel = as<CompletionChannel>(cq->channel);
    channel.events.remove(&queue);
    channel.readiness.set(!channel.events.empty());
    --channel.refcnt;
  }
  return release(cq, queue);
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  const Call call;
  auto& self = as<CompletionChannel>(channel);
  if (self.events.empty()) return self.readiness.nothing_to_read("ibv_get_cq_event");
  CompletionQueue* queue = self.events.front();
  self.events.pop_front();
  self.readiness.set(!self.events.empty());
  ++queue->unacknowledged_events;
  *cq = queue;
  *cq_context = queue->cq_context;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
  const Exclusive exclusive;
  as<CompletionQueue>(cq).unacknowledged_events -= nevents;
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  const Call call;
  auto& domain = as<ProtectionDomain>(pd);
  const Profile& profile = domain.nic->profile;
  const ibv_srq_attr& wanted = srq_init_attr->attr;
  if (domain.nic->removed) return null_with(EIO);
  if (!profile.has_srq) return null_with(EOPNOTSUPP);
  if (wanted.max_wr == 0 || wanted.max_wr >= static_cast<uint32_t>(profile.max_queue_depth) ||
      wanted.max_sge > static_cast<uint32_t>(profile.max_sge)) {
    return null_with(misuse(EINVAL, "ibv_create_srq: beyond the limits that the device reports"));
  }
  auto& shared = create<SharedReceiveQueue, ibv_srq>(*domain.process, domain.nic);
  shared.context = pd->context;
  shared.srq_context = srq_init_attr->srq_context;
  shared.pd = pd;
  shared.queue.depth = wanted.max_wr;
  shared.queue.max_pieces = wanted.max_sge;
  ++domain.users;
  return &shared;
}

int ibv_destroy_srq(ibv_srq* srq) {
  const Call call;
  if (as<SharedReceiveQueue>(srq).users != 0) return misuse(EBUSY, "ibv_destroy_srq: in use");
  --as<ProtectionDomain>(srq->pd).users;
  return release(srq, as<SharedReceiveQueue>(srq));
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  const Call call;
  auto& domain = as<ProtectionDomain>(pd);
  Nic& nic = *domain.nic;
  const ibv_context* context = pd->context;
  if (qp_init_attr->send_cq->context != context || qp_init_attr->recv_cq->context != context ||
      (qp_init_attr->srq != nullptr && qp_init_attr->srq->context != context)) {
    return null_with(misuse(EINVAL, "ibv_create_qp: a queue is another context's"));
  }
  if (nic.removed) return null_with(EIO);
  const ibv_qp_cap& cap = qp_init_attr->cap;
  const auto max_depth = static_cast<uint32_t>(nic.profile.max_queue_depth);
  const auto max_pieces = static_cast<uint32_t>(nic.profile.max_sge);
  if (qp_init_attr->qp_type != IBV_QPT_RC || cap.max_send_wr > max_depth || cap.max_send_sge > max_pieces ||
      (qp_init_attr->srq == nullptr && (cap.max_recv_wr > max_depth || cap.max_recv_sge > max_pieces))) {
    return null_with(misuse(EINVAL, "ibv_create_qp: beyond the limits that the device reports"));
  }
  // The inline size can be found only by trial.
  if (cap.max_inline_data > nic.profile.max_inline_bytes) return null_with(EINVAL);
  if (nic.queue_pairs.size() >= static_cast<size_t>(nic.profile.max_queue_pairs)) {
    ++world().totals.refused_queue_pairs;
    return null_with(nic.profile.error_when_full);
  }
  wait_for_firmware(*domain.process, nic);

  auto& pair = create<QueuePair, ibv_qp>(*domain.process, &nic);
  pair.context = pd->context;
  pair.qp_context = qp_init_attr->qp_context;
  pair.pd = pd;
  pair.send_cq = qp_init_attr->send_cq;
  pair.recv_cq = qp_init_attr->recv_cq;
  pair.srq = qp_init_attr->srq;
  pair.qp_type = IBV_QPT_RC;
  pair.signal_all = qp_init_attr->sq_sig_all != 0;
  pair.attributes.cap = cap;
  pair.own_receives.depth = cap.max_recv_wr;
  pair.own_receives.max_pieces = cap.max_recv_sge;
  ++domain.users;
  ++as<CompletionQueue>(pair.send_cq).users;
  ++as<CompletionQueue>(pair.recv_cq).users;
  if (pair.srq != nullptr) ++as<SharedReceiveQueue>(pair.srq).users;
  join_adapter(pair);
  return &pair;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  const Call call;
  return as<QueuePair>(qp).modify(*attr, attr_mask);
}

int ibv_destroy_qp(ibv_qp* qp) {
  const Call call;
  auto& pair = as<QueuePair>(qp);
  if (pair.unacknowledged_events != 0) world().violation("ibv_destroy_qp would wait for an event's ack");
  pair.place_all();
  // As mlx5 does: completions that nobody polled vanish, with the receive buffers that they name. Its
  // library does not get that far once the device has been removed.
  for (ibv_cq* cq : {pair.send_cq, pair.recv_cq}) {
    auto& queue = as<CompletionQueue>(cq);
    for (auto entry = queue.entries.begin(); entry != queue.entries.end();) {
      const bool is_own = entry->queue_pair == &pair;
      if (is_own) {
        free_slots(*entry);
        entry->queue_pair = nullptr;
      }
      entry = is_own && !pair.nic->removed ? queue.entries.erase(entry) : std::next(entry);
    }
    --queue.users;
  }
  auto& context = static_cast<Context&>(*pair.context);
  context.events.remove_if(
      [&](const ibv_async_event& event) { return names_queue_pair(event) && event.element.qp == &pair; });
  context.readiness.set(!context.events.empty());
  if (pair.srq != nullptr) --as<SharedReceiveQueue>(pair.srq).users;
  --as<ProtectionDomain>(pair.pd).users;
  leave_adapter(pair);
  return release(qp, pair);
}
