// Sizing and closing the link, and its poll.
#include "link/verbs/verbs_link.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

constexpr uint64_t closing_tick_ns = 10 * millisecond_ns;
// With less memlock than this for each, rails would leave none for transfers.
constexpr size_t least_rail_bytes = size_t{256} << 10;
// A spare rail seldom carries packets, and a node may have a dozen.
constexpr size_t most_spare_rail_bytes = size_t{2} << 20;

// The allowance is an estimate: drivers, and other libraries in the process, pin memory of their own.
void add_home_rail(LinkContext& context, RailDevice& port, const Address& name, size_t allowance,
                   uint32_t most_packet_bytes) {
  const size_t least_bytes = plan_sizes(port.device.capacity(), 0).pinned_bytes();
  for (;;) {
    Sizing sizing = plan_sizes(port.device.capacity(), allowance);
    sizing.packet_bytes = std::min(sizing.packet_bytes, most_packet_bytes);
    try {
      context.rails.emplace_back(port, 0, name, sizing, context.connector);
      return;
    } catch (const Error& error) {
      if (error.code() != FI_ENOMEM && error.code() != EPERM) throw;
      if (sizing.pinned_bytes() > least_bytes) {
        allowance = sizing.pinned_bytes() / 2;
      } else if (dynamic_cast<const PinRefused*>(&error) != nullptr || !port.cache.make_room(least_bytes)) {
        throw;
      }
    }
  }
}

}  // namespace

VerbsLink::VerbsLink(std::deque<RailDevice>& ports, Address& name, const Settings& settings)
    : connector_(name, settings), context_{connector_, settings}, ports_(ports), name_(name) {}

// A packet may be sent again on any rail, so all have the same size of packet.
void VerbsLink::allocate() {
  if (home_ != nullptr) return;
  const size_t allowance = ports_.front().cache.queue_allowance();
  const size_t count = std::clamp(allowance / least_rail_bytes, size_t{1}, ports_.size());
  uint32_t packet_bytes = UINT32_MAX;
  for (size_t i = 0; i < count; ++i)
    packet_bytes =
        std::min(packet_bytes, plan_sizes(ports_[i].device.capacity(), allowance / count).packet_bytes);
  if (context_.rails.empty()) add_home_rail(context_, ports_.front(), name_, allowance / count, packet_bytes);
  connector_.add_rail(context_.rails.front());
  home_ = &context_.rails.front();
  for (size_t i = 1; i < count; ++i)
    add_spare_rail(ports_[i], std::min(allowance / count, most_spare_rail_bytes));
  if (count < ports_.size()) {
    PINION_WARN(
        "the memlock limit leaves room for {} of {} rails, so the others cannot stand in: raise ulimit -l",
        count, ports_.size());
  }
  for (const Rail& rail : context_.rails) {
    const Sizing& sizing = rail.sizing;
    PINION_INFO("listening on {} through {}, with {} receive buffers ({}) and {} send buffers of {} bytes",
                rail.name.text(), rail.port.label, sizing.receive_buffers,
                sizing.shared_receives ? "shared" : "dealt out to peers", sizing.send_buffers,
                sizing.packet_bytes);
  }
}

void VerbsLink::add_spare_rail(RailDevice& port, size_t allowance_bytes) {
  const size_t index = context_.rails.size();
  const std::optional<Address> address = address_like(port.adapter, name_);
  if (!address) return;
  Sizing sizing = plan_sizes(port.device.capacity(), allowance_bytes);
  sizing.packet_bytes = home_->sizing.packet_bytes;
  try {
    connector_.add_rail(context_.rails.emplace_back(port, index, *address, sizing, connector_));
  } catch (const Error& error) {
    if (context_.rails.size() > index) context_.rails.pop_back();
    PINION_WARN("{} goes without the rail {}: {}", name_.text(), port.label, error.what());
  }
}

VerbsLink::~VerbsLink() {
  for (Rail& rail : context_.rails) rail.cq_events.reset();
  connector_.refuse_new_sessions();
  if (std::exchange(context_.listener, nullptr) != nullptr) close_gracefully();
  remotes_.clear();
  connector_.shut_down();
}

// Each channel gives up on its packets after the peer timeout, and each step of draining has a limit.
void VerbsLink::close_gracefully() noexcept {
  for (auto& [identity, remote] : remotes_) context_.tasks.schedule(remote);
  run_tasks();
  for (uint64_t tick_ns = 0; !remotes_.empty() || connector_.has_events();) {
    if (now_ns() >= tick_ns) {
      tick(now_ns());
      tick_ns = now_ns() + closing_tick_ns;
    }
    if (!poll()) pause_briefly();
  }
}

void VerbsLink::start(LinkListener& listener, TrafficStats& stats) {
  allocate();
  if (rail_stats_.empty()) rail_stats_ = own_rail_stats_ = std::vector<RailStats>(context_.rails.size());
  for (Rail& rail : context_.rails) {
    rail.count_in(stats, rail_stats_[rail.index]);
    rail.receives.refill_spares();
    rail.cq_events.emplace(rail.cq, [this, &listener] {
      connector_.request_poll();
      listener.on_wake_request();
    });
  }
  context_.listener = &listener;
  connector_.start(endpoint_context_, features_, [&listener] { listener.on_wake_request(); });
}

Remote& VerbsLink::remote_at(const Address& address) {
  const Address identity = address.identity();
  return remotes_.try_emplace(identity, context_, identity).first->second;
}

Channel* VerbsLink::connect(const Address& address) {
  if (!connector_.routes().reach(address)) return nullptr;
  Remote& remote = remote_at(address);
  // A channel that the listener has closed and forgotten stays until its queue pair has drained.
  return remote.has_channel() ? nullptr : &remote.connect(address);
}

inline void VerbsLink::on_completion(Rail& rail, const ibv_wc& completion) noexcept {
  ConnectedQp* qp = rail.qps.find(completion.qp_num);
  // The opcode and the flags are defined only on success.
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV ||
      (completion.wc_flags & IBV_WC_WITH_IMM) != 0 || qp == nullptr || !qp->is_reported()) {
    return on_other_completion(rail, completion, qp);
  }
  qp->deliver(*context_.listener, rail, static_cast<uint32_t>(completion.wr_id), completion.byte_len);
}

void VerbsLink::on_other_completion(Rail& rail, const ibv_wc& completion, ConnectedQp* qp) noexcept {
  if (qp == nullptr) {
    // The connector announces a queue pair under the same lock as it makes it ready.
    take_events();
    qp = rail.qps.find(completion.qp_num);
  }
  const auto id = std::bit_cast<RequestId>(completion.wr_id);
  if ((id.flags & RequestId::is_send) != 0) {
    if (qp != nullptr) qp->on_send_completion(id, completion.status);
  } else if (qp != nullptr) {
    qp->on_other_receive(completion);
  } else if (rail.sizing.shared_receives) {
    rail.receives.recycle(static_cast<uint32_t>(completion.wr_id));
  }
}

[[gnu::always_inline]] inline bool VerbsLink::poll(Rail& rail) noexcept {
  if (rail.sends.has_batch()) rail.sends.submit_batch();
  CqPoller& cq = rail.cq;
  cq.next_batch();
  if (cq.batch_size() == 0) rail.receives.repost_pending();
  for (int i = 0; i < cq.batch_size(); ++i) on_completion(rail, cq[i]);
  return cq.batch_size() != 0;
}

bool VerbsLink::poll() noexcept {
  bool moved = poll(*home_);
  for (uint32_t rails = rails_in_use_; rails != 0; rails &= rails - 1)
    [[unlikely]] moved |= poll(context_.rails[std::countr_zero(rails)]);
  if (!connector_.has_events() && !context_.tasks.has_due()) [[likely]]
    return moved;
  take_events();
  run_tasks();
  return true;
}

void VerbsLink::flush() noexcept {
  for (Rail& rail : context_.rails) rail.sends.submit_batch();
}

void VerbsLink::take_events() noexcept {
  while (const std::optional<ConnectionEvent> event = connector_.take_event()) {
    if (ConnectedQp* qp = qp_for(*event)) qp->on_event(*event);
  }
  // Emptying the mailbox has also used up any request from the control thread for this.
  for (Rail& rail : context_.rails) {
    if (rail.cq_events) rail.cq_events->rearm();
  }
}

// A connection's first event hands it to its remote. Null if it has no queue pair, and is released here.
ConnectedQp* VerbsLink::qp_for(const ConnectionEvent& event) noexcept {
  Connection& connection = *event.connection;
  Rail* rail = connection.rail;
  Failure failure = event.failure;
  if (const ibv_qp* handle = connection.qp.handle.get()) {
    try {
      if (rail->qps.find(handle->qp_num) == nullptr) remote_at(connection.peer).adopt(connection);
      return rail->qps.find(handle->qp_num);
    } catch (const std::bad_alloc&) {
      failure = {FI_ENOMEM, "there was no memory for the connection"};
    }
  }
  if (const auto found = remotes_.find(connection.peer.identity()); found != remotes_.end())
    found->second.on_dial_failed(connection, failure);
  ReceiveSlots slots = connection.receives;
  connector_.release(connection);
  if (!slots.empty()) rail->receives.take_back(slots);
  return nullptr;
}

void VerbsLink::run_tasks() noexcept {
  context_.tasks.run_due([this, now = now_ns()](Task& task) {
    auto& remote = static_cast<Remote&>(task);
    remote.advance(now);
    if (remote.is_empty()) remotes_.erase(Address{remote.identity()});
  });
  rails_in_use_ = 0;
  for (const Rail& rail : context_.rails) {
    if (&rail != home_ && !rail.qps.empty()) rails_in_use_ |= 1U << rail.index;
  }
}

void VerbsLink::tick(uint64_t now) noexcept {
  connector_.tick(now);
  for (Rail& rail : context_.rails) {
    rail.port.cache.collect();
    rail.receives.repost_pending();
    if (rail.sends.tick(now)) connector_.request_poll();
    if (rail.failure() != nullptr) rail.set_state(RailState::removed);
  }
  context_.tasks.tick();
  end_sleep();
}

void VerbsLink::end_sleep() noexcept {
  for (Rail& rail : context_.rails) {
    if (rail.cq_events && rail.cq_events->give_to_control_thread()) context_.tasks.wake_sleeper();
  }
}

Surplus VerbsLink::surplus() const noexcept {
  Surplus most;
  for (const Rail& rail : context_.rails) {
    const QueuePairShare& share = rail.port.device.share();
    if (const size_t surplus = share.surplus(); surplus != 0 && !rail.qps.empty())
      most = {std::max(most.channels, surplus), most.is_urgent || share.is_short()};
  }
  return most;
}

bool VerbsLink::has_unsent() const noexcept {
  return std::ranges::any_of(remotes_, [](const auto& entry) { return entry.second.has_unsent(); });
}

bool VerbsLink::needs_tick() const noexcept {
  return context_.tasks.needs_tick() || connector_.needs_tick() ||
         std::ranges::any_of(context_.rails, [](const Rail& rail) { return rail.sends.needs_tick(); });
}

int VerbsLink::wait_fd() {
  if (wait_set_) return wait_set_->fd();
  const Bell& bell = context_.tasks.make_bell();
  WaitSet set("make a descriptor to wait on");
  set.add(bell.fd());
  for (const Rail& rail : context_.rails) set.add(rail.cq.event_fd());
  connector_.wake_through(bell.fd());
  return wait_set_.emplace(std::move(set)).fd();
}

bool VerbsLink::prepare_sleep() noexcept {
  context_.tasks.begin_sleep();
  bool idle = true;
  for (Rail& rail : context_.rails) {
    // The descriptor of a removed device stays readable. Ticks see to what is left on it.
    if (rail.failure() != nullptr) {
      if (wait_set_) wait_set_->remove(rail.cq.event_fd());
    } else if (&rail == home_ || !rail.qps.empty()) {
      rail.sends.submit_batch();
      rail.receives.repost_pending();
      if (rail.cq_events) rail.cq_events->give_to_sleepers();
      // Arming tells only of later completions.
      idle &= !rail.cq.has_waiting();
    }
  }
  idle &= !context_.tasks.has_due() && !connector_.has_events();
  // The wake-ups that were just drained may have been meant for another thread that still sleeps.
  if (!idle) context_.tasks.wake_sleeper();
  return idle;
}

}  // namespace pinion::verbs
