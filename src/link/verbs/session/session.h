// The stream of packets between two endpoints. It outlives its queue pairs: when one breaks, both sides drain
// it, tell each other on a new one how many packets have come, and send the rest again. docs/failover.md has
// the reasoning, and test/model/resume.pml a model.
#pragma once

#include <list>

#include "link/verbs/session/backoff.h"
#include "link/verbs/session/connected_qp.h"
#include "link/verbs/session/redialler.h"
#include "link/verbs/session/replay.h"

namespace pinion::verbs {

class Session final : private ReportListener {
 public:
  // Takes over the connection that begins it. `task` is scheduled whenever advance has something to do.
  // Throws bad_alloc.
  Session(LinkContext& context, Connection& first, Task& task);
  ~Session();

  // Only its handshake is of use once its queue pair has gone.
  [[nodiscard]] const Connection& first() const noexcept { return first_; }
  [[nodiscard]] const Paths& paths() const noexcept { return paths_; }
  // The peer is known to have its side of it.
  [[nodiscard]] bool is_confirmed() const noexcept;
  // A peer that came and went without sending anything is not worth failing a channel for.
  [[nodiscard]] bool should_open() const noexcept;
  [[nodiscard]] bool was_opened() const noexcept { return opened_; }
  [[nodiscard]] bool has_ended() const noexcept { return ended_; }
  [[nodiscard]] Failure failure() const noexcept { return failure_; }

  // What happens is reported as `channel`'s, from open() until mute(). Packets that came earlier are kept
  // until deliver_held().
  void open(Channel& channel) noexcept;
  void deliver_held() noexcept;
  void mute() noexcept;

  // Null unless new packets may be sent.
  [[nodiscard]] SendQueue* sends() const noexcept { return ready_; }
  // The queue pair that carries the packets, once both sides have taken it up and while it lives.
  [[nodiscard]] ConnectedQp* running() const noexcept {
    return current_ != nullptr && !awaits_count_ && current_->is_live() ? current_ : nullptr;
  }
  // The queue pair that last carried packets, until it has been drained.
  [[nodiscard]] ConnectedQp* current() const noexcept { return current_; }
  [[nodiscard]] Path last_path() const noexcept { return last_path_; }
  [[nodiscard]] size_t unacknowledged_packets() const noexcept;
  // Makes sure that the peer's adapter has something to acknowledge, a few times a second at most.
  void probe(uint64_t now) noexcept;

  // Sends a report, after which the peer serves that connection for RMA no more. 0 names none.
  void report_dropped(uint32_t serial) noexcept;
  // Whether the peer's adapter has acknowledged every report.
  [[nodiscard]] bool is_up_to_date() const noexcept;

  void on_dial_failed(const Connection& dial, Failure failure) noexcept;
  // Takes over a further connection for its packets, whichever side dialled. Throws bad_alloc.
  void adopt(Connection& connection);

  // The first cause is the one that is kept.
  void end(Failure failure) noexcept;
  // True once it has ended and all its queue pairs have been drained.
  [[nodiscard]] bool advance(uint64_t now) noexcept;
  [[nodiscard]] bool needs_tick() const noexcept;

 private:
  void on_report(const std::optional<Report>& report) noexcept override;
  void resume(uint32_t received) noexcept;
  void note_resumption() noexcept;

  [[nodiscard]] uint32_t rank_of(const ConnectedQp& qp) const noexcept;
  [[nodiscard]] ConnectedQp* successor() noexcept;
  void take_up(ConnectedQp& qp) noexcept;
  void retire_current() noexcept;
  [[nodiscard]] bool post_report() noexcept;
  void send_what_is_due() noexcept;
  void watch(uint64_t now) noexcept;
  void search(Purpose purpose, uint64_t silent_ns, uint64_t now) noexcept;
  [[nodiscard]] bool wants_first_path() const noexcept;

  SendQueue* ready_ = nullptr;
  LinkContext& context_;
  Task& task_;
  Connection& first_;
  Channel* channel_ = nullptr;
  std::list<ConnectedQp> qps_;
  ConnectedQp* current_ = nullptr;
  uint32_t current_rank_ = 0;  // of the last queue pair that was taken up
  uint32_t received_ = 0;      // packets, on the queue pairs before the current one
  uint32_t dropped_rma_ = 0;
  std::optional<uint16_t> unproven_;  // the last request that was sent again, until it has succeeded
  Path last_path_;
  bool confirmed_ = false;
  bool opened_ = false;
  bool awaits_count_ = false;  // the current queue pair has not brought the peer's report yet
  bool report_due_ = false;
  bool warned_ = false;  // that the peer is unreachable
  bool ended_ = false;
  Failure failure_;  // of the last queue pair, and then of the session
  uint64_t next_probe_ns_ = 0;
  uint64_t return_due_ns_ = 0;  // when the first path is worth trying again
  Backoff stalls_, departures_;
  Paths paths_;
  Redialler redialler_;
  Replay replay_;
};

}  // namespace pinion::verbs
