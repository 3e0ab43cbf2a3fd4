// Makes and accepts connections. Handshakes run on the control thread, so they finish while the application
// computes; the endpoint's thread hears of the results as news. Methods are for the endpoint's thread.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "config/settings.h"
#include "core/control_thread.h"
#include "core/wakeup.h"
#include "link/verbs/connection.h"
#include "memory/cache/registration_cache.h"

namespace pinion::verbs {

// A receive request that the connector may post to a new queue pair.
struct SpareReceive {
  uint32_t slot;
  ibv_sge piece;
};

class Connector final : public DeviceObserver {
 public:
  static constexpr uint32_t max_handshakes = 64;
  static constexpr size_t max_spare_receives = 8 * size_t{min_peer_receives};

  // Holds the port of `name`; port 0 is replaced by a free one. Throws Error.
  Connector(Device& device, RegistrationCache& cache, std::vector<Address> addresses, Address& name,
            const Settings& settings);
  ~Connector() { shut_down(); }

  // Begins to answer requests. `hello` has the link's word and packet size. Throws Error.
  void start(const QueuePairShape& messages, const Hello& hello);
  void stop_listening() noexcept;
  // Ends every connection at once.
  void shut_down() noexcept;

  [[nodiscard]] bool can_reach(const Address& peer) const noexcept;
  // How long a peer may keep a handshake, or a closing channel, waiting.
  [[nodiscard]] uint64_t patience_ns() const noexcept { return 12 * peer_timeout_ns_; }
  // Both come back as news, unless abandoned. They throw bad_alloc.
  Connection& dial(const Address& peer);
  Connection& dial_rma(const Connection& messages);
  // A dial that has succeeded meanwhile still comes back as news.
  void abandon(Connection& dial) noexcept;
  // Data has arrived on an accepted connection.
  void confirm(Connection& connection) noexcept;
  // Moves the queue pair to error and tells the peer.
  void disconnect(Connection& connection) noexcept;
  // Destroys the queue pair, and the one that served this peer's RMA.
  void release(Connection& connection) noexcept;

  [[nodiscard]] bool has_news() const noexcept { return has_news_.load(std::memory_order_relaxed); }
  [[nodiscard]] std::optional<News> take_news() noexcept;
  // Makes the next poll report that something has happened.
  void prompt_poll() noexcept;
  // Rung for all later news.
  void set_bell(const Bell* bell) noexcept;
  [[nodiscard]] size_t spare_receives() const noexcept;
  void add_spare_receive(const SpareReceive& spare) noexcept;

  void tick(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;

  void on_last_receive(uint32_t key) noexcept override;
  void on_queue_pair_fault(uint32_t key, const char* what) noexcept override;
  void on_fatal(const char* what) noexcept override;

 private:
  using PeerConnections = List<Connection, &Connection::peer_hook>;
  using PhaseList = List<Connection, &Connection::phase_hook>;

  // connector.cc
  Connection& create(Purpose purpose, const Address& peer, bool dialled);
  void erase(Connection& connection) noexcept;
  PeerConnections* connections_to(const Address& peer) noexcept;
  void set_phase(Connection& connection, Phase phase, uint64_t due_ns = 0) noexcept;
  void announce(Connection& connection) noexcept;
  void wake_endpoint() noexcept;
  void establish(Connection& connection) noexcept;
  void end(Connection& connection, Failure failure) noexcept;
  void break_down(const char* what) noexcept;
  void read_events() noexcept;
  void handle(Connection& connection, const CmEvent& event) noexcept;
  int make_queue_pair(Connection& connection) noexcept;
  void post_spare_receives(Connection& connection) noexcept;
  std::array<std::byte, private_data_bytes> introduce(Connection& connection) noexcept;
  PathSettings agree_path(Connection& connection, ReadDepths offered) const noexcept;

  // connector_dial.cc
  [[nodiscard]] std::optional<Address> source_for(const Address& target) const noexcept;
  [[nodiscard]] Address target_for(const Address& peer) const noexcept;
  Connection& begin_dial(Purpose purpose, const Address& peer, uint32_t related);
  void start_queued() noexcept;
  bool must_yield(const Connection& dial, uint64_t now) noexcept;
  void attempt(Connection& dial) noexcept;
  void handle_dial(Connection& dial, const CmEvent& event) noexcept;
  void request(Connection& dial) noexcept;
  void on_reply(Connection& dial, const CmEvent& event) noexcept;
  void on_rejection(Connection& dial, const CmEvent& event) noexcept;
  void on_unresolved(Connection& dial, int error) noexcept;
  void retry(Connection& dial, Failure failure, uint64_t patience_ns) noexcept;
  void suspend(Connection& dial, uint64_t due_ns) noexcept;
  void suspend_dials_to(const Address& peer) noexcept;

  // connector_accept.cc
  void on_request(const CmEvent& event) noexcept;
  std::optional<Refusal> consider(CmIdHandle& id, const CmEvent& event);
  bool is_crossed(const Hello& hello) noexcept;
  Connection* find_parent(const Hello& hello) noexcept;
  std::optional<Refusal> accept(CmIdHandle& id, const Hello& hello, ReadDepths offered, Connection* parent);

  Device& device_;
  RegistrationCache& cache_;
  const std::vector<Address> addresses_;
  const uint64_t peer_timeout_ns_;
  QueuePairShape messages_shape_;
  Hello hello_;

  std::atomic<bool> has_news_{false};
  mutable std::mutex mutex_;
  CmChannel channel_;
  CmIdHandle listener_;
  std::unordered_map<Address, PeerConnections, AddressHash> peers_;  // of connections for messages
  PhaseList queued_, timed_;
  List<Connection, &Connection::news_hook> news_;
  std::unordered_map<uint32_t, Connection> connections_;
  boost::container::static_vector<SpareReceive, max_spare_receives> spare_receives_;
  uint32_t last_key_ = 0;
  uint32_t last_serial_ = 0;
  uint32_t handshakes_ = 0;
  std::optional<Failure> breakdown_;
  const Bell* bell_ = nullptr;
  ControlWatch watch_;
};

}  // namespace pinion::verbs
