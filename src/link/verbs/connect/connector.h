// Makes and accepts connections. Handshakes run on the control thread, so they finish while the application
// computes; the endpoint's thread hears of the results as events. Methods are for the endpoint's thread.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "config/settings.h"
#include "core/control_thread.h"
#include "device/path_cache.h"
#include "link/mailbox.h"
#include "link/verbs/connect/connection_table.h"

namespace pinion::verbs {

// How long an adapter repeats a request that is not acknowledged.
inline constexpr uint64_t adapter_retries_ns = 5'000'000'000;

class Connector final : public RailObserver {
 public:
  // Holds the port of `name`; port 0 is replaced by a free one. Throws Error.
  Connector(Address& name, const Settings& settings);
  ~Connector() { shut_down(); }

  // Before start, and the home rail first. Any other listens on a port that this chooses. Throws Error.
  void add_rail(Rail& rail);
  void set_tos(uint8_t tos) noexcept { channel_.set_tos(tos); }  // before start
  // Begins to answer requests. `on_redial` runs on any thread, when a peer waits for this endpoint to poll so
  // that their session can resume. Throws Error.
  void start(uint16_t context, uint8_t features, std::function<void()> on_redial);
  void refuse_new_sessions() noexcept;
  // Ends every connection at once.
  void shut_down() noexcept;

  [[nodiscard]] const Routes& routes() const noexcept { return routes_; }
  // Both come back as events, unless abandoned, and throw bad_alloc. The second is for the session that
  // `first` began. A dial for its packets, and a knock, make one attempt only, which fails with
  // FI_ECONNREFUSED if nothing listens, FI_ECONNRESET if the peer has no such session, and FI_EAGAIN if it is
  // not polling.
  Connection& dial(const Address& peer);
  Connection& dial_for(const Connection& first, Purpose purpose, uint8_t rail, const Address& target,
                       bool patient);
  // A dial that has succeeded meanwhile still comes back as an event.
  void abandon(Connection& dial) noexcept;
  // Data has arrived on an accepted connection.
  void confirm(Connection& connection) noexcept;
  // Moves the queue pair to error and tells the peer.
  void disconnect(Connection& connection) noexcept;
  // Destroys the queue pair through which this peer reaches our regions, unless it came after that serial.
  void stop_serving_rma(Connection& first, uint32_t serial) noexcept;
  // Destroys the queue pairs that serve the peer's lanes, and refuses its dials for this session from now on.
  void end_session(Connection& first) noexcept;
  // The connection stays, as the record of its session, until it is released.
  void destroy_queue_pair(Connection& first) noexcept;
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
  void on_rail_failed(const Rail& rail) noexcept override;

 private:
  // All of these need the lock. connector.cc:
  void announce(Connection& connection) noexcept;
  void establish(Connection& connection) noexcept;
  void end(Connection& connection, Failure failure) noexcept;
  void fail_rail(const Rail& rail) noexcept;
  void drop_served_lanes(Connection& first) noexcept;
  [[nodiscard]] Rail* rail_of(const rdma_cm_id* listener) const noexcept;
  void read_events() noexcept;
  void handle(Connection& connection, const CmEvent& event) noexcept;
  int make_queue_pair(Connection& connection) noexcept;
  std::array<std::byte, private_data_bytes> make_hello(Connection& connection) noexcept;
  PathSettings agree_path(Connection& connection, ReadDepths offered) const noexcept;

  // connector_dial.cc
  void enqueue(Connection& dial) noexcept;
  void start_queued() noexcept;
  bool must_yield(const Connection& dial, uint64_t now) noexcept;
  void attempt(Connection& dial) noexcept;
  int resolve_address(Connection& dial, Address target, CmIdHandle& id) noexcept;
  void handle_dial(Connection& dial, const CmEvent& event) noexcept;
  void request(Connection& dial) noexcept;
  void starve(Connection& dial) noexcept;
  void on_queue_pair_freed() noexcept;
  void on_reply(Connection& dial, const CmEvent& event) noexcept;
  void on_rejection(Connection& dial, const CmEvent& event) noexcept;
  void on_silence(Connection& dial) noexcept;
  void on_unresolved(Connection& dial, int error) noexcept;
  void retry(Connection& dial, Obstacle obstacle, Failure failure) noexcept;
  void suspend(Connection& dial, uint64_t due_ns) noexcept;
  void suspend_dials_to(const Address& peer) noexcept;

  // connector_route.cc
  void await_route(Connection& dial) noexcept;
  void find_routes() noexcept;
  void on_route(Connection& dial) noexcept;
  void on_route_error(Connection& dial, int error) noexcept;
  void on_overdue(Connection& dial) noexcept;
  void handle_knock(Connection& dial, const CmEvent& event) noexcept;

  // connector_accept.cc
  void on_request(const CmEvent& event) noexcept;
  std::optional<Refusal> answer_request(CmIdHandle& id, const CmEvent& event);
  bool is_crossed(const Hello& hello) noexcept;
  Connection* find_session(const Hello& hello) noexcept;
  std::optional<Refusal> answer_redial(CmIdHandle& id, const CmEvent& event, const Hello& hello,
                                       const Connection& first);
  std::optional<Refusal> answer_lane(CmIdHandle& id, const CmEvent& event, const Hello& hello,
                                     Connection& first);
  // Null if there is no queue pair to be had.
  Connection* accept(CmIdHandle& id, const CmEvent& event, const Hello& hello, const Connection* first);

  const uint64_t peer_timeout_ns_;
  const std::optional<uint8_t> service_level_;
  Hello hello_;  // what all our handshakes have in common
  Routes routes_;
  std::function<void()> on_redial_;

  mutable std::mutex mutex_;
  Mailbox<Connection, &Connection::mailbox_hook> mailbox_;
  CmChannel channel_;
  std::vector<CmIdHandle> listeners_;  // by rail; empty for one that has been removed
  PathCache paths_;
  List<Connection, &Connection::wait_hook> unrouted_, querying_;  // for the subnet manager
  List<Connection, &Connection::wait_hook> starved_;              // for a queue pair
  uint64_t refused_ns_ = 0, freed_ns_ = 0;  // when the adapter last refused a dial one, and got one back
  ConnectionTable table_;
  uint32_t last_serial_ = 0;  // Hellos sent
  uint64_t ticked_ns_ = 0;    // shows whether the endpoint is polled
  bool is_closing_ = false;
  ControlWatch watch_;
};

// A dial that is abandoned, unless it is released once it has come back as an event.
struct AbandonDial {
  void operator()(Connection* dial) const noexcept { connector->abandon(*dial); }
  Connector* connector;
};
using PendingDial = std::unique_ptr<Connection, AbandonDial>;

}  // namespace pinion::verbs
