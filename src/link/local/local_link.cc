// Finds the channels that have work, and turns the connector's events into channels.
#include "link/local/local_link.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <vector>

#include "link/local/doorbell.h"
#include "link/local/local_channel.h"
#include "observe/log.h"

namespace pinion::local {
namespace {

using Mode = LocalChannel::Polling::Mode;

// Rings that are looked at on every poll. All other peers ring the doorbell.
constexpr size_t max_polled_channels = 32;
// A ring is polled once its peer has rung this often with no tick and no sleep in between.
constexpr uint32_t rings_before_polling = 8;

// Asks the peer to ring the doorbell again. Its ring is still polled for a whole tick.
void start_cooling(LocalChannel& channel) noexcept {
  channel.polling.mode = Mode::cooling;
  channel.polling.active = true;
  channel.set_polled(false);
}

class LocalLink final : public Link {
 public:
  LocalLink(FileDescriptor socket, const Address& name)
      : endpoint_(std::make_unique<LocalEndpoint>(
            std::move(socket), name, create_shared_memory("pinion-endpoint", sizeof(EndpointMemory)))),
        doorbell_(endpoint_->memory->doorbell),
        identity_(name.identity()) {}
  ~LocalLink() override;

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::local; }
  void set_context(uint16_t context) noexcept override { endpoint_->connector.set_context(context); }
  void start(LinkListener& listener, TrafficStats& /*stats*/) override {
    endpoint_->listener = &listener;
    endpoint_->wake_socket.start(listener);
    endpoint_->connector.start();
  }
  Channel* connect(const Address& address) override;
  bool poll() noexcept override;
  void tick(uint64_t now_ns) noexcept override;
  [[nodiscard]] bool needs_tick() const noexcept override;
  int wait_fd() override { return endpoint_->connector.wait_fd(); }
  bool prepare_sleep() noexcept override;

 private:
  bool poll_rest() noexcept;
  void on_doorbell(size_t slot) noexcept;
  bool serve_busy() noexcept;
  void on_event(const ConnectionEvent& event) noexcept;
  void on_opened(Connection& connection) noexcept;
  void on_ended(Connection& connection, int error, std::string_view why) noexcept;
  [[nodiscard]] LocalChannel* find_channel(const Address& peer) const noexcept;
  void finish(LocalChannel& channel, int error = 0, std::string_view reason = {}) noexcept;
  void release(Connection& connection) noexcept;
  [[nodiscard]] bool has_work() noexcept;

  std::unique_ptr<LocalEndpoint> endpoint_;
  Doorbell& doorbell_;
  boost::container::static_vector<LocalChannel*, max_polled_channels> polled_;
  // The channels that the listener holds, by identity.
  std::unordered_map<Address, std::unique_ptr<LocalChannel>, AddressHash> by_peer_;
  // The channels with a connection. One that we closed stays, owned by `draining`, while the peer may still
  // read packets from our pool.
  struct Slot {
    LocalChannel* channel = nullptr;
    std::unique_ptr<LocalChannel> draining;
  };
  std::vector<Slot> by_slot_;
  uint64_t period_ = 1;  // counts ticks and sleeps
  const Address identity_;
  const pid_t owner_ = getpid();
};

// Committed packets are in memory that the peers have mapped, so there is nothing to wait for.
LocalLink::~LocalLink() {
  if (getpid() != owner_) {
    // A forked child shares the rings and sockets with its parent, and must leave them as they are.
    [[maybe_unused]] const LocalEndpoint* inherited = endpoint_.release();
    return;
  }
  for (const auto& [identity, channel] : by_peer_) channel->stop();
  endpoint_->exposures.revoke();
}

Channel* LocalLink::connect(const Address& address) {
  const Address identity = address.identity();
  if (identity == identity_ || !address.is_on_this_node() || by_peer_.contains(identity)) return nullptr;
  const auto entry = by_peer_.emplace(identity, std::make_unique<LocalChannel>(*endpoint_, address)).first;
  try {
    endpoint_->connector.dial(address);
  } catch (...) {
    by_peer_.erase(entry);
    throw;
  }
  return entry->second.get();
}

bool LocalLink::poll() noexcept {
  bool happened = false;
  for (LocalChannel* channel : polled_) happened |= channel->poll_peer();
  if (doorbell_.summary.load(std::memory_order_relaxed) != 0 || !endpoint_->busy.empty() ||
      endpoint_->connector.has_events()) [[unlikely]] {
    happened |= poll_rest();
  }
  return happened;
}

[[gnu::noinline]] bool LocalLink::poll_rest() noexcept {
  bool happened = doorbell_.summary.load(std::memory_order_relaxed) != 0;
  if (happened) answer_doorbell(doorbell_, [this](size_t slot) { on_doorbell(slot); });
  // Bounded, because a listener that dials again after each refusal makes events as fast as they are taken.
  for (int count = 0; count < 64 && endpoint_->connector.has_events(); ++count) {
    if (const auto event = endpoint_->connector.take_event()) on_event(*event);
    happened = true;
  }
  return serve_busy() || happened;
}

void LocalLink::on_doorbell(size_t slot) noexcept {
  LocalChannel* channel = slot < by_slot_.size() ? by_slot_[slot].channel : nullptr;
  if (channel == nullptr || !channel->poll_peer() || !channel->is_open()) return;
  LocalChannel::Polling& polling = channel->polling;
  if (std::exchange(polling.period, period_) != period_) polling.streak = 0;
  if (++polling.streak < rings_before_polling || polling.mode == Mode::polled) return;
  if (doorbell_.sleep.load() != 0) return;  // another thread relies on the doorbell
  if (polling.mode == Mode::doorbell) {
    if (polled_.size() == polled_.capacity()) return;
    polled_.push_back(channel);
  }
  polling.mode = Mode::polled;
  channel->set_polled(true);
}

bool LocalLink::serve_busy() noexcept {
  bool happened = false;
  endpoint_->busy.drain([&](LocalChannel& channel) {
    if (channel.is_closing()) {
      finish(channel);
      happened = true;
    } else {
      happened |= channel.report();
      if (channel.polling.mode == Mode::doorbell) happened |= channel.poll_peer();
    }
  });
  return happened;
}

void LocalLink::on_event(const ConnectionEvent& event) noexcept {
  Connection& connection = *event.connection;
  if (event.opened) {
    try {
      if (by_slot_.size() <= connection.slot) by_slot_.resize(connection.slot + 1);
      LocalChannel* earlier = find_channel(connection.peer_name);
      if (earlier != nullptr && (earlier->is_closing() || earlier->connection() != nullptr)) {
        finish(*earlier, FI_ECONNRESET, "it has connected anew");
      }
      if (find_channel(connection.peer_name) == nullptr) {
        by_peer_.emplace(connection.peer_name.identity(),
                         std::make_unique<LocalChannel>(*endpoint_, connection.peer_name));
      }
    } catch (const std::bad_alloc&) {
      PINION_WARN("out of memory for a connection with port {} of this node", connection.peer_name.port);
      return on_ended(connection, FI_ENOMEM, "out of memory");
    }
    on_opened(connection);
  }
  if (event.ended) on_ended(connection, connection.error, connection.reason);
}

void LocalLink::on_opened(Connection& connection) noexcept {
  LocalChannel& channel = *find_channel(connection.peer_name);
  by_slot_[connection.slot].channel = &channel;
  const bool wanted = !channel.is_closing();
  channel.open(connection);
  if (wanted) endpoint_->listener->on_opened(channel);
  channel.poll_peer();  // its doorbell may have been answered before it had a channel
}

void LocalLink::on_ended(Connection& connection, int error, std::string_view why) noexcept {
  const uint32_t slot = connection.slot;
  const bool had_channel = slot < by_slot_.size() && by_slot_[slot].channel != nullptr;
  LocalChannel* channel = find_channel(connection.peer_name);
  if (channel == nullptr || channel->connection() != (had_channel ? &connection : nullptr)) {
    return release(connection);
  }
  // Copied, as finishing may release the connection.
  std::array<char, 256> reason{};
  why.copy(reason.data(), reason.size() - 1);
  if (!had_channel) release(connection);
  finish(*channel, error, reason.data());
  if (had_channel && by_slot_[slot].draining) release(connection);
}

LocalChannel* LocalLink::find_channel(const Address& peer) const noexcept {
  const auto found = by_peer_.find(peer.identity());
  return found == by_peer_.end() ? nullptr : found->second.get();
}

void LocalLink::finish(LocalChannel& channel, int error, std::string_view reason) noexcept {
  // Unlisted first: the listener may dial the peer again from on_closed.
  std::unique_ptr<LocalChannel> owned = std::move(by_peer_.extract(channel.peer_address.identity()).mapped());
  Connection* connection = channel.connection();
  if (connection == nullptr && channel.is_closing()) endpoint_->connector.cancel_dial(channel.peer_address);
  polled_.erase(std::remove(polled_.begin(), polled_.end(), &channel), polled_.end());
  channel.finish(error, reason);
  if (connection == nullptr) return;
  channel.collect_room();
  by_slot_[connection->slot].draining = std::move(owned);
  if (!channel.holds_blocks() || channel.has_failed()) release(*connection);
}

void LocalLink::release(Connection& connection) noexcept {
  if (connection.slot < by_slot_.size()) by_slot_[connection.slot] = {};
  endpoint_->connector.release(connection);
}

void LocalLink::tick(uint64_t /*now_ns*/) noexcept {
  ++period_;
  endpoint_->connector.tick();
  for (LocalChannel& channel : endpoint_->busy) channel.rescue_stalled_reads();
  for (LocalChannel* channel : polled_) {
    if (std::exchange(channel->polling.active, false) || channel->has_packets()) continue;
    if (channel->polling.mode == Mode::polled) {
      start_cooling(*channel);
    } else {
      channel->polling.mode = Mode::doorbell;
    }
  }
  const auto cold = std::ranges::remove(polled_, Mode::doorbell,
                                        [](LocalChannel* channel) { return channel->polling.mode; });
  polled_.erase(cold.begin(), cold.end());
}

// Peers read our flags without a fence and may miss a change once. The tick makes up for it.
bool LocalLink::needs_tick() const noexcept {
  return !polled_.empty() || !endpoint_->refused.empty() || !endpoint_->busy.empty() ||
         endpoint_->connector.needs_tick();
}

bool LocalLink::prepare_sleep() noexcept {
  for (LocalChannel* channel : polled_) {
    if (channel->polling.mode == Mode::polled) start_cooling(*channel);
  }
  for (LocalChannel& channel : endpoint_->refused) channel.request_room();
  // Drained before the sleep is announced, so that no wake-up for this sleep is lost.
  endpoint_->connector.drain_wakeups();
  doorbell_.sleep.store(++period_);
  if (!has_work()) return true;
  // A thread that is asleep already may have just lost its wake-up.
  endpoint_->wake_sleeper();
  return false;
}

bool LocalLink::has_work() noexcept {
  bool has_room = false;
  endpoint_->refused.remove_and_dispose_if(std::mem_fn(&LocalChannel::has_new_room),
                                           [&](LocalChannel* /*channel*/) { has_room = true; });
  return has_room || doorbell_.summary.load() != 0 || endpoint_->connector.has_events() ||
         std::ranges::any_of(polled_, &LocalChannel::has_packets) ||
         std::any_of(endpoint_->busy.begin(), endpoint_->busy.end(), std::mem_fn(&LocalChannel::has_report));
}

}  // namespace
}  // namespace pinion::local

std::unique_ptr<pinion::Link> pinion::open_local_link(FileDescriptor socket, const Address& name) {
  return std::make_unique<local::LocalLink>(std::move(socket), name);
}
