#include "link/local/local_link.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <vector>

#include "link/local/bell.h"
#include "link/local/local_channel.h"
#include "observe/log.h"

namespace pinion::local {
namespace {

using Mode = LocalChannel::Attention::Mode;

// Rings that are looked at on every poll. All other peers ring the bell.
constexpr size_t max_polled_channels = 32;
// A ring is polled after this many bells with no tick and no sleep between them.
constexpr uint32_t bells_before_polling = 8;

// The peer goes back to ringing, while its ring is still polled for a whole tick.
void start_cooling(LocalChannel& channel) noexcept {
  channel.attention.mode = Mode::cooling;
  channel.attention.active = true;
  channel.set_polled(false);
}

class LocalLink final : public Link {
 public:
  LocalLink(FileDescriptor socket, const Address& name)
      : endpoint_(std::make_unique<LocalEndpoint>(
            std::move(socket), name, create_shared_memory("pinion-endpoint", sizeof(EndpointMemory)))),
        bell_(endpoint_->memory->bell),
        port_(name.port) {}
  ~LocalLink() override;

  [[nodiscard]] LinkKind kind() const noexcept override { return LinkKind::local; }
  void start(LinkListener& listener, TrafficStats& /*stats*/) override {
    endpoint_->listener = &listener;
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
  void on_bell(size_t slot) noexcept;
  bool serve_busy() noexcept;
  void on_news(const News& news) noexcept;
  void on_opened(Connection& connection) noexcept;
  void on_ended(Connection& connection, int error, std::string_view why) noexcept;
  [[nodiscard]] LocalChannel* listed(uint16_t port) const noexcept;
  void finish(LocalChannel& channel, int error = 0, std::string_view reason = {}) noexcept;
  void release(Connection& connection) noexcept;
  [[nodiscard]] bool has_work() noexcept;

  std::unique_ptr<LocalEndpoint> endpoint_;
  Bell& bell_;
  boost::container::static_vector<LocalChannel*, max_polled_channels> polled_;
  // Those that the listener holds.
  std::unordered_map<uint16_t, std::unique_ptr<LocalChannel>> by_port_;
  // Those with a connection. One that we closed stays, owned by `draining`, while the peer may still read
  // packets from our pool.
  struct Slot {
    LocalChannel* channel = nullptr;
    std::unique_ptr<LocalChannel> draining;
  };
  std::vector<Slot> by_slot_;
  uint64_t period_ = 1;  // counts ticks and sleeps
  const uint16_t port_;
  const pid_t owner_ = getpid();
};

// Committed packets are in memory that the peers have mapped, so there is nothing to wait for.
LocalLink::~LocalLink() {
  if (getpid() != owner_) {
    // A forked child shares the rings and sockets with its parent, and must leave them as they are.
    [[maybe_unused]] const LocalEndpoint* inherited = endpoint_.release();
    return;
  }
  for (const auto& [port, channel] : by_port_) channel->stop();
  endpoint_->exposures.revoke_all();
}

Channel* LocalLink::connect(const Address& address) {
  if (address.port == port_ || !address.is_on_this_node() || by_port_.contains(address.port)) return nullptr;
  const auto entry =
      by_port_.emplace(address.port, std::make_unique<LocalChannel>(*endpoint_, address)).first;
  try {
    endpoint_->connector.dial(address.port);
  } catch (...) {
    by_port_.erase(entry);
    throw;
  }
  return entry->second.get();
}

bool LocalLink::poll() noexcept {
  bool happened = false;
  for (LocalChannel* channel : polled_) happened |= channel->poll_peer();
  if (bell_.summary.load(std::memory_order_relaxed) != 0 || !endpoint_->busy.empty() ||
      endpoint_->connector.has_news()) [[unlikely]] {
    happened |= poll_rest();
  }
  return happened;
}

[[gnu::noinline]] bool LocalLink::poll_rest() noexcept {
  bool happened = bell_.summary.load(std::memory_order_relaxed) != 0;
  if (happened) answer_bell(bell_, [this](size_t slot) { on_bell(slot); });
  // Bounded, because a listener that dials again after each refusal makes news as fast as it is taken.
  for (int count = 0; count < 64 && endpoint_->connector.has_news(); ++count) {
    if (const auto news = endpoint_->connector.take_news()) on_news(*news);
    happened = true;
  }
  return serve_busy() || happened;
}

void LocalLink::on_bell(size_t slot) noexcept {
  LocalChannel* channel = slot < by_slot_.size() ? by_slot_[slot].channel : nullptr;
  if (channel == nullptr || !channel->poll_peer() || !channel->is_open()) return;
  LocalChannel::Attention& attention = channel->attention;
  if (std::exchange(attention.period, period_) != period_) attention.streak = 0;
  if (++attention.streak < bells_before_polling || attention.mode == Mode::polled) return;
  if (bell_.sleep.load() != 0) return;  // another thread relies on the bell
  if (attention.mode == Mode::bell) {
    if (polled_.size() == polled_.capacity()) return;
    polled_.push_back(channel);
  }
  attention.mode = Mode::polled;
  channel->set_polled(true);
}

bool LocalLink::serve_busy() noexcept {
  bool happened = false;
  decltype(endpoint_->busy) due;
  due.swap(endpoint_->busy);
  while (!due.empty()) {
    LocalChannel& channel = due.front();
    due.pop_front();
    if (channel.is_closing()) {
      finish(channel);
      happened = true;
    } else {
      happened |= channel.report();
      if (channel.attention.mode == Mode::bell) happened |= channel.poll_peer();
    }
  }
  return happened;
}

void LocalLink::on_news(const News& news) noexcept {
  Connection& connection = *news.connection;
  if (news.opened) {
    try {
      if (by_slot_.size() <= connection.slot) by_slot_.resize(connection.slot + 1);
      LocalChannel* earlier = listed(connection.peer_name.port);
      if (earlier != nullptr && (earlier->is_closing() || earlier->connection() != nullptr)) {
        finish(*earlier, FI_ECONNRESET, "it has connected anew");
      }
      if (listed(connection.peer_name.port) == nullptr) {
        by_port_.emplace(connection.peer_name.port,
                         std::make_unique<LocalChannel>(*endpoint_, connection.peer_name));
      }
    } catch (const std::bad_alloc&) {
      PINION_WARN("out of memory for a connection with port {} of this node", connection.peer_name.port);
      return on_ended(connection, FI_ENOMEM, "out of memory");
    }
    on_opened(connection);
  }
  if (news.ended) on_ended(connection, connection.error, connection.reason);
}

void LocalLink::on_opened(Connection& connection) noexcept {
  LocalChannel& channel = *listed(connection.peer_name.port);
  by_slot_[connection.slot].channel = &channel;
  const bool wanted = !channel.is_closing();
  channel.open(connection);
  if (wanted) endpoint_->listener->on_opened(channel);
  channel.poll_peer();  // its bell may have been answered before it had a channel
}

void LocalLink::on_ended(Connection& connection, int error, std::string_view why) noexcept {
  const uint32_t slot = connection.slot;
  const bool had_channel = slot < by_slot_.size() && by_slot_[slot].channel != nullptr;
  LocalChannel* channel = listed(connection.peer_name.port);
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

LocalChannel* LocalLink::listed(uint16_t port) const noexcept {
  const auto found = by_port_.find(port);
  return found == by_port_.end() ? nullptr : found->second.get();
}

void LocalLink::finish(LocalChannel& channel, int error, std::string_view reason) noexcept {
  const uint16_t port = channel.peer_address.port;
  // Unlisted first: the listener may dial the peer again from on_closed.
  std::unique_ptr<LocalChannel> owned = std::move(by_port_.extract(port).mapped());
  Connection* connection = channel.connection();
  if (connection == nullptr && channel.is_closing()) endpoint_->connector.cancel_dial(port);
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
    if (std::exchange(channel->attention.active, false) || channel->has_packets()) continue;
    if (channel->attention.mode == Mode::polled) {
      start_cooling(*channel);
    } else {
      channel->attention.mode = Mode::bell;
    }
  }
  const auto cold =
      std::ranges::remove(polled_, Mode::bell, [](LocalChannel* channel) { return channel->attention.mode; });
  polled_.erase(cold.begin(), cold.end());
}

// Peers read our requests for the bell without a fence and may miss a new one once. The tick makes up for it.
bool LocalLink::needs_tick() const noexcept {
  return !polled_.empty() || !endpoint_->refused.empty() || !endpoint_->busy.empty() ||
         endpoint_->connector.needs_tick();
}

bool LocalLink::prepare_sleep() noexcept {
  for (LocalChannel* channel : polled_) {
    if (channel->attention.mode == Mode::polled) start_cooling(*channel);
  }
  for (LocalChannel& channel : endpoint_->refused) channel.request_room();
  // Drained before the sleep is announced, so that no wake-up for this sleep is lost.
  endpoint_->connector.drain_wakeups();
  bell_.sleep.store(++period_);
  if (!has_work()) return true;
  // A thread that is asleep already may have just lost its wake-up.
  endpoint_->wake_sleeper();
  return false;
}

bool LocalLink::has_work() noexcept {
  bool has_room = false;
  endpoint_->refused.remove_and_dispose_if(std::mem_fn(&LocalChannel::has_new_room),
                                           [&](LocalChannel* /*channel*/) { has_room = true; });
  return has_room || bell_.summary.load() != 0 || endpoint_->connector.has_news() ||
         std::ranges::any_of(polled_, &LocalChannel::has_packets) ||
         std::any_of(endpoint_->busy.begin(), endpoint_->busy.end(), std::mem_fn(&LocalChannel::has_report));
}

}  // namespace
}  // namespace pinion::local

std::unique_ptr<pinion::Link> pinion::open_local_link(FileDescriptor socket, const Address& name) {
  return std::make_unique<local::LocalLink>(std::move(socket), name);
}
