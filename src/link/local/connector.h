// Makes, accepts and watches an endpoint's connections. The control thread drives it, so that a process
// that is computing still answers; the endpoint collects the results. Every method takes the lock.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/containers/list.h"
#include "core/control_thread.h"
#include "link/local/handshake.h"
#include "link/local/layout.h"
#include "link/local/peer_process.h"
#include "link/local/shared_memory.h"
#include "link/mailbox.h"

namespace pinion::local {

// Once it has opened, the control thread changes only the last group of members.
struct Connection {
  enum class Stage : uint8_t { awaiting_hello, awaiting_redial, awaiting_answer, open, ended };

  [[nodiscard]] Side& own_side() const noexcept { return dialled ? memory->dialler : memory->acceptor; }
  [[nodiscard]] Side& peer_side() const noexcept { return dialled ? memory->acceptor : memory->dialler; }

  uint32_t slot = 0;       // in our doorbell
  uint32_t peer_slot = 0;  // in the peer's
  bool dialled = false;
  Address peer_name;
  pid_t peer_own_pid = 0;  // as its own PID namespace numbers it
  uint16_t peer_context = 0;
  uint16_t features = 0;  // offered by both sides
  FileDescriptor socket;
  PeerProcess process;
  Mapped<ConnectionMemory> memory;
  std::shared_ptr<EndpointMemory> peer_endpoint;

  Stage stage = Stage::awaiting_hello;
  bool opening_unreported = false;
  uint8_t unanswered_dials = 0;  // that the peer hung up on without an answer
  int error = 0;
  std::string reason;  // this and `error` are fixed once it has ended
  ListHook mailbox_hook, waiting_hook, probed_hook;
};

// A connection has opened, ended or both; a dial that fails ends without opening. The endpoint may use
// `connection` until it releases it.
struct ConnectionEvent {
  Connection* connection;
  bool opened, ended;
};

class Connector {
 public:
  // Listens on `socket`, where dials queue until start(). Throws Error.
  Connector(FileDescriptor socket, const Address& name, FileDescriptor endpoint_memory);
  ~Connector();
  void set_context(uint16_t context) noexcept { context_ = context; }  // before start()
  void start();

  // An event of a connection to that peer follows. Throws bad_alloc.
  void dial(const Address& peer);
  void cancel_dial(const Address& peer) noexcept;
  // Tells the peer that we are done. The connection ends when the peer is too.
  void hang_up(Connection& connection) noexcept;
  void release(Connection& connection) noexcept;

  [[nodiscard]] bool has_events() const noexcept { return mailbox_.has_events(); }
  [[nodiscard]] std::optional<ConnectionEvent> take_event() noexcept;
  void tick() noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;

  // Readable after an event, wake() or a byte from a peer, until drain_wakeups(). These take no lock.
  [[nodiscard]] int wait_fd() const noexcept { return sleep_set_.get(); }
  void wake() const noexcept;
  void drain_wakeups() const noexcept;

 private:
  using Waiting = List<Connection, &Connection::waiting_hook>;

  void handle_events();
  void handle_event(Connection& connection);
  void accept_all() noexcept;
  [[nodiscard]] bool refuse_with_spare_descriptor() noexcept;
  void admit(FileDescriptor socket) noexcept;
  void read_hello(Connection& connection) noexcept;
  void answer_hello(Connection& connection, const Received& hello);
  void refuse(int socket, int error, const char* reason) const noexcept;
  void send_hello(Connection& connection) noexcept;
  void read_answer(Connection& connection) noexcept;
  void await_redial(Connection& connection) noexcept;

  Connection& create();
  [[nodiscard]] Connection* current(const Address& peer) const noexcept;
  [[nodiscard]] Handshake handshake(Step step, const Connection& connection) const noexcept;
  void adopt_handshake(Connection& connection, const Received& received);
  void watch(Connection& connection);
  void watch_open(Connection& connection);
  void unwatch(Connection& connection) const noexcept;
  void close_socket(Connection& connection) const noexcept;
  void forget_peer(const Connection& connection) noexcept;
  void mark_open(Connection& connection) noexcept;
  void end(Connection& connection, int error, const char* reason) noexcept;
  void destroy(Connection& connection) noexcept;

  const Address name_;
  uint16_t context_ = 0;
  FileDescriptor listener_, endpoint_memory_;
  FileDescriptor event_set_;  // what the control thread waits on: dials, handshakes, hang-ups and deaths
  FileDescriptor sleep_set_;  // what the endpoint sleeps on: `wakeup_`, and the open sockets
  FileDescriptor wakeup_;
  FileDescriptor spare_;  // given up to refuse a dial when no descriptor is left

  mutable std::mutex mutex_;
  Mailbox<Connection, &Connection::mailbox_hook> mailbox_;
  Waiting silent_;   // accepted and without a hello, oldest first
  Waiting redials_;  // to be dialled at the next tick
  // Without a pidfd, where a forked child that holds the socket would hide its parent's death.
  List<Connection, &Connection::probed_hook> probed_;
  bool accept_failed_ = false;
  std::vector<std::unique_ptr<Connection>> by_slot_;
  std::vector<uint32_t> free_slots_;
  std::unordered_map<Address, Connection*, AddressHash> by_peer_;  // the dial or open connection in use
  MappingTable<EndpointMemory> peer_endpoints_;
  ControlWatch watch_;
};

}  // namespace pinion::local
