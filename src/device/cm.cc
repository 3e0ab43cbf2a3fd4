// The steps of rdma_cm's handshake, and the queue pair's states that go with them.
#include "device/cm.h"

#include <algorithm>
#include <cstring>

#include "base/os/cannot.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion {
namespace {

constexpr int resolve_timeout_ms = 2000;
constexpr int listen_backlog = 1024;
constexpr uint8_t transport_retries = 7;
constexpr uint8_t retry_for_ever = 7;
// Some kernels set mask bits that were once private to RoCE, and then refuse them.
constexpr int obsolete_mask_bits = 0xe00000;

sockaddr* as_sockaddr(sockaddr_storage& storage) noexcept { return reinterpret_cast<sockaddr*>(&storage); }

CmChannelHandle open_channel() {
  if (CmChannelHandle channel{rdma_create_event_channel()}) return channel;
  cannot("open rdma_cm on " + host_name(), last_errno());
}

int move_to(ibv_qp_state state, rdma_cm_id& id, ibv_qp& qp, const PathSettings& path) noexcept {
  ibv_qp_attr attributes{.qp_state = state};
  int mask = 0;
  if (const int error = errno_of(rdma_init_qp_attr(&id, &attributes, &mask))) return error;
  if (state == IBV_QPS_RTR) {
    attributes.max_dest_rd_atomic = path.reads.served;
    attributes.min_rnr_timer = path.rnr_timer;  // rdma_cm leaves it at 655 ms
    // The side that accepts would otherwise take the class of the side that dialled.
    if (path.tos) attributes.ah_attr.grh.traffic_class = *path.tos;
    if (path.service_level) attributes.ah_attr.sl = *path.service_level;
  } else if (state == IBV_QPS_RTS) {
    attributes.max_rd_atomic = path.reads.issued;
    attributes.timeout = path.ack_timeout;
    attributes.retry_cnt = transport_retries;
    attributes.rnr_retry = retry_for_ever;
  }
  return errno_of(ibv_modify_qp(&qp, &attributes, mask & ~obsolete_mask_bits));
}

// Only after the peer's half of the handshake does rdma_cm give the access flags, so INIT comes this late.
int make_ready(rdma_cm_id& id, ibv_qp& qp, const PathSettings& path) noexcept {
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (const int error = move_to(state, id, qp, path)) return error;
  }
  return 0;
}

rdma_conn_param parameters(const ibv_qp& qp, ReadDepths reads, std::span<const std::byte> data) noexcept {
  return {.private_data = data.data(),
          .private_data_len = static_cast<uint8_t>(data.size()),
          .responder_resources = reads.served,
          .initiator_depth = reads.issued,
          .retry_count = transport_retries,
          .rnr_retry_count = retry_for_ever,
          .srq = static_cast<uint8_t>(qp.srq != nullptr),
          .qp_num = qp.qp_num};
}

}  // namespace

uint8_t ack_timeout_for(uint64_t timeout_ns) noexcept {
  constexpr uint64_t unit_ns = 4096;
  uint8_t exponent = 10;
  while (exponent < 31 && (unit_ns << (exponent + 1)) * (transport_retries + 1) <= timeout_ns) ++exponent;
  return exponent;
}

CmChannel::CmChannel(std::optional<uint8_t> tos) : channel_(open_channel()), kept_(fd()), tos_(tos) {
  set_nonblocking(fd());
}

std::optional<CmEvent> CmChannel::next_event() noexcept {
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel_.get(), &event) != 0) return std::nullopt;
  const rdma_conn_param& sent = event->param.conn;
  CmEvent copy{event->event,
               event->status,
               event->id,
               event->listen_id,
               {sent.initiator_depth, sent.responder_resources},
               {},
               0};
  if (sent.private_data != nullptr) {
    copy.data_bytes = std::min<size_t>(sent.private_data_len, copy.data.size());
    std::memcpy(copy.data.data(), sent.private_data, copy.data_bytes);
  }
  rdma_ack_cm_event(event);
  return copy;
}

int CmChannel::create_id(void* context, CmIdHandle& id) noexcept {
  rdma_cm_id* created = nullptr;
  if (const int error = errno_of(rdma_create_id(channel_.get(), &created, context, RDMA_PS_TCP)))
    return error;
  id.reset(created);
  if (!tos_) return 0;
  return errno_of(rdma_set_option(created, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &*tos_, sizeof *tos_));
}

CmIdHandle CmChannel::listen(Address& name) {
  CmIdHandle id;
  sockaddr_storage storage = name.to_sockaddr();
  int error = create_id(nullptr, id);
  if (error == 0) error = errno_of(rdma_bind_addr(id.get(), as_sockaddr(storage)));
  if (error == 0) error = errno_of(rdma_listen(id.get(), listen_backlog));
  if (error != 0) cannot("listen on " + name.text(), error);
  if (const auto bound = Address::from_sockaddr(rdma_get_local_addr(id.get()), sizeof storage)) {
    name.port = bound->port;
  }
  return id;
}

int CmChannel::resolve_address(const Address& from, const Address& to, void* context,
                               CmIdHandle& id) noexcept {
  if (const int error = create_id(context, id)) return error;
  sockaddr_storage source = from.to_sockaddr();
  sockaddr_storage target = to.to_sockaddr();
  return errno_of(rdma_resolve_addr(id.get(), as_sockaddr(source), as_sockaddr(target), resolve_timeout_ms));
}

int resolve_route(rdma_cm_id& id) noexcept { return errno_of(rdma_resolve_route(&id, resolve_timeout_ms)); }

int send_request(rdma_cm_id& id, ibv_qp& qp, ReadDepths reads, std::span<const std::byte> data) noexcept {
  rdma_conn_param request = parameters(qp, reads, data);
  return errno_of(rdma_connect(&id, &request));
}

// The peer's kernel would end a connection whose queue pair had the same number. No connected one has this.
int send_knock(rdma_cm_id& id) noexcept {
  rdma_conn_param request{.qp_num = 1};
  return errno_of(rdma_connect(&id, &request));
}

int send_acceptance(rdma_cm_id& id, ibv_qp& qp, const PathSettings& path,
                    std::span<const std::byte> data) noexcept {
  if (const int error = make_ready(id, qp, path)) return error;
  rdma_conn_param reply = parameters(qp, path.reads, data);
  return errno_of(rdma_accept(&id, &reply));
}

int send_confirmation(rdma_cm_id& id, ibv_qp& qp, const PathSettings& path) noexcept {
  if (const int error = make_ready(id, qp, path)) return error;
  return errno_of(rdma_establish(&id));
}

// The next three fail only when the peer or the device has gone, which an event reports.
void send_rejection(rdma_cm_id& id, std::span<const std::byte> data) noexcept {
  rdma_reject(&id, data.data(), static_cast<uint8_t>(data.size()));
}

void send_disconnection(rdma_cm_id& id) noexcept { rdma_disconnect(&id); }

void move_to_error(ibv_qp& qp) noexcept {
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  if (const int error = errno_of(ibv_modify_qp(&qp, &attributes, IBV_QP_STATE))) {
    PINION_INFO("queue pair {} could not be moved to error: {}", qp.qp_num, error_text(error));
  }
}

}  // namespace pinion
