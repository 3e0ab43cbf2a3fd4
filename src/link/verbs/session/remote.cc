// Decides which of a peer's sessions carries its channel, and when that opens and closes.
#include "link/verbs/session/remote.h"

#include <algorithm>

#include "base/error.h"

namespace pinion::verbs {

Channel& Remote::connect(const Address& address) {
  context_.tasks.schedule(*this);  // also removes this peer again if the rest throws
  auto channel = std::make_unique<VerbsChannel>(context_, address, *this);
  channel->dial();
  channel_ = std::move(channel);
  return *channel_;
}

Session* Remote::session_of(const Connection& connection) noexcept {
  const auto found = std::ranges::find(sessions_, connection.first_key,
                                       [](const Session& session) { return session.first().key; });
  return found != sessions_.end() ? &*found : nullptr;
}

void Remote::adopt(Connection& connection) {
  context_.tasks.schedule(*this);
  const bool for_channel = channel_ && channel_->is_dialling(connection);
  if (connection.purpose == Purpose::messages && (for_channel || !connection.dialled)) {
    sessions_.emplace_back(context_, connection, *this);
  } else if (Session* session = connection.carries_packets() ? session_of(connection) : nullptr) {
    session->adopt(connection);
  } else if (!for_channel) {
    ConnectedQp& qp = unwanted_.emplace_back(context_, connection, *this);
    context_.connector.end_session(connection);
    qp.disconnect({});
  }
  if (for_channel) channel_->on_dialled(connection);
}

void Remote::on_dial_failed(const Connection& dial, Failure failure) noexcept {
  context_.tasks.schedule(*this);
  if (channel_ && channel_->is_dialling(dial)) return channel_->on_dial_failed(dial, failure);
  if (Session* session = session_of(dial)) session->on_dial_failed(dial, failure);
}

// A peer begins another session only when it has ended the earlier one, or is a new process.
void Remote::end_superseded() noexcept {
  bool superseded = context_.is_closing();
  for (auto session = sessions_.rbegin(); session != sessions_.rend(); ++session) {
    const bool flushing = context_.is_closing() && session->was_opened();
    if (superseded && !flushing) session->end({FI_ECONNRESET, "it has restarted or connected again"});
    superseded |= session->is_confirmed();
  }
}

void Remote::open_oldest() noexcept {
  if (sessions_.empty() || !sessions_.front().should_open() || (channel_ && !channel_->can_open())) return;
  Session& session = sessions_.front();
  if (!channel_) channel_.reset(new (std::nothrow) VerbsChannel(context_, session.first().peer, *this));
  if (!channel_) return;  // the next tick tries again
  channel_->open(session);
  session.deliver_held();
}

void Remote::report_closed() noexcept {
  // The listener may connect again from inside the call.
  const std::unique_ptr<VerbsChannel> closed = std::move(channel_);
  const Failure failure = closed->failure();
  if (!context_.is_closing()) context_.listener->on_closed(*closed, failure.error, failure.reason);
}

void Remote::advance(uint64_t now) noexcept {
  if (channel_ && context_.is_closing()) channel_->close();
  end_superseded();
  open_oldest();
  unwanted_.remove_if([now](ConnectedQp& qp) { return qp.advance(now); });
  bool changed = sessions_.remove_if([&](Session& session) {
    if (!session.advance(now)) return false;
    if (session.was_opened()) channel_->detach();
    return true;
  }) != 0;
  if (channel_ && channel_->advance(now)) {
    report_closed();
    changed = true;
  }
  if (changed) context_.tasks.schedule(*this);
  context_.tasks.set_timed(*this, (channel_ && channel_->needs_tick()) || !unwanted_.empty() ||
                                      std::ranges::any_of(sessions_, &Session::needs_tick));
}

}  // namespace pinion::verbs
