// A connected queue pair, from when the endpoint's thread learns of it until it has been drained.
#pragma once

#include <algorithm>
#include <vector>

#include "link/verbs/queue/transfers.h"
#include "link/verbs/session/link_context.h"
#include "link/verbs/session/report.h"

namespace pinion::verbs {

class ReportListener {
 public:
  // Empty if it was malformed. The packets behind it have not been delivered yet.
  virtual void on_report(const std::optional<Report>& report) noexcept = 0;

 protected:
  ~ReportListener() = default;
};

class ConnectedQp {
 public:
  // Takes over the connection. `task` is scheduled whenever its state changes. Throws bad_alloc.
  ConnectedQp(LinkContext& context, Connection& connection, Task& task);
  // Destroys the queue pair, and only then releases buffers and pins.
  ~ConnectedQp();

  [[nodiscard]] Connection& connection() const noexcept { return connection_; }
  [[nodiscard]] Rail& rail() const noexcept { return rail_; }
  [[nodiscard]] bool is_live() const noexcept { return stage_ == Stage::live; }
  [[nodiscard]] bool is_established() const noexcept { return established_; }
  [[nodiscard]] Failure failure() const noexcept { return failure_; }

  [[nodiscard]] SendQueue& sends() noexcept { return sends_; }
  [[nodiscard]] const SendQueue& sends() const noexcept { return sends_; }
  [[nodiscard]] Transfers& transfers() noexcept { return transfers_; }
  [[nodiscard]] bool has_unsent() const noexcept { return is_live() && sends_.in_flight() != 0; }
  // Whether a completion is overdue by `patience_ns`, beyond what a slow network would take for the bytes.
  [[nodiscard]] bool is_stalled(uint64_t patience_ns, uint64_t now) const noexcept;
  // Packets since open(), whether or not they were reported.
  [[nodiscard]] uint32_t received() const noexcept { return received_; }
  void schedule_at_completions(bool wanted) noexcept { schedules_at_completions_ = wanted; }

  // What happens here is reported as `channel`'s, from open() until mute(). Either may be null.
  void open(Channel* channel, ReportListener* reports) noexcept {
    reported_ = channel;
    reports_ = reports;
    opened_ = true;
  }
  void mute() noexcept { reported_ = nullptr; }
  [[nodiscard]] bool is_reported() const noexcept { return reported_ != nullptr; }

  void on_event(const ConnectionEvent& event) noexcept;
  // Only while is_reported(). The poll passes what it has at hand, which saves loading ours.
  void deliver(LinkListener& listener, Rail& rail, uint32_t slot, uint32_t bytes) noexcept {
    ++received_;
    listener.on_packet(*reported_, rail.receives.data(slot), bytes);
    recycle(slot);
  }
  // Any other receive: a report, a wake request, one that failed, or one that came before open() or after
  // mute().
  void on_other_receive(const ibv_wc& completion) noexcept;
  void on_send_completion(RequestId id, ibv_wc_status status) noexcept;
  // Packets that came before open() are kept until this call.
  void deliver_held() noexcept;
  [[nodiscard]] bool holds_packets() const noexcept {
    return !std::ranges::all_of(held_, &HeldPacket::is_report);
  }

  // Disconnects and begins to drain. The first cause is the one that is kept.
  void disconnect(Failure failure) noexcept;
  // Takes the next steps of draining, and returns true once it may be destroyed.
  [[nodiscard]] bool advance(uint64_t now) noexcept;
  // After that: reports how each remaining transfer ended.
  void report_remaining() noexcept;
  // Blocks until the adapter has finished or flushed every request, or until the deadline. Reports nothing.
  void wait_until_idle(uint64_t deadline_ns) noexcept;

 private:
  enum class Stage : uint8_t {
    live,
    awaiting_last_receive,
    posting_drain,
    awaiting_drain,
    drained,
    finished
  };

  struct HeldPacket {
    uint32_t slot;
    uint32_t bytes;
    bool is_report;
  };

  [[nodiscard]] uint32_t number() const noexcept { return connection_.qp.handle->qp_num; }
  void hold(HeldPacket packet) noexcept;
  void take(HeldPacket packet) noexcept;
  // Posts the buffer of a finished receive again.
  void recycle(uint32_t slot) noexcept {
    if (shares_receives_) [[likely]]
      return rail_.receives.recycle(slot);
    recycle_own(slot);
  }
  void recycle_own(uint32_t slot) noexcept;
  void look_for_burst() noexcept;
  void finish(Work& work, int error) noexcept;
  void schedule() noexcept { context_.tasks.schedule(task_); }

  SendQueue sends_;
  Transfers transfers_;
  Channel* reported_ = nullptr;
  uint32_t received_ = 0;
  Rail& rail_;
  ReportListener* reports_ = nullptr;
  LinkContext& context_;
  Connection& connection_;
  Task& task_;
  const bool shares_receives_;
  Stage stage_ = Stage::live;
  bool established_ = false;
  bool opened_ = false;
  bool has_seen_burst_ = false;
  bool schedules_at_completions_ = false;
  bool last_receive_;    // no more buffers will be taken from the shared queue
  uint64_t due_ns_ = 0;  // when this stage of draining is given up
  Failure failure_;
  ReceiveSlots slots_;                  // its own receive buffers, without a shared queue
  std::vector<uint32_t> stream_slots_;  // more of them, once its peer has sent a burst
  size_t idle_slots_ = 0;               // those that will not be posted again
  std::vector<HeldPacket> held_;
};

}  // namespace pinion::verbs
