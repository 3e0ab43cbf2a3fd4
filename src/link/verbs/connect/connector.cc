// The life of connections, whichever side began them.
#include "link/verbs/connect/connector.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/cancel_state.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

// 0.64 ms, and 0.06 ms for the short per-peer queues, which run dry far more often.
constexpr uint8_t rnr_timer_shared = 12;
constexpr uint8_t rnr_timer_unshared = 5;
// What a driver pins for a queue pair, roughly.
constexpr size_t queue_pair_bytes = size_t{32} << 10;

}  // namespace

Connector::Connector(Device& device, RegistrationCache& cache, std::vector<Address> addresses, Address& name,
                     const Settings& settings)
    : device_(device),
      cache_(cache),
      peer_timeout_ns_(settings.peer_timeout_ns),
      channel_(settings.tos),
      listener_(channel_.listen(name)),
      routes_(name, std::move(addresses)) {
  hello_.name = name;
}

void Connector::start(const QueuePairShape& messages, const Hello& hello, ReceivePool& receives) {
  receives_ = &receives;
  const Address name = hello_.name;
  messages_shape_ = messages;
  hello_ = hello;
  hello_.name = name;
  hello_.incarnation = static_cast<uint32_t>(random_u64());
  device_.add_observer(*this);
  watch_ = ControlWatch(channel_.fd(), [this] {
    const UncancellableLock lock(mutex_);
    read_events();
  });
}

void Connector::stop_listening() noexcept {
  const UncancellableLock lock(mutex_);
  listener_.reset();
}

void Connector::shut_down() noexcept {
  watch_ = {};
  device_.remove_observer(*this);
  listener_.reset();
  table_.clear();
}

void Connector::announce(Connection& connection) noexcept {
  if (!connection.serves_rma()) mailbox_.post(connection);
}

void Connector::establish(Connection& connection) noexcept {
  table_.set_phase(connection, Phase::established);
  connection.was_established = true;
  if (connection.purpose == Purpose::messages) suspend_dials_to(connection.peer);
  announce(connection);
}

void Connector::end(Connection& connection, Failure failure) noexcept {
  if (connection.serves_rma()) return table_.erase(connection);
  if (connection.phase == Phase::ended) return;
  if (connection.dialled && !connection.was_established) suspend(connection, 0);
  table_.set_phase(connection, Phase::ended);
  connection.failure = failure;
  announce(connection);
}

void Connector::confirm(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  if (connection.phase != Phase::accepted) return;
  note_established(*connection.id);
  establish(connection);
  start_queued();
}

void Connector::disconnect(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  move_to_error(*connection.qp.handle);
  if (connection.was_established) send_disconnection(*connection.id);
  table_.set_phase(connection, Phase::ended);
}

void Connector::stop_serving_rma(Connection& messages) noexcept {
  const UncancellableLock lock(mutex_);
  if (messages.partner != nullptr) table_.erase(*messages.partner);
}

void Connector::release(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  table_.erase(connection);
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
  ConnectionTable::PhaseList& timed = table_.timed();
  if (timed.empty()) return;
  // After this process was stopped, answers may be waiting that the control thread has not seen yet.
  if (std::ranges::any_of(timed, [now](const Connection& each) { return each.due_ns <= now; })) read_events();
  for (auto next = timed.begin(); next != timed.end();) {
    Connection& connection = *next++;
    if (connection.due_ns > now) continue;
    if (connection.phase == Phase::waiting) {
      table_.set_phase(connection, Phase::queued);
    } else if (connection.phase == Phase::accepted) {
      end(connection, {FI_ETIMEDOUT, "it did not finish the handshake"});
    } else {
      retry(connection, {FI_ETIMEDOUT, "it did not answer any connection request"}, retry_limit_ns());
    }
  }
  start_queued();
}

bool Connector::needs_tick() const noexcept {
  const UncancellableLock lock(mutex_);
  return table_.has_timed();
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
  // Disconnecting one that serves RMA could overtake the NAK that tells the initiator which of its requests
  // was bad.
  if (connection != nullptr && !connection->serves_rma()) end(*connection, {FI_EIO, what});
}

void Connector::on_fatal(const char* what) noexcept {
  const UncancellableLock lock(mutex_);
  fail_all(what);
}

void Connector::fail_all(const char* what) noexcept {
  if (device_failure_) return;
  PINION_WARN("{} has failed ({}); every connection of port {} ends", device_.name(), what, hello_.name.port);
  device_failure_ = {FI_EIO, what};
  listener_.reset();
  table_.for_each([this](Connection& connection) { end(connection, *device_failure_); });
}

void Connector::read_events() noexcept {
  while (const std::optional<CmEvent> event = channel_.next_event()) {
    if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      on_request(*event);
    } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
      fail_all("the device was removed");
    } else if (event->id->context != nullptr) {
      handle(*static_cast<Connection*>(event->id->context), *event);
    }
  }
  start_queued();
}

void Connector::handle(Connection& connection, const CmEvent& event) noexcept {
  if (connection.is_handshaking()) return handle_dial(connection, event);
  switch (event.type) {
    case RDMA_CM_EVENT_ESTABLISHED:
      if (connection.phase == Phase::accepted) establish(connection);
      break;
    case RDMA_CM_EVENT_DISCONNECTED:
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
  QueuePairShape shape = messages_shape_;
  if (connection.serves_rma()) {
    shape = {.cq = shape.cq};
  } else if (connection.purpose == Purpose::rma) {
    shape.srq = nullptr;
    shape.receives = 1;
    shape.pieces = std::min(max_pieces, device_.capacity().write_pieces);
  }
  for (;;) {
    connection.qp = device_.create_queue_pair(shape, connection.key);
    if (connection.qp.handle) return 0;
    const int error = last_errno();
    // When nothing is left to evict, the cache says why.
    if (error == ENOMEM && cache_.make_room(queue_pair_bytes)) continue;
    PINION_INFO("{} cannot make a queue pair: {}", device_.name(), error_text(error));
    return error;
  }
}

std::array<std::byte, private_data_bytes> Connector::make_hello(Connection& connection) noexcept {
  Hello hello = hello_;
  hello.name = hello_.name.facing(connection.peer);
  hello.purpose = connection.purpose;
  hello.serial = connection.serial = ++last_serial_;
  hello.related = connection.related;
  return encode(hello);
}

PathSettings Connector::agree_path(Connection& connection, ReadDepths offered) const noexcept {
  connection.reads = {std::min(offered.issued, device_.capacity().reads_issued),
                      std::min(offered.served, device_.capacity().reads_served)};
  return {connection.reads, ack_timeout_for(peer_timeout_ns_),
          messages_shape_.srq != nullptr ? rnr_timer_shared : rnr_timer_unshared};
}

}  // namespace pinion::verbs
