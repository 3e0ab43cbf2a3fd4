// Makes and accepts connections. Handshakes run on the control thread, so they finish while the application
// computes; the endpoint's thread hears of the results as events. Methods are for the endpoint's thread.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "config/settings.h"
#include "core/control_thread.h"
#include "link/mailbox.h"
#include "link/verbs/connect/connection_table.h"
#include "link/verbs/connect/routes.h"
#include "memory/cache/registration_cache.h"

namespace pinion::verbs {

class Connector final : public DeviceObserver {
 public:
  // Holds the port of `name`; port 0 is replaced by a free one. Throws Error.
  Connector(Device& device, RegistrationCache& cache, std::vector<Address> addresses, Address& name,
            const Settings& settings);
  ~Connector() { shut_down(); }

  // Begins to answer requests. `hello` has the link's scratch word and packet size. Throws Error.
  void start(const QueuePairShape& messages, const Hello& hello, ReceivePool& receives);
  void stop_listening() noexcept;
  // Ends every connection at once.
  void shut_down() noexcept;

  [[nodiscard]] bool can_reach(const Address& peer) const noexcept { return routes_.reach(peer); }
  // How long a peer may keep a handshake, or a closing channel, waiting.
  [[nodiscard]] uint64_t retry_limit_ns() const noexcept { return 12 * peer_timeout_ns_; }
  // Both come back as events, unless abandoned. They throw bad_alloc.
  Connection& dial(const Address& peer);
  Connection& dial_rma(const Connection& messages);
  // A dial that has succeeded meanwhile still comes back as an event.
  void abandon(Connection& dial) noexcept;
  // Data has arrived on an accepted connection.
  void confirm(Connection& connection) noexcept;
  // Moves the queue pair to error and tells the peer.
  void disconnect(Connection& connection) noexcept;
  // Destroys the queue pair through which this peer reaches our regions.
  void stop_serving_rma(Connection& messages) noexcept;
  // Destroys the queue pair, and the one that served this peer's RMA.
  void release(Connection& connection) noexcept;

  [[nodiscard]] bool has_events() const noexcept { return mailbox_.has_events(); }
  [[nodiscard]] std::optional<ConnectionEvent> take_event() noexcept;
  // Makes the next poll report that something has happened.
  void request_poll() noexcept;
  // Every later event also signals this descriptor.
  void wake_through(int eventfd) noexcept;

  void tick(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;

  void on_last_receive(uint32_t key) noexcept override;
  void on_queue_pair_fault(uint32_t key, const char* what) noexcept override;
  void on_fatal(const char* what) noexcept override;

 private:
  // All of these need the lock. connector.cc:
  void announce(Connection& connection) noexcept;
  void establish(Connection& connection) noexcept;
  void end(Connection& connection, Failure failure) noexcept;
  void fail_all(const char* what) noexcept;
  void read_events() noexcept;
  void handle(Connection& connection, const CmEvent& event) noexcept;
  int make_queue_pair(Connection& connection) noexcept;
  std::array<std::byte, private_data_bytes> make_hello(Connection& connection) noexcept;
  PathSettings agree_path(Connection& connection, ReadDepths offered) const noexcept;

  // connector_dial.cc
  Connection& begin_dial(Purpose purpose, const Address& peer, uint32_t related);
  void start_queued() noexcept;
  bool must_yield(const Connection& dial, uint64_t now) noexcept;
  void attempt(Connection& dial) noexcept;
  void handle_dial(Connection& dial, const CmEvent& event) noexcept;
  void request(Connection& dial) noexcept;
  void on_reply(Connection& dial, const CmEvent& event) noexcept;
  void on_rejection(Connection& dial, const CmEvent& event) noexcept;
  void on_unresolved(Connection& dial, int error) noexcept;
  void retry(Connection& dial, Failure failure, uint64_t retry_limit_ns) noexcept;
  void suspend(Connection& dial, uint64_t due_ns) noexcept;
  void suspend_dials_to(const Address& peer) noexcept;

  // connector_accept.cc
  void on_request(const CmEvent& event) noexcept;
  std::optional<Refusal> answer_request(CmIdHandle& id, const CmEvent& event);
  bool is_crossed(const Hello& hello) noexcept;
  Connection* find_parent(const Hello& hello) noexcept;
  std::optional<Refusal> accept(CmIdHandle& id, const Hello& hello, ReadDepths offered, Connection* parent);

  Device& device_;
  RegistrationCache& cache_;
  const uint64_t peer_timeout_ns_;
  QueuePairShape messages_shape_;
  Hello hello_;  // what all our handshakes have in common
  ReceivePool* receives_ = nullptr;

  mutable std::mutex mutex_;
  Mailbox<Connection, &Connection::mailbox_hook> mailbox_;
  CmChannel channel_;
  CmIdHandle listener_;
  const Routes routes_;  // after `listener_`, which chooses the port
  ConnectionTable table_;
  uint32_t last_serial_ = 0;               // Hellos sent
  std::optional<Failure> device_failure_;  // once the device has failed
  ControlWatch watch_;
};

}  // namespace pinion::verbs
