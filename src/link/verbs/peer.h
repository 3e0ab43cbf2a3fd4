// Everything that the link holds for one remote endpoint, and the order in which its listener hears of it.
#pragma once

#include <list>
#include <memory>

#include "link/verbs/channel.h"

namespace pinion::verbs {

class Peer : public Chore {
 public:
  Peer(Resources& resources, const Address& identity) noexcept : resources_(resources), identity_(identity) {}

  [[nodiscard]] const Address& identity() const noexcept { return identity_; }
  [[nodiscard]] bool is_empty() const noexcept { return !channel_ && lanes_.empty() && unwanted_.empty(); }
  [[nodiscard]] bool has_channel() const noexcept { return channel_ != nullptr; }
  [[nodiscard]] bool has_unsent() const noexcept { return channel_ && channel_->has_unsent(); }

  // Both throw bad_alloc.
  Channel& connect(const Address& address);
  void adopt(Connection& connection);
  // Opens, retires and closes whatever is ready for it.
  void advance(uint64_t now) noexcept;

 private:
  void retire_superseded() noexcept;
  void open_oldest() noexcept;
  bool destroy_drained(uint64_t now) noexcept;
  void report_closed() noexcept;

  Resources& resources_;
  Address identity_;
  std::unique_ptr<VerbsChannel> channel_;
  // For messages, oldest first. Only the oldest can be open: a later one waits until it has been retired.
  std::list<Lane> lanes_;
  std::list<Lane> unwanted_;  // dials that succeeded after their channel had given them up
};

}  // namespace pinion::verbs
