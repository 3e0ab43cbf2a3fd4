// A queue pair on which this side alone reads or writes: for the application's RMA, or for one rail's share
// of large messages. It is made on first use, and breaks and returns without disturbing the packets.
#pragma once

#include <memory>

#include "link/verbs/session/session.h"

namespace pinion::verbs {

class Lane {
 public:
  // Its transfers are reported as `channel`'s.
  Lane(LinkContext& context, Task& task, Channel& channel, Purpose purpose, uint8_t peer_rail) noexcept
      : context_(context), task_(task), channel_(channel), purpose_(purpose), peer_rail_(peer_rail) {}

  [[nodiscard]] bool serves(Purpose purpose, uint8_t peer_rail) const noexcept {
    return purpose == purpose_ && peer_rail == peer_rail_;
  }
  // Null until it has connected, and again once a broken one has reported all its transfers.
  [[nodiscard]] ConnectedQp* qp() const noexcept { return qp_.get(); }
  // Dials, unless that is under way or has failed lately. False if it is not worth waiting for.
  bool connect(const Session& session) noexcept;

  [[nodiscard]] bool is_dialling(const Connection& connection) const noexcept {
    return dial_.get() == &connection;
  }
  // Throws bad_alloc.
  void on_dialled();
  void on_dial_failed() noexcept;

  void mute() noexcept;
  void end(Failure failure) noexcept;
  // `session` is null once it has ended.
  void advance(Session* session, uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept { return dial_ != nullptr || (qp_ && !qp_->is_live()); }

 private:
  [[nodiscard]] std::optional<Path> choose_path(const Session& session) const noexcept;
  void give_up(uint64_t now) noexcept;

  LinkContext& context_;
  Task& task_;
  Channel& channel_;
  const Purpose purpose_;
  const uint8_t peer_rail_;
  uint8_t failures_ = 0;  // each moves it on to another of our rails
  bool is_down_ = false;  // it has failed, and not connected since
  bool awaits_peer_ = false;
  PendingDial dial_{nullptr, {&context_.connector}};
  std::unique_ptr<ConnectedQp> qp_;
  uint64_t dialled_ns_ = 0, retry_ns_ = 0;
  Backoff backoff_;
};

}  // namespace pinion::verbs
