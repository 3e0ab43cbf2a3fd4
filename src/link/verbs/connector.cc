// The life of connections, whichever side began them.
#include "link/verbs/connector.h"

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

bool is_handshake(Phase phase) noexcept { return phase == Phase::resolving || phase == Phase::requested; }

// It has no requests and no completions, so the endpoint need not know of it.
bool serves_rma(const Connection& connection) noexcept {
  return connection.purpose == Purpose::rma && !connection.dialled;
}

}  // namespace

Connector::Connector(Device& device, RegistrationCache& cache, std::vector<Address> addresses, Address& name,
                     const Settings& settings)
    : device_(device),
      cache_(cache),
      addresses_(std::move(addresses)),
      peer_timeout_ns_(settings.peer_timeout_ns),
      channel_(settings.tos),
      listener_(channel_.listen(name)) {
  hello_.name = name;
}

void Connector::start(const QueuePairShape& messages, const Hello& hello) {
  const Address name = hello_.name;
  messages_shape_ = messages;
  hello_ = hello;
  hello_.name = name;
  hello_.incarnation = random_u64();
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
  connections_.clear();
}

Connection& Connector::create(Purpose purpose, const Address& peer, bool dialled) {
  PeerConnections* siblings = purpose == Purpose::messages ? &peers_[peer.identity()] : nullptr;
  while (connections_.contains(++last_key_)) {
  }
  Connection& connection = connections_[last_key_];
  connection.key = last_key_;
  connection.purpose = purpose;
  connection.dialled = dialled;
  connection.peer = peer;
  if (siblings != nullptr) siblings->push_back(connection);
  return connection;
}

void Connector::erase(Connection& connection) noexcept {
  set_phase(connection, Phase::ended);
  if (Connection* partner = connection.partner) {
    partner->partner = nullptr;
    if (serves_rma(*partner)) connections_.erase(uint32_t{partner->key});
  }
  const auto siblings = peers_.find(connection.peer.identity());
  connections_.erase(uint32_t{connection.key});
  if (siblings != peers_.end() && siblings->second.empty()) peers_.erase(siblings);
}

Connector::PeerConnections* Connector::connections_to(const Address& peer) noexcept {
  const auto found = peers_.find(peer.identity());
  return found == peers_.end() ? nullptr : &found->second;
}

void Connector::set_phase(Connection& connection, Phase phase, uint64_t due_ns) noexcept {
  if (is_handshake(connection.phase)) --handshakes_;
  if (is_handshake(phase)) ++handshakes_;
  connection.phase = phase;
  connection.due_ns = due_ns;
  connection.phase_hook.unlink();
  if (phase == Phase::queued) queued_.push_back(connection);
  if (due_ns != 0) timed_.push_back(connection);
}

void Connector::announce(Connection& connection) noexcept {
  if (serves_rma(connection)) return;
  if (!connection.news_hook.is_linked()) news_.push_back(connection);
  wake_endpoint();
}

void Connector::wake_endpoint() noexcept {
  has_news_.store(true, std::memory_order_relaxed);
  if (bell_ != nullptr) bell_->ring();
}

void Connector::establish(Connection& connection) noexcept {
  set_phase(connection, Phase::established);
  connection.was_established = true;
  if (connection.purpose == Purpose::messages) suspend_dials_to(connection.peer);
  announce(connection);
}

void Connector::end(Connection& connection, Failure failure) noexcept {
  if (serves_rma(connection)) return erase(connection);
  if (connection.phase == Phase::ended) return;
  if (connection.dialled && !connection.was_established) suspend(connection, 0);
  set_phase(connection, Phase::ended);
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
  set_phase(connection, Phase::ended);
}

void Connector::release(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  erase(connection);
}

std::optional<News> Connector::take_news() noexcept {
  const UncancellableLock lock(mutex_);
  if (news_.empty()) {
    has_news_.store(false, std::memory_order_relaxed);
    return std::nullopt;
  }
  Connection& changed = news_.front();
  news_.pop_front();
  return News{&changed, changed.was_established, changed.phase == Phase::ended, changed.last_receive,
              changed.failure};
}

void Connector::prompt_poll() noexcept {
  const UncancellableLock lock(mutex_);
  wake_endpoint();
}

void Connector::set_bell(const Bell* bell) noexcept {
  const UncancellableLock lock(mutex_);
  bell_ = bell;
}

size_t Connector::spare_receives() const noexcept {
  const UncancellableLock lock(mutex_);
  return spare_receives_.size();
}

void Connector::add_spare_receive(const SpareReceive& spare) noexcept {
  const UncancellableLock lock(mutex_);
  spare_receives_.push_back(spare);
}

void Connector::tick(uint64_t now) noexcept {
  const UncancellableLock lock(mutex_);
  if (timed_.empty()) return;
  // After this process was stopped, answers may be waiting that the control thread has not seen yet.
  if (std::ranges::any_of(timed_, [now](const Connection& timed) { return timed.due_ns <= now; }))
    read_events();
  for (auto next = timed_.begin(); next != timed_.end();) {
    Connection& connection = *next++;
    if (connection.due_ns > now) continue;
    if (connection.phase == Phase::waiting) {
      set_phase(connection, Phase::queued);
    } else if (connection.phase == Phase::accepted) {
      end(connection, {FI_ETIMEDOUT, "it did not finish the handshake"});
    } else {
      retry(connection, {FI_ETIMEDOUT, "it did not answer any connection request"}, patience_ns());
    }
  }
  start_queued();
}

bool Connector::needs_tick() const noexcept {
  const UncancellableLock lock(mutex_);
  return !timed_.empty();
}

void Connector::on_last_receive(uint32_t key) noexcept {
  const UncancellableLock lock(mutex_);
  const auto found = connections_.find(key);
  if (found == connections_.end() || found->second.phase < Phase::accepted) return;
  found->second.last_receive = true;
  announce(found->second);
}

void Connector::on_queue_pair_fault(uint32_t key, const char* what) noexcept {
  const UncancellableLock lock(mutex_);
  const auto found = connections_.find(key);
  if (found == connections_.end() || found->second.phase < Phase::accepted) return;
  // Disconnecting now could overtake the NAK that tells the initiator which of its requests was bad.
  if (!serves_rma(found->second)) end(found->second, {FI_EIO, what});
}

void Connector::on_fatal(const char* what) noexcept {
  const UncancellableLock lock(mutex_);
  break_down(what);
}

void Connector::break_down(const char* what) noexcept {
  if (breakdown_) return;
  PINION_WARN("{} has failed ({}); every connection of port {} ends", device_.name(), what, hello_.name.port);
  breakdown_ = {FI_EIO, what};
  listener_.reset();
  for (auto next = connections_.begin(); next != connections_.end();) {
    end((next++)->second, *breakdown_);
  }
}

void Connector::read_events() noexcept {
  while (const std::optional<CmEvent> event = channel_.next_event()) {
    if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      on_request(*event);
    } else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) {
      break_down("the device was removed");
    } else if (event->id->context != nullptr) {
      handle(*static_cast<Connection*>(event->id->context), *event);
    }
  }
  start_queued();
}

void Connector::handle(Connection& connection, const CmEvent& event) noexcept {
  if (is_handshake(connection.phase)) return handle_dial(connection, event);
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
  if (serves_rma(connection)) {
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

void Connector::post_spare_receives(Connection& connection) noexcept {
  if (connection.purpose != Purpose::messages) return;
  while (!spare_receives_.empty() && connection.receives.size() < min_peer_receives) {
    SpareReceive& spare = spare_receives_.back();
    ibv_recv_wr request{.wr_id = spare.slot, .sg_list = &spare.piece, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    if (ibv_post_recv(connection.qp.handle.get(), &request, &refused) != 0) return;
    connection.receives.push_back(spare.slot);
    spare_receives_.pop_back();
  }
}

std::array<std::byte, private_data_bytes> Connector::introduce(Connection& connection) noexcept {
  Hello hello = hello_;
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
