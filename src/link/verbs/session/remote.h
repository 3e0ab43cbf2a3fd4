// Everything that the link holds for one remote address, and the order in which its listener hears of it.
#pragma once

#include <list>
#include <memory>

#include "link/verbs/session/channel.h"

namespace pinion::verbs {

class Remote : public Task {
 public:
  Remote(LinkContext& context, const Address& identity) noexcept : context_(context), identity_(identity) {}

  [[nodiscard]] const Address& identity() const noexcept { return identity_; }
  [[nodiscard]] bool is_empty() const noexcept { return !channel_ && sessions_.empty() && unwanted_.empty(); }
  [[nodiscard]] bool has_channel() const noexcept { return channel_ != nullptr; }
  [[nodiscard]] bool has_unsent() const noexcept { return channel_ && channel_->has_unsent(); }

  // Both throw bad_alloc.
  Channel& connect(const Address& address);
  void adopt(Connection& connection);
  void on_dial_failed(const Connection& dial, Failure failure) noexcept;
  // Opens, resumes, drains and closes whatever is ready for it.
  void advance(uint64_t now) noexcept;

 private:
  [[nodiscard]] Session* session_of(const Connection& connection) noexcept;
  void end_superseded() noexcept;
  void open_oldest() noexcept;
  void report_closed() noexcept;

  LinkContext& context_;
  Address identity_;
  // Oldest first. Only the oldest can be open: a later one waits until that has been drained.
  std::list<Session> sessions_;
  std::unique_ptr<VerbsChannel> channel_;
  std::list<ConnectedQp> unwanted_;  // connections that came after whoever wanted them had given up
};

}  // namespace pinion::verbs
