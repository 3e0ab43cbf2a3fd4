#include "mock_verbs.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

#include <cstring>

#include "base/os/system.h"
#include "memory/range.h"

namespace pinion::test {
namespace {

MockVerbs* mock = nullptr;

template <class T>
T* make(const T& value, int error = 0) {
  errno = error;
  if (error != 0) return nullptr;
  ++mock->live_objects;
  return new T(value);
}

template <class T>
int destroy(T* object) {
  --mock->live_objects;
  delete object;
  return 0;
}

int advise_if_fork_initialized(void* address, size_t length, int advice) {
  const Range pages = Range::of(address, length).whole_pages();
  return mock->fork_initialized ? madvise(pages.address(), pages.size(), advice) : 0;
}

int post_send(ibv_qp* /*qp*/, ibv_send_wr* request, ibv_send_wr** refused) {
  *refused = request;
  if (mock->post_error != 0) return mock->post_error;
  ++mock->doorbells;
  for (; request != nullptr; request = request->next) {
    mock->posted.push_back(
        {request->wr_id, request->opcode, request->send_flags, request->wr.rdma.remote_addr});
  }
  return 0;
}

}  // namespace

MockVerbs::MockVerbs() : async_fd(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)) {
  mock = this;
  std::strcpy(device.name, "mock0");
  device.transport_type = IBV_TRANSPORT_IB;
  attributes.max_mr_size = UINT64_MAX;
  attributes.max_qp_wr = attributes.max_srq_wr = 32768;
  attributes.max_sge = attributes.max_sge_rd = 30;
  attributes.max_cqe = attributes.max_mr = attributes.max_srq = 1 << 22;
  attributes.max_qp_rd_atom = attributes.max_qp_init_rd_atom = 16;
  attributes.phys_port_cnt = 1;
  port.state = IBV_PORT_ACTIVE;
  port.max_msg_sz = 1U << 31;
}

MockVerbs::~MockVerbs() {
  EXPECT_EQ(live_objects, 0);
  mock = nullptr;
}

void MockVerbs::raise(const ibv_async_event& event) {
  std::unique_lock lock(events_mutex);
  events.push_back(event);
  ++unacknowledged;
  eventfd_write(async_fd.get(), 1);
  for (const uint64_t deadline_ns = now_ns() + 30 * second_ns; unacknowledged != 0;) {
    ASSERT_LT(now_ns(), deadline_ns) << "the event was never acknowledged";
    lock.unlock();
    pause_briefly();
    lock.lock();
  }
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl*): the linker's names
extern "C" {

ibv_device** __wrap_ibv_get_device_list(int* count) {
  *count = 1;
  return make(&mock->device);
}
void __wrap_ibv_free_device_list(ibv_device** list) { destroy(list); }

ibv_context* __wrap_ibv_open_device(ibv_device* device) {
  ibv_context context{.device = device, .cmd_fd = -1, .async_fd = mock->async_fd.get()};
  context.ops.post_send = post_send;
  return make(context, mock->open_error);
}
int __wrap_ibv_close_device(ibv_context* context) { return destroy(context); }

int __wrap_ibv_query_device(ibv_context* /*context*/, ibv_device_attr* attributes) {
  *attributes = mock->attributes;
  return 0;
}
int __wrap_ibv_query_port(ibv_context* /*context*/, uint8_t /*number*/, ibv_port_attr* port) {
  *port = mock->port;
  return 0;
}

ibv_pd* __wrap_ibv_alloc_pd(ibv_context* context) { return make(ibv_pd{context}); }
int __wrap_ibv_dealloc_pd(ibv_pd* pd) { return destroy(pd); }

int __wrap_ibv_fork_init() {
  mock->fork_initialized = mock->fork_initialized || !mock->too_late_for_fork_init;
  return mock->fork_initialized ? 0 : EINVAL;
}
ibv_fork_status __wrap_ibv_is_fork_initialized() {
  if (mock->kernel_copies_on_fork) return IBV_FORK_UNNEEDED;
  return mock->fork_initialized ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}
int __wrap_ibv_dontfork_range(void* address, size_t length) {
  return advise_if_fork_initialized(address, length, MADV_DONTFORK);
}
int __wrap_ibv_dofork_range(void* address, size_t length) {
  return advise_if_fork_initialized(address, length, MADV_DOFORK);
}

ibv_mr* __wrap_ibv_reg_mr(ibv_pd* pd, void* address, size_t length, int access) {
  mock->pinned_access.push_back(access);
  __wrap_ibv_dontfork_range(address, length);
  return make(ibv_mr{pd->context, pd, address, length, 0, 11, 22}, mock->pin_error);
}
int __wrap_ibv_dereg_mr(ibv_mr* region) {
  __wrap_ibv_dofork_range(region->addr, region->length);
  return destroy(region);
}

ibv_srq* __wrap_ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* wanted) {
  return make(ibv_srq{pd->context, wanted->srq_context}, mock->srq_error);
}
int __wrap_ibv_destroy_srq(ibv_srq* srq) { return destroy(srq); }

ibv_qp* __wrap_ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  mock->inline_trials.push_back(wanted->cap.max_inline_data);
  return make(ibv_qp{pd->context, wanted->qp_context, pd, wanted->send_cq}, mock->qp_error(*wanted));
}
int __wrap_ibv_destroy_qp(ibv_qp* qp) { return destroy(qp); }
int __wrap_ibv_modify_qp(ibv_qp* /*qp*/, ibv_qp_attr* attributes, int /*mask*/) {
  mock->transitions.push_back(*attributes);
  return 0;
}

int __wrap_ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  eventfd_t count = 0;
  if (eventfd_read(context->async_fd, &count) != 0) return -1;
  const std::lock_guard lock(mock->events_mutex);
  *event = mock->events.front();
  mock->events.pop_front();
  return 0;
}
void __wrap_ibv_ack_async_event(ibv_async_event* /*event*/) {
  const std::lock_guard lock(mock->events_mutex);
  --mock->unacknowledged;
}

int __wrap_rdma_init_qp_attr(rdma_cm_id* /*id*/, ibv_qp_attr* attributes, int* mask) {
  attributes->min_rnr_timer = 0;
  attributes->timeout = 22;
  attributes->max_rd_atomic = attributes->max_dest_rd_atomic = 128;
  *mask = IBV_QP_STATE;
  return 0;
}
int __wrap_rdma_establish(rdma_cm_id* /*id*/) { return 0; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl*)

}  // namespace pinion::test
