// Everything that the link holds for one remote endpoint, and the order in which its listener hears of it.
#pragma once

#include <list>
#include <memory>

#include "link/verbs/session/channel.h"

namespace pinion::verbs {

class Session : public Task {
 public:
  Session(LinkContext& context, const Address& identity) noexcept : context_(context), identity_(identity) {}

  [[nodiscard]] const Address& identity() const noexcept { return identity_; }
  [[nodiscard]] bool is_empty() const noexcept { return !channel_ && qps_.empty() && unwanted_.empty(); }
  [[nodiscard]] bool has_channel() const noexcept { return channel_ != nullptr; }
  [[nodiscard]] bool has_unsent() const noexcept { return channel_ && channel_->has_unsent(); }

  // The channel that waits for this dial, or null.
  [[nodiscard]] VerbsChannel* dialler_of(const Connection& connection) const noexcept {
    return channel_ && channel_->is_dialling(connection) ? channel_.get() : nullptr;
  }

  // Both throw bad_alloc.
  Channel& connect(const Address& address);
  void adopt(Connection& connection);
  // Opens, drains and closes whatever is ready for it.
  void advance(uint64_t now) noexcept;

 private:
  void disconnect_superseded() noexcept;
  void open_oldest() noexcept;
  bool destroy_drained(uint64_t now) noexcept;
  void report_closed() noexcept;

  LinkContext& context_;
  Address identity_;
  std::unique_ptr<VerbsChannel> channel_;
  // For messages, oldest first. Only the oldest can be open: a later one waits until it has been drained.
  std::list<ConnectedQp> qps_;
  std::list<ConnectedQp> unwanted_;  // dials that succeeded after their channel had given them up
};

}  // namespace pinion::verbs
