#include "link/verbs/verbs_link.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint64_t closing_tick_ns = 10 * millisecond_ns;

// The allowance is an estimate: drivers, and other libraries in the process, pin memory of their own.
std::unique_ptr<Resources> make_resources(Device& device, RegistrationCache& cache, Connector& connector,
                                          const Settings& settings) {
  const size_t least_bytes = plan_sizes(device.capacity(), 0).pinned_bytes();
  for (size_t allowance = cache.queue_allowance();;) {
    const Sizing sizing = plan_sizes(device.capacity(), allowance);
    try {
      return std::make_unique<Resources>(device, cache, sizing, connector, settings.peer_timeout_ns);
    } catch (const Error& error) {
      if (error.code() != FI_ENOMEM && error.code() != EPERM) throw;
      if (sizing.pinned_bytes() > least_bytes) {
        allowance = sizing.pinned_bytes() / 2;
      } else if (dynamic_cast<const PinRefused*>(&error) != nullptr || !cache.make_room(least_bytes)) {
        throw;
      }
    }
  }
}

}  // namespace

VerbsLink::VerbsLink(Device& device, RegistrationCache& cache, const Adapter& adapter, Address& name,
                     const Settings& settings)
    : connector_(device, cache, adapter.addresses, name, settings),
      resources_(make_resources(device, cache, connector_, settings)) {
  const Sizing& sizing = resources_->sizing;
  PINION_INFO("listening on {} through {}:{}, with {} receive buffers ({}) and {} send buffers of {} bytes",
              name.text(), adapter.device, adapter.port, sizing.receive_buffers,
              sizing.shared_receives ? "shared" : "dealt out to peers", sizing.send_buffers,
              sizing.packet_bytes);
}

VerbsLink::~VerbsLink() {
  connector_.stop_listening();
  resources_->listener = nullptr;
  if (resources_->stats != nullptr) say_goodbye();
  peers_.clear();
  connector_.shut_down();
}

void VerbsLink::say_goodbye() noexcept {
  for (auto& [identity, peer] : peers_) resources_->schedule(peer);
  do_chores();
  const uint64_t deadline_ns = now_ns() + resources_->peer_timeout_ns;
  for (uint64_t tick_ns = 0; (!peers_.empty() || connector_.has_news()) && now_ns() < deadline_ns;) {
    if (now_ns() >= tick_ns) {
      tick(now_ns());
      tick_ns = now_ns() + closing_tick_ns;
    }
    if (!poll()) pause_briefly();
  }
  const auto stalled =
      std::ranges::count_if(peers_, [](const auto& entry) { return entry.second.has_unsent(); });
  if (stalled != 0) {
    PINION_WARN("an endpoint closed with packets that {} peer(s) did not take within FI_PINION_PEER_TIMEOUT",
                stalled);
  }
}

void VerbsLink::start(LinkListener& listener, TrafficStats& stats) {
  Resources& resources = *resources_;
  resources.listener = &listener;
  resources.stats = &stats;
  resources.sends.set_stats(stats);
  resources.receives.restock(connector_);
  const PinnedBlock& word = resources.sends.word();
  connector_.start({.cq = resources.cq.get(),
                    .srq = resources.receives.shared_queue(),
                    .sends = resources.sizing.send_depth,
                    .receives = max_peer_receives,
                    .inline_data = true},
                   {.word_address = reinterpret_cast<uintptr_t>(word.data()),
                    .word_key = word.keys().rkey,
                    .packet_bytes = static_cast<uint16_t>(resources.sizing.packet_bytes),
                    .capabilities = capabilities_});
}

Peer& VerbsLink::peer_at(const Address& address) {
  const Address identity = address.identity();
  return peers_.try_emplace(identity, *resources_, identity).first->second;
}

Channel* VerbsLink::connect(const Address& address) {
  if (!connector_.can_reach(address)) return nullptr;
  Peer& peer = peer_at(address);
  // A channel that the listener has closed and forgotten stays in use by its lane until that has drained.
  return peer.has_channel() ? nullptr : &peer.connect(address);
}

inline int VerbsLink::fetch_completions() noexcept {
  const int count = ibv_poll_cq(resources_->cq.get(), poll_batch, completions_.data());
  if (count >= 0) [[likely]]
    return count;
  connector_.on_fatal("its completion queue cannot be read");
  return 0;
}

inline void VerbsLink::on_completion(const ibv_wc& completion) noexcept {
  Resources& resources = *resources_;
  Lane* lane = resources.find_lane(completion.qp_num);
  // The opcode is defined only on success.
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV || lane == nullptr ||
      lane->reported == nullptr) {
    return on_unusual_completion(completion);
  }
  const auto slot = static_cast<uint32_t>(completion.wr_id);
  resources.listener->on_packet(*lane->reported, resources.receives.data(slot), completion.byte_len);
  lane->recycle(slot);
}

void VerbsLink::on_unusual_completion(const ibv_wc& completion) noexcept {
  Resources& resources = *resources_;
  Lane* lane = resources.find_lane(completion.qp_num);
  if (lane == nullptr) {
    // The connector announces a queue pair under the same lock as it makes it ready.
    read_news();
    lane = resources.find_lane(completion.qp_num);
  }
  const auto id = std::bit_cast<RequestId>(completion.wr_id);
  if ((id.flags & RequestId::is_send) != 0) {
    if (lane != nullptr && lane->sends.owns(id)) on_request_done(*lane, id, completion.status);
    return;
  }
  const auto slot = static_cast<uint32_t>(completion.wr_id);
  if (lane == nullptr) {
    if (resources.sizing.shared_receives) resources.receives.recycle(slot);
    return;
  }
  if (completion.status != IBV_WC_SUCCESS) {
    lane->on_failed_request(completion.status);
  } else if (completion.opcode != IBV_WC_RECV) {
    lane->retire({EPROTO, "it sent immediate data, which Pinion never does"});
  } else if (lane->channel == nullptr) {
    return lane->hold({slot, completion.byte_len});
  }
  lane->recycle(slot);
}

void VerbsLink::on_request_done(Lane& lane, RequestId id, ibv_wc_status status) noexcept {
  if ((id.flags & RequestId::is_marker) != 0) return lane.on_marker();
  if (status != IBV_WC_SUCCESS) lane.on_failed_request(status);
  const uint32_t confirmed =
      status == IBV_WC_SUCCESS ? lane.sends.on_success(id) : lane.sends.on_error(id, status);
  lane.channel->report(lane, confirmed);
}

bool VerbsLink::poll() noexcept {
  Resources& resources = *resources_;
  if (resources.sends.has_batch()) resources.sends.submit_batch();
  const bool fresh = fetched_ == 0;
  const int count = fresh ? fetch_completions() : std::exchange(fetched_, 0);
  for (int i = 0; i < count; ++i) on_completion(completions_[i]);
  if (count == 0) resources.receives.repost_pending();
  if (!connector_.has_news() && resources.due.empty()) [[likely]]
    return count != 0;
  resources.cq_is_empty = fresh && count < poll_batch;
  read_news();
  do_chores();
  return true;
}

void VerbsLink::read_news() noexcept {
  while (const std::optional<News> news = connector_.take_news()) {
    if (Lane* lane = news->connection->lane) {
      lane->on_news(*news);
    } else {
      adopt(*news);
    }
  }
}

void VerbsLink::adopt(const News& news) noexcept {
  Connection& connection = *news.connection;
  VerbsChannel* dialler = connection.dialler;
  Failure failure = news.failure;
  if (connection.qp.handle) {
    try {
      peer_at(connection.peer).adopt(connection);
      return connection.lane->on_news(news);
    } catch (const std::bad_alloc&) {
      failure = {FI_ENOMEM, "there was no memory for the connection"};
    }
  }
  ReceiveSlots slots = connection.receives;
  if (dialler != nullptr) dialler->on_dial_failed(failure);
  connector_.release(connection);
  resources_->receives.take_back(slots);
}

// Chores that these schedule wait for the next poll, so a listener that reconnects cannot keep us here.
void VerbsLink::do_chores() noexcept {
  const uint64_t now = now_ns();
  decltype(resources_->due) due;
  due.swap(resources_->due);
  while (!due.empty()) {
    auto& peer = static_cast<Peer&>(due.front());
    due.pop_front();
    peer.advance(now);
    if (peer.is_empty()) peers_.erase(Address{peer.identity()});
  }
}

void VerbsLink::tick(uint64_t now) noexcept {
  Resources& resources = *resources_;
  connector_.tick(now);
  resources.cache.collect();
  resources.receives.repost_pending();
  if (resources.sends.tick()) connector_.prompt_poll();
  for (Chore& chore : resources.timed) resources.schedule(chore);
}

bool VerbsLink::needs_tick() const noexcept {
  return !resources_->timed.empty() || resources_->sends.needs_tick() || connector_.needs_tick();
}

int VerbsLink::wait_fd() {
  std::optional<WaitSet>& wait_set = resources_->wait_set;
  if (!wait_set) connector_.set_bell(&wait_set.emplace(resources_->comp_channel->fd).bell());
  return wait_set->fd();
}

bool VerbsLink::prepare_sleep() noexcept {
  Resources& resources = *resources_;
  resources.sends.submit_batch();
  resources.receives.repost_pending();
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(resources.comp_channel.get(), &cq, &context) == 0) ibv_ack_cq_events(cq, 1);
  if (resources.wait_set) resources.wait_set->bell().clear();
  if (ibv_req_notify_cq(resources.cq.get(), 0) != 0)
    connector_.on_fatal("its completion queue cannot be armed");
  // Arming tells only of later entries.
  if (fetched_ == 0) fetched_ = fetch_completions();
  const bool idle = fetched_ == 0 && resources.due.empty() && !connector_.has_news();
  // The events drained above may have been meant for another thread that still sleeps.
  resources.asleep = true;
  if (!idle) resources.wake_sleeper();
  return idle;
}

}  // namespace pinion::verbs
