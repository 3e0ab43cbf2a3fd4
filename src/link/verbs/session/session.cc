// Decides which of a peer's connections carries its channel, and when that opens and closes.
#include "link/verbs/session/session.h"

#include <algorithm>

#include "base/error.h"

namespace pinion::verbs {

Channel& Session::connect(const Address& address) {
  context_.tasks.schedule(*this);  // also removes this peer again if the rest throws
  auto channel = std::make_unique<VerbsChannel>(context_, address, *this);
  channel->dial();
  channel_ = std::move(channel);
  return *channel_;
}

void Session::adopt(Connection& connection) {
  context_.tasks.schedule(*this);
  VerbsChannel* dialler = dialler_of(connection);
  if (connection.dialled && dialler == nullptr) {
    unwanted_.emplace_back(context_, connection, *this).disconnect({});
    return;
  }
  if (connection.purpose == Purpose::messages) qps_.emplace_back(context_, connection, *this);
  if (dialler != nullptr) dialler->on_dialled();
}

// A peer connects again only when it has dropped the earlier connection, or is a new process.
void Session::disconnect_superseded() noexcept {
  bool superseded = context_.is_closing();
  for (auto qp = qps_.rbegin(); qp != qps_.rend(); ++qp) {
    const bool flushing = context_.is_closing() && qp->was_opened();
    if (superseded && !flushing) qp->disconnect({FI_ECONNRESET, "it has restarted or connected again"});
    superseded |= qp->is_established();
  }
}

void Session::open_oldest() noexcept {
  if (qps_.empty() || context_.is_closing() || (channel_ && !channel_->can_open())) return;
  ConnectedQp& qp = qps_.front();
  // A peer that came and went without sending anything is not worth failing a channel for.
  const bool matters = qp.holds_packets() || qp.connection().dialled || qp.is_live();
  if (!qp.is_established() || !matters) return;
  if (!channel_) channel_.reset(new (std::nothrow) VerbsChannel(context_, qp.connection().peer, *this));
  if (channel_) {
    channel_->open(qp);
  } else {
    qp.disconnect({FI_ENOMEM, "there was no memory for its channel"});
  }
  qp.deliver_held();
}

// Returns whether it destroyed a queue pair that the next one may have been waiting for.
bool Session::destroy_drained(uint64_t now) noexcept {
  unwanted_.remove_if([now](ConnectedQp& qp) { return qp.advance(now); });
  return qps_.remove_if([&](ConnectedQp& qp) {
    const bool to_be_opened =
        !qp.was_opened() && !context_.is_closing() && (qp.holds_packets() || qp.connection().dialled);
    if (!qp.advance(now) || to_be_opened) return false;
    if (qp.was_opened()) channel_->detach();
    return true;
  }) != 0;
}

void Session::report_closed() noexcept {
  // The listener may connect again from inside the call.
  const std::unique_ptr<VerbsChannel> closed = std::move(channel_);
  const Failure failure = closed->failure();
  if (!context_.is_closing()) context_.listener->on_closed(*closed, failure.error, failure.reason);
}

void Session::advance(uint64_t now) noexcept {
  if (channel_ && context_.is_closing()) channel_->close();
  disconnect_superseded();
  open_oldest();
  bool changed = destroy_drained(now);
  if (channel_ && channel_->advance(now)) {
    report_closed();
    changed = true;
  }
  if (changed) context_.tasks.schedule(*this);
  const bool waiting = (channel_ && channel_->needs_tick()) || !unwanted_.empty() ||
                       !std::ranges::all_of(qps_, &ConnectedQp::is_live);
  context_.tasks.set_timed(*this, waiting);
}

}  // namespace pinion::verbs
