#include "link/verbs/lane.h"

#include "base/error.h"
#include "base/os/system.h"
#include "observe/log.h"

namespace pinion::verbs {
namespace {

// Some drivers never raise the event.
constexpr uint64_t last_receive_ns = 250 * millisecond_ns;
constexpr uint64_t marker_ns = 2 * second_ns;

Failure failure_of(ibv_wc_status status) noexcept {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
      return {FI_ECONNRESET, "its adapter stopped answering: the node, its port or the network is down"};
    case IBV_WC_WR_FLUSH_ERR:
      return {FI_ECONNRESET, "the connection broke"};
    default:
      return {FI_EIO, ibv_wc_status_str(status)};
  }
}

}  // namespace

Lane::Lane(Resources& resources, Connection& connection, Chore& chore)
    : sends(resources.sends, connection, resources.sizing.send_depth, resources, chore),
      resources_(resources),
      connection_(connection),
      chore_(chore),
      shares_receives_(connection.purpose == Purpose::messages && resources.sizing.shared_receives),
      last_receive_(!shares_receives_),
      slots_(connection.receives) {
  resources.lanes[connection.qp.handle->qp_num] = this;
  connection.lane = this;
  if (connection.purpose != Purpose::messages || shares_receives_) return;
  if (!resources.receives.equip(*connection.qp.handle, slots_)) {
    retire({FI_ENOMEM, "there is no pinned memory left for its receive buffers: raise ulimit -l"});
  }
  resources.receives.restock(resources.connector);
}

Lane::~Lane() {
  sends.stop();
  resources_.lanes.erase(connection_.qp.handle->qp_num);
  resources_.recent_number = 0;
  resources_.recent_lane = nullptr;
  resources_.connector.release(connection_);
  sends.release_all();
  resources_.receives.take_back(slots_);
  if (!shares_receives_) return;
  for (const HeldPacket& packet : held_) resources_.receives.recycle(packet.slot);
}

void Lane::on_news(const News& news) noexcept {
  established_ |= news.established;
  last_receive_ |= news.last_receive;
  if (news.ended) retire(news.failure);
  resources_.schedule(chore_);
}

void Lane::hold(HeldPacket packet) noexcept {
  if (!std::exchange(established_, true)) resources_.connector.confirm(connection_);
  try {
    if (failure_.error == FI_ENOMEM) throw std::bad_alloc();  // none may follow one that was dropped
    held_.push_back(packet);
  } catch (const std::bad_alloc&) {
    retire({});
    failure_ = {FI_ENOMEM, "there was no memory for its first packets"};
    recycle(packet.slot);
  }
  resources_.schedule(chore_);
}

void Lane::recycle_own(uint32_t slot) noexcept {
  if (is_live()) {
    const int error = resources_.receives.post(*connection_.qp.handle, slot);
    if (error == 0) return;
    retire({error, "the adapter refused a receive buffer"});
  }
  ++idle_slots_;
  resources_.schedule(chore_);
}

void Lane::on_failed_request(ibv_wc_status status) noexcept { retire(failure_of(status)); }

void Lane::on_marker() noexcept {
  stage_ = Stage::drained;
  resources_.schedule(chore_);
}

void Lane::retire(Failure failure) noexcept {
  if (!is_live()) return;
  failure_ = failure;
  stage_ = Stage::awaiting_last_receive;
  due_ns_ = now_ns() + last_receive_ns;
  sends.stop();
  resources_.connector.disconnect(connection_);
  resources_.schedule(chore_);
}

// The marker follows the last receive into the one completion queue, so nothing of this lane is behind it.
// Destroying the queue pair any earlier would let the driver drop completions, and their buffers with them.
bool Lane::advance(uint64_t now) noexcept {
  if (is_live()) return false;
  const bool link_is_closing = resources_.listener == nullptr;
  if (stage_ == Stage::awaiting_last_receive) {
    if (!last_receive_ && !link_is_closing && now < due_ns_) return false;
    stage_ = Stage::marking;
    due_ns_ = now + marker_ns;
  }
  if (stage_ == Stage::marking && sends.post_marker()) {
    stage_ = Stage::awaiting_marker;
    due_ns_ = now + marker_ns;
  }
  if (stage_ == Stage::drained && idle_slots_ + held_.size() >= slots_.size()) return true;
  if (now < due_ns_ || !resources_.cq_is_empty) return false;
  PINION_INFO("queue pair {} did not drain in time", connection_.qp.handle->qp_num);
  return true;
}

}  // namespace pinion::verbs
