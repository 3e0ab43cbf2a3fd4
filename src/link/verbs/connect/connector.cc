// The life of connections, whichever side began them.
#include "link/verbs/connect/connector.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/cancel_state.h"
#include "base/os/system.h"
#include "memory/budget/pin_budget.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

// 0.64 ms, and 0.06 ms for the short per-peer queues, which run dry far more often.
constexpr uint8_t rnr_timer_shared = 12;
constexpr uint8_t rnr_timer_unshared = 5;
// What a driver pins for a queue pair, roughly.
constexpr size_t queue_pair_bytes = size_t{32} << 10;

}  // namespace

Connector::Connector(Address& name, const Settings& settings)
    : peer_timeout_ns_(settings.peer_timeout_ns),
      service_level_(settings.service_level),
      channel_(settings.tos) {
  listeners_.reserve(max_rails);
  listeners_.push_back(channel_.listen(name));
  hello_.name = name;
}

void Connector::add_rail(Rail& rail) {
  CmIdHandle listener = rail.index != 0 ? channel_.listen(rail.name) : nullptr;
  routes_.add(rail);
  if (listener) listeners_.push_back(std::move(listener));
}

void Connector::start(uint16_t context, uint8_t features, std::function<void()> on_redial) {
  hello_.context = context;
  hello_.features = features;
  hello_.incarnation = static_cast<uint32_t>(random_u64());
  on_redial_ = std::move(on_redial);
  for (Rail* rail : routes_.rails()) rail->port.device.add_observer(*rail);
  watch_ = ControlWatch(channel_.fd(), [this] {
    const UncancellableLock lock(mutex_);
    read_events();
  });
}

void Connector::refuse_new_sessions() noexcept {
  const UncancellableLock lock(mutex_);
  is_closing_ = true;
}

void Connector::shut_down() noexcept {
  watch_ = {};
  for (Rail* rail : routes_.rails()) rail->port.device.remove_observer(*rail);
  listeners_.clear();
  table_.clear();
  routes_ = {};
}

void Connector::announce(Connection& connection) noexcept {
  if (!connection.serves_lane()) mailbox_.post(connection);
}

void Connector::establish(Connection& connection) noexcept {
  table_.set_phase(connection, Phase::established);
  connection.was_established = true;
  connection.knock.reset();
  if (connection.purpose == Purpose::messages) suspend_dials_to(connection.peer);
  announce(connection);
}

void Connector::end(Connection& connection, Failure failure) noexcept {
  if (connection.serves_lane()) return table_.erase(connection);
  if (connection.phase == Phase::ended) return;
  if (connection.dialled && !connection.was_established) suspend(connection, 0);
  table_.set_phase(connection, Phase::ended);
  connection.failure = failure;
  announce(connection);
}

// rdma_cm is not told, and gets the confirmation by repeating its reply. After rdma_notify, a connection that
// ends at once leaves that reply uncancelled in the kernel, and rdma_destroy_id waits a minute for it.
void Connector::confirm(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  if (connection.phase != Phase::accepted) return;
  establish(connection);
  start_queued();
}

void Connector::disconnect(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  move_to_error(*connection.qp.handle);
  if (connection.was_established && StrandedIds::may_signal(connection)) send_disconnection(*connection.id);
  table_.set_phase(connection, Phase::ended);
}

void Connector::stop_serving_rma(Connection& first, uint32_t serial) noexcept {
  const UncancellableLock lock(mutex_);
  Connection* lane = table_.find_connected(first.served_lanes.front());
  if (lane != nullptr && !is_later(lane->remote.serial, serial)) table_.erase(*lane);
}

void Connector::drop_served_lanes(Connection& first) noexcept {
  for (const uint32_t key : std::exchange(first.served_lanes, {})) {
    if (Connection* lane = table_.find_connected(key)) table_.erase(*lane);
  }
}

void Connector::end_session(Connection& first) noexcept {
  const UncancellableLock lock(mutex_);
  first.session_ended = true;
  drop_served_lanes(first);
}

void Connector::destroy_queue_pair(Connection& first) noexcept {
  const UncancellableLock lock(mutex_);
  table_.set_phase(first, Phase::ended);
  first.mailbox_hook.unlink();
  first.qp = {};
  table_.release_id(first);
  on_queue_pair_freed();
}

void Connector::release(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  const bool had_queue_pair = connection.qp.handle != nullptr;
  drop_served_lanes(connection);
  table_.erase(connection);
  if (had_queue_pair) on_queue_pair_freed();
}

std::optional<ConnectionEvent> Connector::take_event() noexcept {
  const UncancellableLock lock(mutex_);
  Connection* changed = mailbox_.take();
  if (changed == nullptr) return std::nullopt;
  return ConnectionEvent{changed, changed->was_established, changed->phase == Phase::ended,
                         changed->last_receive, changed->failure};
}

void Connector::request_poll() noexcept {
  const UncancellableLock lock(mutex_);
  mailbox_.request_poll();
}

void Connector::wake_through(int eventfd) noexcept {
  const UncancellableLock lock(mutex_);
  mailbox_.wake_through(eventfd);
}

void Connector::tick(uint64_t now) noexcept {
  const UncancellableLock lock(mutex_);
  ticked_ns_ = now;
  table_.retry_releases();
  ConnectionTable::PhaseList& timed = table_.timed();
  if (timed.empty()) return;
  // After this process was stopped, answers may be waiting that the control thread has not seen yet.
  if (std::ranges::any_of(timed, [now](const Connection& each) { return each.due_ns <= now; })) read_events();
  // One that is overdue may take others out of the list.
  ConnectionTable::PhaseList due;
  for (auto next = timed.begin(); next != timed.end();) {
    const auto each = next++;
    if (each->due_ns <= now) due.splice(due.end(), timed, each);
  }
  due.drain([this](Connection& connection) {
    if (connection.phase == Phase::waiting) {
      enqueue(connection);
    } else if (connection.phase == Phase::accepted) {
      end(connection, {FI_ETIMEDOUT, "it did not finish the handshake"});
    } else {
      on_overdue(connection);
    }
  });
  start_queued();
}

bool Connector::needs_tick() const noexcept {
  const UncancellableLock lock(mutex_);
  return table_.needs_tick();
}

void Connector::on_last_receive(uint32_t key) noexcept {
  const UncancellableLock lock(mutex_);
  Connection* connection = table_.find_connected(key);
  if (connection == nullptr) return;
  connection->last_receive = true;
  announce(*connection);
}

void Connector::on_queue_pair_fault(uint32_t key, const char* what) noexcept {
  const UncancellableLock lock(mutex_);
  Connection* connection = table_.find_connected(key);
  // Disconnecting one that serves a lane could overtake the NAK that tells the initiator which of its
  // requests was bad.
  if (connection != nullptr && !connection->serves_lane()) end(*connection, {FI_EIO, what});
}

void Connector::on_rail_failed(const Rail& rail) noexcept {
  const UncancellableLock lock(mutex_);
  fail_rail(rail);
}

void Connector::fail_rail(const Rail& rail) noexcept {
  PINION_WARN("{} has failed ({}), and {} will not use it again", rail.port.label, rail.failure(),
              hello_.name.text());
  table_.for_each([&](Connection& connection) {
    if (connection.rail != &rail) return;
    // Another rail may reach the peer.
    if (connection.purpose == Purpose::messages && connection.phase < Phase::accepted)
      return suspend(connection, now_ns() + 1);
    end(connection, {FI_EIO, rail.failure()});
  });
  mailbox_.request_poll();
}

Rail* Connector::rail_of(const rdma_cm_id* listener) const noexcept {
  const auto found = std::ranges::find(listeners_, listener, &CmIdHandle::get);
  return found != listeners_.end() ? routes_.rails()[found - listeners_.begin()] : nullptr;
}

void Connector::read_events() noexcept {
  while (const std::optional<CmEvent> event = channel_.next_event()) {
    auto* connection = static_cast<Connection*>(event->id->context);
    if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      on_request(*event);
    } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
      Rail* rail = connection != nullptr ? connection->rail : rail_of(event->id);
      if (rail == nullptr) continue;
      listeners_[rail->index].reset();
      if (rail->mark_failed("the device was removed")) fail_rail(*rail);
    } else if (connection != nullptr) {
      handle(*connection, *event);
    }
  }
  start_queued();
}

void Connector::handle(Connection& connection, const CmEvent& event) noexcept {
  if (event.id == connection.knock.get()) return handle_knock(connection, event);
  if (connection.is_handshaking()) return handle_dial(connection, event);
  switch (event.type) {
    case RDMA_CM_EVENT_ESTABLISHED:
      if (connection.phase == Phase::accepted) establish(connection);
      break;
    case RDMA_CM_EVENT_DISCONNECTED:
      // Only a peer that has the connection can disconnect it.
      if (connection.phase == Phase::accepted) establish(connection);
      [[fallthrough]];
    case RDMA_CM_EVENT_REJECTED:
      end(connection, {FI_ECONNRESET, "it closed the connection or died"});
      break;
    case RDMA_CM_EVENT_UNREACHABLE:
    case RDMA_CM_EVENT_CONNECT_ERROR:
      end(connection, {FI_ECONNRESET, "it did not finish the handshake"});
      break;
    default:
      break;
  }
}

int Connector::make_queue_pair(Connection& connection) noexcept {
  Rail& rail = *connection.rail;
  Device& device = rail.port.device;
  QueuePairShape shape{.cq = rail.cq.handle()};
  if (!connection.serves_lane()) {
    shape.sends = rail.sizing.send_depth;
    shape.inline_data = connection.purpose != Purpose::stripe;
  }
  if (connection.carries_packets()) {
    shape.srq = rail.receives.shared_queue();
    shape.receives = std::min(stream_receives, device.capacity().queue_depth);
  } else if (connection.dialled) {
    shape.pieces = std::min(max_pieces, device.capacity().write_pieces);
  }
  for (;;) {
    connection.qp = device.create_queue_pair(shape, connection.key);
    if (connection.qp.handle) return 0;
    const int error = last_errno();
    // Evicting helps only against memlock. When nothing is left to evict, the cache says why.
    if (error == ENOMEM && memlock_limit() != no_limit && rail.port.cache.make_room(queue_pair_bytes))
      continue;
    PINION_INFO("{} cannot make a queue pair: {}", device.name(), error_text(error));
    return error;
  }
}

std::array<std::byte, private_data_bytes> Connector::make_hello(Connection& connection) noexcept {
  const Rail& rail = *connection.rail;
  Hello hello = hello_;
  hello.rail = rail.index;
  hello.scratch_address = reinterpret_cast<uintptr_t>(rail.sends.scratch().data());
  hello.scratch_key = rail.sends.scratch().keys().rkey;
  hello.packet_bytes = static_cast<uint16_t>(rail.sizing.packet_bytes);
  hello.name = hello_.name.facing(connection.peer);
  hello.purpose = connection.purpose;
  hello.serial = connection.serial = ++last_serial_;
  hello.related = connection.related;
  return encode(hello);
}

PathSettings Connector::agree_path(Connection& connection, ReadDepths offered) const noexcept {
  const DeviceLimits& limits = connection.rail->port.device.capacity();
  connection.reads = {std::min(offered.issued, limits.reads_issued),
                      std::min(offered.served, limits.reads_served)};
  return {connection.reads, ack_timeout_for(adapter_retries_ns),
          connection.rail->sizing.shared_receives ? rnr_timer_shared : rnr_timer_unshared, channel_.tos(),
          service_level_};
}

}  // namespace pinion::verbs
