// Opens a port, makes its queues and registrations, and passes on its asynchronous events.
#include "device/device.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <optional>

#include "base/os/cancel_state.h"
#include "base/os/cannot.h"
#include "base/os/system.h"
#include "device/fork_safety.h"
#include "device/ports.h"
#include "memory/range.h"
#include "observe/log.h"

namespace pinion {
namespace {

// No query reports the inline size. On mlx5, 124 bytes make a work request of 320, so that a send queue still
// fits in 16 KiB. irdma stops at 101 or 48, and bnxt_re at 96.
constexpr std::array<uint32_t, 6> inline_trials{124, 96, 64, 48, 32, 0};
constexpr uint32_t broadcom_vendor_id = 0x14e4;
// Soft-RoCE (none in older kernels), Soft-iWARP, and hfi1 and qib, which do verbs in the kernel.
constexpr std::array<uint32_t, 4> software_vendor_ids{0xffffff, 0, 0x626d74, 0x1175};
constexpr int max_reads_in_flight = 16;
constexpr uint32_t max_transfer_bytes = 1U << 30;

uint32_t at_least(int floor, int value) noexcept { return static_cast<uint32_t>(std::max(floor, value)); }

uint8_t read_depth(int reported) noexcept {
  return static_cast<uint8_t>(std::clamp(reported, 0, max_reads_in_flight));
}

// What MemoryKeys::handle points to.
struct MemoryRegion {
  std::optional<CopiedToChildren> copied;  // from before the registration until after it
  std::unique_ptr<ibv_mr, Closer<ibv_dereg_mr>> handle;
};

// What an asynchronous event says, in a form that outlives its acknowledgement.
struct Report {
  enum class Kind : uint8_t { other, last_receive, queue_pair_fault, fatal, port_down } kind = Kind::other;
  const void* observer = nullptr;  // null means all of them
  uint32_t key = 0;
};

Report about_queue_pair(Report::Kind kind, const ibv_qp& qp) noexcept {
  return {kind, qp.send_cq->cq_context, static_cast<uint32_t>(reinterpret_cast<uintptr_t>(qp.qp_context))};
}

Report interpret(const ibv_async_event& event, uint8_t port) noexcept {
  using enum Report::Kind;
  switch (event.event_type) {
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return about_queue_pair(last_receive, *event.element.qp);
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return about_queue_pair(queue_pair_fault, *event.element.qp);
    case IBV_EVENT_CQ_ERR:
      return {fatal, event.element.cq->cq_context};
    case IBV_EVENT_SRQ_ERR:
      return {fatal, event.element.srq->srq_context};
    case IBV_EVENT_DEVICE_FATAL:
      return {fatal};
    case IBV_EVENT_PORT_ERR:
      return {event.element.port_num == port ? port_down : other};
    default:
      return {};
  }
}

// Above every real address, and with the range's own alignment, which lets the adapter use huge pages.
uint64_t unused_base(Range range) noexcept {
  constexpr uint64_t step = uint64_t{1} << 30;
  static constinit std::atomic<uint64_t> next{address_limit};
  return next.fetch_add((range.size() / step + 2) * step) + range.start % step;
}

}  // namespace

void log_close_failure(int error) noexcept {
  if (error == EIO) return;  // the device has been removed, and has taken it along
  PINION_WARN("an RDMA resource could not be released: {}", error_text(error));
}

Device::Device(const std::string& name, uint8_t port, RelaxedOrdering relaxed)
    : name_(name),
      port_(port),
      relaxed_(relaxed),
      context_(open_context(name)),
      commands_kept_(context_->cmd_fd),
      events_kept_(context_->async_fd),
      pd_(ibv_alloc_pd(context_.get())) {
  if (!pd_) cannot("make a protection domain on " + name_, last_errno());
  allow_for_driver();
  read_limits();
  set_nonblocking(context_->async_fd);
  watch_ = ControlWatch(context_->async_fd, [this] { read_events(); });
}

void Device::allow_for_driver() {
  const std::string driver = driver_in(context_->device->ibdev_path);
  // MANA grants any inline size, and then takes an inline send for one from a region.
  if (driver == "mana") first_inline_trial_ = inline_trials.size() - 1;
  // With this, mlx5 drops its locks and aborts when two threads meet, as the control thread and a poll may.
  const char* unlocked = std::getenv("MLX5_SINGLE_THREADED");  // NOLINT(concurrency-mt-unsafe)
  if (driver.starts_with("mlx5") && unlocked != nullptr && std::string_view(unlocked) == "1") {
    throw Error(FI_EINVAL,
                fmt::format("MLX5_SINGLE_THREADED=1 would make the driver of {} abort this process, "
                            "since Pinion connects on a thread of its own: unset it",
                            name_));
  }
}

void Device::read_limits() {
  ibv_device_attr device{};
  ibv_port_attr port{};
  int error = errno_of(ibv_query_device(context_.get(), &device));
  if (error == 0) error = errno_of(ibv_query_port(context_.get(), port_, &port));
  if (error != 0) cannot(fmt::format("query {}:{}", name_, port_), error);
  const bool is_software = std::ranges::count(software_vendor_ids, device.vendor_id) != 0;
  limits_ = {
      .cq_entries = at_least(1, device.max_cqe),
      .queue_depth = at_least(1, device.max_qp_wr),
      .shared_receives = device.max_srq > 0 ? at_least(0, device.max_srq_wr) : 0,
      .write_pieces = at_least(1, device.max_sge),
      .read_pieces = at_least(1, std::min(device.max_sge_rd, device.max_sge)),
      .transfer_bytes =
          port.max_msg_sz == 0 ? max_transfer_bytes : std::min(port.max_msg_sz, max_transfer_bytes),
      .reads_issued = read_depth(device.max_qp_init_rd_atom),
      .reads_served = read_depth(device.max_qp_rd_atom),
      .blames_oldest = device.vendor_id == broadcom_vendor_id,
      .posts_by_write = is_software,
      .has_subnet_manager = port.link_layer != IBV_LINK_LAYER_ETHERNET,
      .sends_through_ip = is_software && port.link_layer == IBV_LINK_LAYER_ETHERNET,
      .regions = {at_least(1, device.max_mr), static_cast<size_t>(device.max_mr_size),
                  !kernel_copies_pinned_pages()},
  };
  share_.set_adapter_limit(at_least(1, device.max_qp));
  // The kernel may report a shared receive queue that an older user-space driver lacks.
  if (limits_.shared_receives != 0 && !create_srq(1, nullptr) && (errno == EOPNOTSUPP || errno == ENOSYS)) {
    limits_.shared_receives = 0;
  }
}

int access_flags(Access access) noexcept {
  int flags = 0;
  if (allows(access, Access::local_write)) flags |= IBV_ACCESS_LOCAL_WRITE;
  if (allows(access, Access::remote_read)) flags |= IBV_ACCESS_REMOTE_READ;
  if (allows(access, Access::remote_write)) flags |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
  return flags;
}

int Device::pin(void* address, size_t length, Access access, MemoryKeys& keys) noexcept {
  // A completion still follows the data that it reports. But the target of a write gets none, and may rely on
  // the order in which writes land.
  const bool relaxed = relaxed_ == RelaxedOrdering::always ||
                       (relaxed_ == RelaxedOrdering::automatic && !allows(access, Access::remote_write));
  const int flags = access_flags(access) | (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
  const Uncancellable uncancellable;
  std::call_once(first_pin_, [this] { rdma_core_hides_pages_ = rdma_core_hides_pages(); });
  const Range range = Range::of(address, length);
  const bool kernel_copies = !limits_.regions.hidden_from_children;
  std::unique_ptr<MemoryRegion> region(new (std::nothrow) MemoryRegion);
  if (!region) return ENOMEM;
  if (!kernel_copies) region->copied.emplace(range, rdma_core_hides_pages_);
  const bool own_base = allows(access, Access::own_base);
  const uint64_t base = own_base ? unused_base(range) : range.start;
  region->handle.reset(own_base ? ibv_reg_mr_iova2(pd_.get(), address, length, base, flags)
                                : (ibv_reg_mr)(pd_.get(), address, length, flags));
  if (!region->handle) return last_errno();
  // Hiding is needless here, and a child would crash on the buffer's neighbours on the heap.
  if (kernel_copies && rdma_core_hides_pages_) show_to_children(range);
  keys = {region->handle->lkey, region->handle->rkey, region.release(), base};
  return 0;
}

void Device::unpin(const MemoryKeys& keys) noexcept {
  const Uncancellable uncancellable;
  delete static_cast<MemoryRegion*>(keys.handle);
}

CompChannelHandle Device::create_comp_channel() noexcept {
  CompChannelHandle channel(ibv_create_comp_channel(context_.get()));
  if (channel) set_nonblocking(channel->fd);
  return channel;
}

CqHandle Device::create_cq(uint32_t entries, ibv_comp_channel* channel, DeviceObserver* observer) noexcept {
  // Spreads the interrupts of a node's ranks over the adapter's vectors.
  const auto vector = static_cast<int>(random_u64() % at_least(1, context_->num_comp_vectors));
  errno = 0;
  return CqHandle(ibv_create_cq(context_.get(), static_cast<int>(entries), observer, channel, vector));
}

SrqHandle Device::create_srq(uint32_t entries, DeviceObserver* observer) noexcept {
  ibv_srq_init_attr attributes{.srq_context = observer, .attr = {.max_wr = entries, .max_sge = 1}};
  errno = 0;
  return SrqHandle(ibv_create_srq(pd_.get(), &attributes));
}

QueuePair Device::create_queue_pair(const QueuePairShape& shape, uint32_t key) noexcept {
  const bool own_receives = shape.srq == nullptr;
  size_t trial =
      shape.inline_data ? first_inline_trial_.load(std::memory_order_relaxed) : inline_trials.size() - 1;
  for (bool size_refused = false; trial < inline_trials.size(); ++trial) {
    ibv_qp_init_attr attributes{
        .qp_context = reinterpret_cast<void*>(uintptr_t{key}),  // NOLINT(performance-no-int-to-ptr)
        .send_cq = shape.cq,
        .recv_cq = shape.cq,
        .srq = shape.srq,
        .cap = {.max_send_wr = shape.sends,
                .max_recv_wr = own_receives ? shape.receives : 0,
                .max_send_sge = shape.pieces,
                .max_recv_sge = own_receives ? 1U : 0U,
                .max_inline_data = inline_trials[trial]},
        .qp_type = IBV_QPT_RC,
    };
    errno = 0;  // bnxt_re refuses without setting it
    if (QpHandle handle{ibv_create_qp(pd_.get(), &attributes)}) {
      if (size_refused) first_inline_trial_.store(trial, std::memory_order_relaxed);
      return {std::move(handle),
              inline_trials[trial] != 0 ? std::min(attributes.cap.max_inline_data, max_inline_bytes) : 0,
              share_.claim()};
    }
    // A shortage of memory passes, and says nothing about the next queue pair.
    size_refused = errno != ENOMEM;
  }
  // Drivers disagree on the error for a full adapter: irdma gives EOVERFLOW, and Soft-RoCE EINVAL.
  share_.note_refusal();
  return {};
}

void Device::add_observer(DeviceObserver& observer) {
  const std::lock_guard lock(observers_mutex_);
  observers_.push_back(&observer);
}

void Device::remove_observer(DeviceObserver& observer) noexcept {
  const std::lock_guard lock(observers_mutex_);
  std::erase(observers_, &observer);
}

void Device::read_events() noexcept {
  using enum Report::Kind;
  ibv_async_event event{};
  while (ibv_get_async_event(context_.get(), &event) == 0) {
    const Report report = interpret(event, port_);
    const char* what = ibv_event_type_str(event.event_type);
    // Before any lock: destroying a queue waits for this, and may do so under the observer's lock.
    ibv_ack_async_event(&event);
    if (report.kind == port_down)
      PINION_WARN("{}:{} went down; its connections will move to another rail, or wait for it", name_, port_);
    const std::lock_guard lock(observers_mutex_);
    for (DeviceObserver* observer : observers_) {
      if (report.observer != nullptr && report.observer != observer) continue;
      if (report.kind == last_receive) observer->on_last_receive(report.key);
      if (report.kind == queue_pair_fault) observer->on_queue_pair_fault(report.key, what);
      if (report.kind == fatal) observer->on_fatal(what);
    }
  }
  // The descriptor of an unplugged device stays readable for ever.
  if (errno == EIO) {
    const std::lock_guard lock(observers_mutex_);
    for (DeviceObserver* observer : observers_) observer->on_fatal("the device was removed");
    silence(context_->async_fd);
  }
}

}  // namespace pinion
