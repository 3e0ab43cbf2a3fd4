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

// The allowance is an estimate: drivers, and other libraries in the process, pin memory of their own.
std::unique_ptr<LinkContext> make_context(Device& device, RegistrationCache& cache, Connector& connector,
                                          const Settings& settings) {
  const size_t least_bytes = plan_sizes(device.capacity(), 0).pinned_bytes();
  for (size_t allowance = cache.queue_allowance();;) {
    const Sizing sizing = plan_sizes(device.capacity(), allowance);
    try {
      return std::make_unique<LinkContext>(device, cache, connector, sizing, settings.peer_timeout_ns);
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
      device_(device),
      cache_(cache),
      adapter_(adapter),
      settings_(settings),
      name_(name) {}

void VerbsLink::allocate() {
  if (context_) return;
  context_ = make_context(device_, cache_, connector_, settings_);
  const Sizing& sizing = context_->sizing;
  PINION_INFO("listening on {} through {}:{}, with {} receive buffers ({}) and {} send buffers of {} bytes",
              name_.text(), adapter_.device, adapter_.port, sizing.receive_buffers,
              sizing.shared_receives ? "shared" : "dealt out to peers", sizing.send_buffers,
              sizing.packet_bytes);
}

VerbsLink::~VerbsLink() {
  cq_events_.reset();
  connector_.stop_listening();
  if (context_ && std::exchange(context_->listener, nullptr) != nullptr) close_gracefully();
  sessions_.clear();
  connector_.shut_down();
}

void VerbsLink::close_gracefully() noexcept {
  for (auto& [identity, session] : sessions_) context_->tasks.schedule(session);
  run_tasks();
  const uint64_t deadline_ns = now_ns() + context_->peer_timeout_ns;
  for (uint64_t tick_ns = 0; (!sessions_.empty() || connector_.has_events()) && now_ns() < deadline_ns;) {
    if (now_ns() >= tick_ns) {
      tick(now_ns());
      tick_ns = now_ns() + closing_tick_ns;
    }
    if (!poll()) pause_briefly();
  }
  const auto stalled =
      std::ranges::count_if(sessions_, [](const auto& entry) { return entry.second.has_unsent(); });
  if (stalled != 0) {
    PINION_WARN("an endpoint closed with packets that {} peer(s) did not take within FI_PINION_PEER_TIMEOUT",
                stalled);
  }
}

void VerbsLink::start(LinkListener& listener, TrafficStats& stats) {
  allocate();
  LinkContext& context = *context_;
  context.listener = &listener;
  context.sends.set_stats(stats);
  context.receives.refill_spares();
  cq_events_.emplace(context.cq, [this, &listener] {
    connector_.request_poll();
    listener.on_wake_request();
  });
  const PinnedBlock& scratch = context.sends.scratch();
  connector_.start({.cq = context.cq.handle(),
                    .srq = context.receives.shared_queue(),
                    .sends = context.sizing.send_depth,
                    .receives = max_peer_receives,
                    .inline_data = true},
                   {.context = endpoint_context_,
                    .scratch_address = reinterpret_cast<uintptr_t>(scratch.data()),
                    .scratch_key = scratch.keys().rkey,
                    .packet_bytes = static_cast<uint16_t>(context.sizing.packet_bytes),
                    .features = features_},
                   context.receives);
}

Session& VerbsLink::session_with(const Address& address) {
  const Address identity = address.identity();
  return sessions_.try_emplace(identity, *context_, identity).first->second;
}

Channel* VerbsLink::connect(const Address& address) {
  if (!connector_.can_reach(address)) return nullptr;
  Session& session = session_with(address);
  // A channel that the listener has closed and forgotten stays until its queue pair has drained.
  return session.has_channel() ? nullptr : &session.connect(address);
}

inline void VerbsLink::on_completion(LinkContext& context, const ibv_wc& completion) noexcept {
  ConnectedQp* qp = context.qps.find(completion.qp_num);
  // The opcode is defined only on success.
  if (completion.status != IBV_WC_SUCCESS || completion.opcode != IBV_WC_RECV || qp == nullptr ||
      !qp->is_reported()) {
    return on_other_completion(completion, qp);
  }
  qp->deliver(context, static_cast<uint32_t>(completion.wr_id), completion.byte_len);
}

void VerbsLink::on_other_completion(const ibv_wc& completion, ConnectedQp* qp) noexcept {
  if (qp == nullptr) {
    // The connector announces a queue pair under the same lock as it makes it ready.
    take_events();
    qp = context_->qps.find(completion.qp_num);
  }
  const auto id = std::bit_cast<RequestId>(completion.wr_id);
  if ((id.flags & RequestId::is_send) != 0) {
    if (qp != nullptr) qp->on_send_completion(id, completion.status);
  } else if (qp != nullptr) {
    qp->on_other_receive(completion);
  } else if (context_->sizing.shared_receives) {
    context_->receives.recycle(static_cast<uint32_t>(completion.wr_id));
  }
}

bool VerbsLink::poll() noexcept {
  LinkContext& context = *context_;
  if (context.sends.has_batch()) context.sends.submit_batch();
  CqPoller& cq = context.cq;
  cq.next_batch();
  if (cq.batch_size() == 0) context.receives.repost_pending();
  for (int i = 0; i < cq.batch_size(); ++i) on_completion(context, cq[i]);
  if (!connector_.has_events() && !context.tasks.has_due()) [[likely]]
    return cq.batch_size() != 0;
  take_events();
  run_tasks();
  return true;
}

void VerbsLink::take_events() noexcept {
  while (const std::optional<ConnectionEvent> event = connector_.take_event()) {
    if (ConnectedQp* qp = qp_for(*event)) qp->on_event(*event);
  }
  // Emptying the mailbox has also used up any request from the control thread for this.
  if (cq_events_) cq_events_->rearm();
}

// A connection's first event hands it to its session. Null if it has no queue pair, and is released here.
ConnectedQp* VerbsLink::qp_for(const ConnectionEvent& event) noexcept {
  Connection& connection = *event.connection;
  Failure failure = event.failure;
  if (const ibv_qp* handle = connection.qp.handle.get()) {
    try {
      if (context_->qps.find(handle->qp_num) == nullptr) session_with(connection.peer).adopt(connection);
      return context_->qps.find(handle->qp_num);
    } catch (const std::bad_alloc&) {
      failure = {FI_ENOMEM, "there was no memory for the connection"};
    }
  }
  if (const auto found = sessions_.find(connection.peer.identity()); found != sessions_.end()) {
    if (VerbsChannel* dialler = found->second.dialler_of(connection)) dialler->on_dial_failed(failure);
  }
  ReceiveSlots slots = connection.receives;
  connector_.release(connection);
  context_->receives.take_back(slots);
  return nullptr;
}

void VerbsLink::run_tasks() noexcept {
  context_->tasks.run_due([this, now = now_ns()](Task& task) {
    auto& session = static_cast<Session&>(task);
    session.advance(now);
    if (session.is_empty()) sessions_.erase(Address{session.identity()});
  });
}

void VerbsLink::tick(uint64_t now) noexcept {
  LinkContext& context = *context_;
  connector_.tick(now);
  context.cache.collect();
  context.receives.repost_pending();
  if (context.sends.tick()) connector_.request_poll();
  context.tasks.tick();
  end_sleep();
}

void VerbsLink::end_sleep() noexcept {
  if (cq_events_ && cq_events_->give_to_control_thread()) context_->tasks.wake_sleeper();
}

bool VerbsLink::has_unsent() const noexcept {
  return std::ranges::any_of(sessions_, [](const auto& entry) { return entry.second.has_unsent(); });
}

bool VerbsLink::needs_tick() const noexcept {
  return context_->tasks.needs_tick() || context_->sends.needs_tick() || connector_.needs_tick();
}

int VerbsLink::wait_fd() {
  if (wait_fd_ < 0) {
    const WaitSet& wait_set = context_->tasks.make_wait_set(context_->cq.event_fd());
    connector_.wake_through(wait_set.bell().fd());
    wait_fd_ = wait_set.fd();
  }
  return wait_fd_;
}

bool VerbsLink::prepare_sleep() noexcept {
  LinkContext& context = *context_;
  context.sends.submit_batch();
  context.receives.repost_pending();
  context.tasks.begin_sleep();
  if (cq_events_) cq_events_->give_to_sleepers();
  // Arming tells only of later completions.
  const bool idle = !context.cq.has_waiting() && !context.tasks.has_due() && !connector_.has_events();
  // The wake-ups that were just drained may have been meant for another thread that still sleeps.
  if (!idle) context.tasks.wake_sleeper();
  return idle;
}

}  // namespace pinion::verbs
