// Device memory is always the local side of a request, so it needs no remote right.
#include "device/loopback.h"

#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/os/cancel_state.h"
#include "base/os/pages.h"
#include "base/os/system.h"

namespace pinion {
namespace {

constexpr size_t buffer_bytes = size_t{32} << 10;
constexpr uint64_t timeout_ns = 5 * second_ns;
constexpr unsigned eager_polls = 2000;  // far longer than an adapter takes
constexpr int searched_gids = 64;

struct UnmapBuffer {
  void operator()(std::byte* buffer) const noexcept { unmap_pages(buffer, buffer_bytes); }
};

// Any of the port's own addresses will do. RoCE lists version 2 after version 1, and IPv4 is surest to route.
ibv_ah_attr own_address(ibv_context* context, uint8_t number, const ibv_port_attr& port) noexcept {
  ibv_ah_attr address{.dlid = port.lid, .port_num = number};
  if (port.link_layer != IBV_LINK_LAYER_ETHERNET) return address;
  address.is_global = 1;
  bool has_v4 = false;
  for (int index = 0; index < std::min(port.gid_tbl_len, searched_gids); ++index) {
    ibv_gid gid{};
    in6_addr ip{};
    if (ibv_query_gid(context, number, index, &gid) != 0) continue;
    std::memcpy(&ip, gid.raw, sizeof ip);
    if (IN6_IS_ADDR_UNSPECIFIED(&ip) || (has_v4 && !IN6_IS_ADDR_V4MAPPED(&ip))) continue;
    has_v4 = IN6_IS_ADDR_V4MAPPED(&ip);
    address.grh = {.dgid = gid, .sgid_index = static_cast<uint8_t>(index), .hop_limit = 1};
  }
  return address;
}

int connect_to_itself(ibv_qp* qp, uint8_t number) noexcept {
  ibv_port_attr port{};
  if (const int error = errno_of(ibv_query_port(qp->context, number, &port))) return error;
  ibv_qp_attr attributes{.path_mtu = std::min(port.active_mtu, IBV_MTU_1024),
                         .dest_qp_num = qp->qp_num,
                         .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
                         .ah_attr = own_address(qp->context, number, port),
                         .max_rd_atomic = 1,
                         .max_dest_rd_atomic = 1,
                         .min_rnr_timer = 12,
                         .port_num = number,
                         .timeout = 16,
                         .retry_cnt = 7};
  constexpr std::array<std::pair<ibv_qp_state, int>, 3> steps{{
      {IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
      {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
      {IBV_QPS_RTS,
       IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC},
  }};
  for (const auto& [state, mask] : steps) {
    attributes.qp_state = state;
    if (const int error = errno_of(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask))) return error;
  }
  return 0;
}

}  // namespace

struct Loopback::Queues {
  std::unique_ptr<std::byte, UnmapBuffer> buffer{static_cast<std::byte*>(map_pages(buffer_bytes))};
  Pin pin;
  CqHandle cq;
  QpHandle qp;
};

Loopback::Loopback(Device& device, RegistrationCache& cache) noexcept : device_(device), cache_(cache) {}
Loopback::~Loopback() = default;

// Device::pin would tell fork about the pages, which must not be touched.
int Loopback::pin(Range range, Dmabuf dmabuf, Access access, MemoryKeys& keys) noexcept {
  // No relaxed ordering: a read must push earlier writes into memory.
  const int flags = access_flags(access);
  const Uncancellable uncancellable;
  errno = 0;
  ibv_mr* region = dmabuf.fd >= 0 ? ibv_reg_dmabuf_mr(device_.pd(), dmabuf.offset, range.size(), range.start,
                                                      dmabuf.fd, flags)
                                  : (ibv_reg_mr)(device_.pd(), range.address(), range.size(), flags);
  if (region == nullptr) return last_errno();
  keys = {region->lkey, region->rkey, region, range.start};
  return 0;
}

void Loopback::unpin(const MemoryKeys& keys) noexcept {
  const Uncancellable uncancellable;
  Closer<ibv_dereg_mr>{}(static_cast<ibv_mr*>(keys.handle));
}

int Loopback::open() noexcept {
  if (queues_) return 0;
  constexpr Access access = Access::local_write | Access::remote_read | Access::remote_write;
  std::unique_ptr<Queues> queues(new (std::nothrow) Queues);
  if (!queues || !queues->buffer ||
      cache_.register_queue(queues->buffer.get(), buffer_bytes, access, queues->pin) != 0) {
    return ENOMEM;
  }
  // The device hands each event to the observer that it names, and this address is none's.
  queues->cq = device_.create_cq(2, nullptr, reinterpret_cast<DeviceObserver*>(this));
  if (queues->cq) queues->qp = device_.create_queue_pair({.cq = queues->cq.get()}, 0).handle;
  if (!queues->qp) return last_errno();
  if (const int error = connect_to_itself(queues->qp.get(), device_.port())) return error;
  queues_ = std::move(queues);
  return 0;
}

int Loopback::transfer(ibv_wr_opcode opcode, ibv_sge device_side) noexcept {
  ibv_send_wr request{
      .sg_list = &device_side, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
  request.wr.rdma = {reinterpret_cast<uintptr_t>(queues_->buffer.get()), queues_->pin.keys().rkey};
  ibv_send_wr* refused = nullptr;
  int error = errno_of(ibv_post_send(queues_->qp.get(), &request, &refused));
  const uint64_t deadline_ns = now_ns() + timeout_ns;
  for (unsigned polls = 0; error == 0; ++polls) {
    ibv_wc completion{};
    const int count = ibv_poll_cq(queues_->cq.get(), 1, &completion);
    if (count == 1 && completion.status == IBV_WC_SUCCESS) return 0;
    if (count != 0 || now_ns() > deadline_ns) error = count != 0 ? EIO : ETIMEDOUT;
    if (polls > eager_polls) pause_briefly();
  }
  queues_.reset();
  return error;
}

int Loopback::read(std::span<std::byte> into, uint64_t address, uint32_t lkey) noexcept {
  const Uncancellable uncancellable;
  const std::lock_guard lock(mutex_);
  if (const int error = open()) return error;
  for (size_t done = 0; done < into.size(); done += buffer_bytes) {
    const auto bytes = static_cast<uint32_t>(std::min(buffer_bytes, into.size() - done));
    if (const int error = transfer(IBV_WR_RDMA_WRITE, {address + done, bytes, lkey})) return error;
    std::memcpy(&into[done], queues_->buffer.get(), bytes);
  }
  return 0;
}

int Loopback::write(uint64_t address, uint32_t lkey, std::span<const std::byte> from) noexcept {
  const Uncancellable uncancellable;
  const std::lock_guard lock(mutex_);
  if (const int error = open()) return error;
  for (size_t done = 0; done < from.size(); done += buffer_bytes) {
    const auto bytes = static_cast<uint32_t>(std::min(buffer_bytes, from.size() - done));
    std::memcpy(queues_->buffer.get(), &from[done], bytes);
    if (const int error = transfer(IBV_WR_RDMA_READ, {address + done, bytes, lkey})) return error;
  }
  return 0;
}

}  // namespace pinion
