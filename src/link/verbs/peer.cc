#include "link/verbs/peer.h"

#include <algorithm>

#include "base/error.h"

namespace pinion::verbs {

Channel& Peer::connect(const Address& address) {
  resources_.schedule(*this);  // also removes this peer again if the rest throws
  auto channel = std::make_unique<VerbsChannel>(resources_, address, *this);
  channel->dial();
  channel_ = std::move(channel);
  return *channel_;
}

void Peer::adopt(Connection& connection) {
  resources_.schedule(*this);
  VerbsChannel* dialler = connection.dialler;
  if (connection.dialled && dialler == nullptr) {
    unwanted_.emplace_back(resources_, connection, *this).retire({});
    return;
  }
  if (connection.purpose == Purpose::messages) lanes_.emplace_back(resources_, connection, *this);
  if (dialler != nullptr) dialler->on_dialled();
}

// A peer connects again only when it has dropped the earlier connection, or is a new process.
void Peer::retire_superseded() noexcept {
  bool superseded = resources_.listener == nullptr;
  for (auto lane = lanes_.rbegin(); lane != lanes_.rend(); ++lane) {
    const bool flushing = resources_.listener == nullptr && lane->channel != nullptr;
    if (superseded && !flushing) lane->retire({FI_ECONNRESET, "it has restarted or connected again"});
    superseded |= lane->is_established();
  }
}

void Peer::open_oldest() noexcept {
  if (lanes_.empty() || resources_.listener == nullptr || (channel_ && !channel_->can_open())) return;
  Lane& lane = lanes_.front();
  // A peer that came and went without a word is not worth failing a channel for.
  const bool matters = lane.holds_packets() || lane.connection().dialled || lane.is_live();
  if (!lane.is_established() || !matters) return;
  if (!channel_) channel_.reset(new (std::nothrow) VerbsChannel(resources_, lane.connection().peer, *this));
  if (channel_) {
    channel_->open(lane);
  } else {
    lane.retire({FI_ENOMEM, "there was no memory for its channel"});
  }
  for (const Lane::HeldPacket& packet : lane.take_held()) {
    if (lane.reported != nullptr) {
      resources_.listener->on_packet(*lane.reported, resources_.receives.data(packet.slot), packet.bytes);
    }
    lane.recycle(packet.slot);
  }
}

// Returns whether it destroyed a lane that the next one may have been waiting for.
bool Peer::destroy_drained(uint64_t now) noexcept {
  unwanted_.remove_if([now](Lane& lane) { return lane.advance(now); });
  return lanes_.remove_if([&](Lane& lane) {
    const bool to_be_opened = lane.channel == nullptr && resources_.listener != nullptr &&
                              (lane.holds_packets() || lane.connection().dialled);
    if (!lane.advance(now) || to_be_opened) return false;
    if (lane.channel != nullptr) lane.channel->detach();
    return true;
  }) != 0;
}

void Peer::report_closed() noexcept {
  // The listener may connect again from inside the call.
  const std::unique_ptr<VerbsChannel> closed = std::move(channel_);
  const Failure failure = closed->failure();
  if (resources_.listener != nullptr) resources_.listener->on_closed(*closed, failure.error, failure.reason);
}

void Peer::advance(uint64_t now) noexcept {
  if (channel_ && resources_.listener == nullptr) channel_->close();
  retire_superseded();
  open_oldest();
  bool changed = destroy_drained(now);
  if (channel_ && channel_->advance(now)) {
    report_closed();
    changed = true;
  }
  if (changed) resources_.schedule(*this);
  const bool waiting = (channel_ && channel_->needs_tick()) || !unwanted_.empty() ||
                       !std::ranges::all_of(lanes_, &Lane::is_live);
  timed_hook.unlink();
  if (waiting) resources_.timed.push_back(*this);
}

}  // namespace pinion::verbs
