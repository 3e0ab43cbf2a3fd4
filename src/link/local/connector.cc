// The local link's handshake, from both sides, and the end of a connection.
#include "link/local/connector.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "base/os/cancel_state.h"
#include "observe/log.h"

namespace pinion::local {
namespace {

using Stage = Connection::Stage;

constexpr uint32_t listener_tag = max_connections;
constexpr size_t max_silent_sockets = 128;
constexpr uint8_t max_unanswered_dials = 20;

void control(const FileDescriptor& set, int operation, int fd, uint32_t events, uint32_t tag) {
  epoll_event event{.events = events, .data = {.u32 = tag}};
  if (epoll_ctl(set.get(), operation, fd, &event) != 0) throw_system_error("watch a socket");
}

FileDescriptor checked(int fd) {
  if (fd < 0) throw_system_error("open the local link");
  return FileDescriptor(fd);
}

// Runs `step`, and hands what it throws to `failed` as a code and a reason.
void attempt(auto step, auto failed) noexcept {
  try {
    step();
  } catch (const Error& error) {
    failed(error.code(), error.what());
  } catch (const std::exception&) {
    failed(FI_ENOMEM, "out of memory");
  }
}

}  // namespace

Connector::Connector(FileDescriptor socket, const Address& name, FileDescriptor endpoint_memory)
    : name_(name),
      listener_(std::move(socket)),
      endpoint_memory_(std::move(endpoint_memory)),
      event_set_(checked(epoll_create1(EPOLL_CLOEXEC))),
      sleep_set_(checked(epoll_create1(EPOLL_CLOEXEC))),
      wakeup_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))),
      spare_(checked(eventfd(0, EFD_CLOEXEC))) {
  start_listening(listener_);
  // Edge-triggered, so that neither a failing accept nor a hung-up socket makes anybody spin.
  control(event_set_, EPOLL_CTL_ADD, listener_.get(), EPOLLIN | EPOLLET, listener_tag);
  control(sleep_set_, EPOLL_CTL_ADD, wakeup_.get(), EPOLLIN | EPOLLET, wakeup_.get());
  mailbox_.wake_through(wakeup_.get());
}

// Sockets are shut down before they are closed, because a forked child may hold them too.
Connector::~Connector() {
  watch_ = {};
  stop_listening(listener_);
  for (const auto& connection : by_slot_) {
    if (connection) close_socket(*connection);
  }
}

void Connector::start() {
  watch_ = ControlWatch(event_set_.get(), [this] { handle_events(); });
}

void Connector::dial(const Address& peer) {
  const UncancellableLock lock(mutex_);
  if (current(peer) != nullptr) return;
  Connection*& entry = by_peer_[peer.identity()];
  entry = &create();
  entry->dialled = true;
  entry->peer_name = peer;
  send_hello(*entry);
}

// A dial that has failed goes too, so that its event cannot end a later channel to that peer.
void Connector::cancel_dial(const Address& peer) noexcept {
  const UncancellableLock lock(mutex_);
  for (const auto& connection : by_slot_) {
    const bool never_opened = connection && connection->dialled && !connection->peer_endpoint;
    if (never_opened && connection->peer_name.identity() == peer.identity()) destroy(*connection);
  }
}

void Connector::hang_up(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  forget_peer(connection);
  shutdown(connection.socket.get(), SHUT_WR);
}

void Connector::release(Connection& connection) noexcept {
  const UncancellableLock lock(mutex_);
  destroy(connection);
  wake();  // the socket may have held the byte that was to wake a sleeper
}

std::optional<ConnectionEvent> Connector::take_event() noexcept {
  const UncancellableLock lock(mutex_);
  Connection* changed = mailbox_.take();
  if (changed == nullptr) return std::nullopt;
  return ConnectionEvent{changed, std::exchange(changed->opening_unreported, false),
                         changed->stage == Stage::ended};
}

void Connector::tick() noexcept {
  const UncancellableLock lock(mutex_);
  if (accept_failed_) accept_all();
  const auto ended = std::find_if(probed_.begin(), probed_.end(),
                                  [](const Connection& each) { return each.process.has_ended(); });
  if (ended != probed_.end()) handle_event(*ended);
  redials_.drain([this](Connection& connection) { send_hello(connection); });
}

bool Connector::needs_tick() const noexcept {
  const UncancellableLock lock(mutex_);
  return accept_failed_ || !redials_.empty() || !probed_.empty();
}

void Connector::wake() const noexcept {
  const Uncancellable uncancellable;
  eventfd_write(wakeup_.get(), 1);
}

// Only open connections are in the set, and only the endpoint, which is the caller, closes those.
void Connector::drain_wakeups() const noexcept {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(sleep_set_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    const auto fd = static_cast<int>(events[i].data.u32);
    std::array<mmsghdr, 16> discarded{};
    // The eventfd needs no reading: each write is a new edge.
    if (fd != wakeup_.get()) recvmmsg(fd, discarded.data(), discarded.size(), MSG_DONTWAIT, nullptr);
  }
}

void Connector::handle_events() {
  const UncancellableLock lock(mutex_);
  std::array<epoll_event, 32> events{};
  const int count = epoll_wait(event_set_.get(), events.data(), events.size(), 0);
  for (int i = 0; i < count; ++i) {
    const uint32_t tag = events[i].data.u32;
    if (tag == listener_tag) {
      accept_all();
    } else if (by_slot_[tag]) {
      handle_event(*by_slot_[tag]);
    }
  }
}

// An event is only a reason to look: its slot may have been reused since.
void Connector::handle_event(Connection& connection) {
  switch (connection.stage) {
    case Stage::awaiting_hello:
      read_hello(connection);
      break;
    case Stage::awaiting_answer:
      read_answer(connection);
      break;
    case Stage::open:
      if (connection.process.has_ended()) {
        end(connection, FI_ECONNRESET, "its process has ended");
      } else if (connection.process.has_hung_up()) {
        const bool orderly = connection.peer_side().flags.closed.load() != 0;
        end(connection, FI_ECONNRESET, orderly ? "it closed the connection" : "its process has ended");
      }
      break;
    case Stage::awaiting_redial:
    case Stage::ended:
      break;
  }
}

void Connector::accept_all() noexcept {
  while (true) {
    FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      admit(std::move(socket));
    } else if (errno != EMFILE || !refuse_with_spare_descriptor()) {
      const bool had_failed = std::exchange(accept_failed_, errno != EAGAIN);
      if (accept_failed_ && !had_failed)
        mailbox_.request_poll();  // so that the endpoint asks needs_tick() again
      return;
    }
  }
}

bool Connector::refuse_with_spare_descriptor() noexcept {
  spare_.reset();
  FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  const int error = socket ? 0 : errno;
  if (socket) refuse(socket.get(), EMFILE, "this process is out of descriptors; raise `ulimit -n`");
  socket.reset();
  spare_.reset(eventfd(0, EFD_CLOEXEC));
  errno = error;
  return error == 0;
}

void Connector::admit(FileDescriptor socket) noexcept {
  if (silent_.size() >= max_silent_sockets) destroy(silent_.front());  // a real peer dials again
  const int fd = socket.get();
  Connection* connection = nullptr;
  attempt(
      [&] {
        PeerProcess process(fd);
        connection = &create();
        connection->socket = std::move(socket);
        connection->process = std::move(process);
        silent_.push_back(*connection);
        watch(*connection);
        read_hello(*connection);
      },
      [&](int error, const char* reason) {
        refuse(fd, error, reason);
        if (connection != nullptr) destroy(*connection);
      });
}

void Connector::read_hello(Connection& connection) noexcept {
  attempt(
      [&] {
        if (const auto hello = receive_handshake(connection.socket.get())) {
          answer_hello(connection, *hello);
        } else if (connection.process.has_ended()) {
          destroy(connection);
        }
      },
      [&](int error, const char* reason) {
        if (error != FI_ECONNRESET) refuse(connection.socket.get(), error, reason);
        destroy(connection);
      });
}

void Connector::answer_hello(Connection& connection, const Received& hello) {
  const Address& name = hello.handshake.name;
  if (hello.handshake.step != Step::hello || name.identity() == name_.identity()) {
    throw Error(FI_EINVAL, "its handshake is malformed");
  }
  connection.peer_name = name;
  connection.memory = map_shared<ConnectionMemory>(hello.connection_memory);
  adopt_handshake(connection, hello);

  // The peer may have accepted our dial, used it and closed it before it dialled us.
  Connection* earlier = current(name);
  if (earlier != nullptr && earlier->stage == Stage::awaiting_answer) read_answer(*earlier);
  earlier = current(name);
  if (earlier != nullptr && earlier->stage == Stage::awaiting_answer) {
    if (is_lower(name_.facing(name), name)) {
      send_handshake(connection.socket.get(), handshake(Step::crossed, connection));
      destroy(connection);
      return;
    }
    await_redial(*earlier);  // before the welcome, so that the peer can no longer accept it
  }

  Connection*& entry = by_peer_[name.identity()];  // made now, as nothing may throw after the welcome
  watch_open(connection);
  const std::array fds{endpoint_memory_.get()};
  if (!send_handshake(connection.socket.get(), handshake(Step::welcome, connection), fds)) {
    destroy(connection);
    return;
  }
  entry = &connection;
  if (earlier != nullptr && earlier->stage == Stage::open) {
    end(*earlier, FI_ECONNRESET, "it has connected anew");
  } else if (earlier != nullptr) {
    destroy(*earlier);
  }
  mark_open(connection);
}

void Connector::refuse(int socket, int error, const char* reason) const noexcept {
  PINION_WARN("port {} refused a connection from this node: {}", name_.port, reason);
  const bool our_fault = error != FI_EINVAL && error != FI_ECONNREFUSED;
  const Handshake answer{.step = our_fault ? Step::exhausted : Step::refused, .name = name_};
  send(socket, &answer, sizeof answer, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// There is no deadline: a listener that is slow to answer is stopped or starting, and its death is seen.
void Connector::send_hello(Connection& connection) noexcept {
  attempt(
      [&] {
        connection.stage = Stage::awaiting_answer;
        connection.socket = dial_name(connection.peer_name);
        if (!connection.socket) return await_redial(connection);
        connection.process = PeerProcess(connection.socket.get());
        const FileDescriptor memory = create_shared_memory("pinion-connection", sizeof(ConnectionMemory));
        connection.memory = map_shared<ConnectionMemory>(memory);
        watch(connection);
        // A hang-up shows as an event.
        send_handshake(connection.socket.get(), handshake(Step::hello, connection),
                       std::array{endpoint_memory_.get(), memory.get()});
      },
      [&](int error, const char* reason) {
        if (error == ETOOMANYREFS) return await_redial(connection);  // too many hellos are unread
        end(connection, error, reason);
      });
}

void Connector::read_answer(Connection& connection) noexcept {
  attempt(
      [&] {
        const bool ended = connection.process.has_ended();  // asked first: it may answer and then end
        const auto answer = receive_handshake(connection.socket.get());
        if (!answer && ended) throw Error(FI_ECONNREFUSED, "its process has ended");
        if (!answer) return;
        switch (answer->handshake.step) {
          case Step::welcome:
            watch_open(connection);
            adopt_handshake(connection, *answer);
            return mark_open(connection);
          case Step::crossed:
            return await_redial(connection);  // in case the winning dial is cancelled
          case Step::exhausted:
            throw Error(FI_ECONNABORTED, "it is out of descriptors or memory; see its log");
          default:
            throw Error(FI_ECONNABORTED, "it refused the connection; see its log");
        }
      },
      [&](int error, const char* reason) {
        if (error == FI_ECONNRESET && ++connection.unanswered_dials < max_unanswered_dials) {
          return await_redial(connection);
        }
        end(connection, error == FI_EINVAL ? FI_ECONNABORTED : error, reason);
      });
}

void Connector::await_redial(Connection& connection) noexcept {
  close_socket(connection);
  connection.memory.reset();
  connection.stage = Stage::awaiting_redial;
  redials_.push_back(connection);
  mailbox_.request_poll();  // so that the endpoint asks needs_tick() again
}

Connection& Connector::create() {
  auto connection = std::make_unique<Connection>();
  if (free_slots_.empty()) {
    if (by_slot_.size() == max_connections) throw std::bad_alloc();
    free_slots_.reserve(std::bit_ceil(by_slot_.size() + 1));  // so that destroy() never allocates
    by_slot_.emplace_back();
    free_slots_.push_back(by_slot_.size() - 1);
  }
  connection->slot = free_slots_.back();
  free_slots_.pop_back();
  std::unique_ptr<Connection>& owner = by_slot_[connection->slot];
  owner = std::move(connection);
  return *owner;
}

Connection* Connector::current(const Address& peer) const noexcept {
  const auto found = by_peer_.find(peer.identity());
  return found == by_peer_.end() ? nullptr : found->second;
}

Handshake Connector::handshake(Step step, const Connection& connection) const noexcept {
  return {.step = step,
          .context = context_,
          .doorbell_slot = connection.slot,
          .pid = getpid(),
          .name = name_.facing(connection.peer_name)};
}

void Connector::adopt_handshake(Connection& connection, const Received& received) {
  connection.peer_slot = received.handshake.doorbell_slot;
  connection.peer_context = received.handshake.context;
  connection.peer_own_pid = received.handshake.pid;
  connection.features = received.handshake.features & offered_features;
  connection.peer_endpoint = peer_endpoints_.map(received.endpoint_memory);
}

void Connector::watch(Connection& connection) {
  control(event_set_, EPOLL_CTL_ADD, connection.socket.get(), EPOLLIN | EPOLLRDHUP, connection.slot);
  if (connection.process.pidfd() >= 0) {
    control(event_set_, EPOLL_CTL_ADD, connection.process.pidfd(), EPOLLIN, connection.slot);
  } else {
    probed_.push_back(connection);
  }
}

// From now on bytes are wake-ups, which go to a sleeper directly and not through the control thread.
void Connector::watch_open(Connection& connection) {
  control(event_set_, EPOLL_CTL_MOD, connection.socket.get(), EPOLLRDHUP, connection.slot);
}

void Connector::unwatch(Connection& connection) const noexcept {
  connection.probed_hook.unlink();
  epoll_ctl(event_set_.get(), EPOLL_CTL_DEL, connection.socket.get(), nullptr);
  epoll_ctl(event_set_.get(), EPOLL_CTL_DEL, connection.process.pidfd(), nullptr);
}

void Connector::close_socket(Connection& connection) const noexcept {
  if (!connection.socket) return;
  unwatch(connection);
  epoll_ctl(sleep_set_.get(), EPOLL_CTL_DEL, connection.socket.get(), nullptr);
  shutdown(connection.socket.get(), SHUT_RDWR);
  connection.process = {};
  connection.socket.reset();
}

void Connector::forget_peer(const Connection& connection) noexcept {
  const auto found = by_peer_.find(connection.peer_name.identity());
  if (found != by_peer_.end() && (found->second == &connection || found->second == nullptr)) {
    by_peer_.erase(found);
  }
}

void Connector::mark_open(Connection& connection) noexcept {
  connection.stage = Stage::open;
  connection.opening_unreported = true;
  connection.waiting_hook.unlink();
  mailbox_.post(connection);
  const int fd = connection.socket.get();
  attempt([&] { control(sleep_set_, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLET, fd); },
          [&](int error, const char* reason) { end(connection, error, reason); });
}

void Connector::end(Connection& connection, int error, const char* reason) noexcept {
  if (connection.stage == Stage::open) {
    unwatch(connection);
  } else {
    close_socket(connection);
  }
  forget_peer(connection);
  connection.stage = Stage::ended;
  connection.error = error;
  try_allocating([&] { connection.reason = reason; });
  mailbox_.post(connection);
}

void Connector::destroy(Connection& connection) noexcept {
  close_socket(connection);
  forget_peer(connection);
  free_slots_.push_back(connection.slot);
  by_slot_[connection.slot].reset();
}

}  // namespace pinion::local
