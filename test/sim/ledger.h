// Posts operations, and checks every completion against what was posted: data, order, and exactly one end for
// each. What it finds wrong becomes a violation of the world.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "test/sim/rank.h"

namespace pinion::sim {

struct SendPlan {
  size_t length = 8;
  std::optional<uint64_t> tag = 0;  // empty for an untagged message
  uint64_t flags = FI_COMPLETION;
  size_t pieces = 1;
};

struct ReceivePlan {
  size_t capacity = 8;  // at least 8, which is how a message is recognised
  const Seat* from = nullptr;
  std::optional<uint64_t> tag = 0;
  uint64_t ignore = 0;
  uint64_t flags = 0;  // FI_MULTI_RECV, FI_PEEK, or FI_PEEK with FI_CLAIM, after which the claim follows
  size_t pieces = 1;
};

enum class KeyFault : uint8_t { none, wrong_key, out_of_range, wrong_rights, closed };

struct RmaPlan {
  size_t length = 8;  // at least 8
  uint64_t flags = FI_WRITE | FI_DELIVERY_COMPLETE;
  size_t pieces = 1;
  KeyFault fault = KeyFault::none;
  bool counted = false, pinned = true;
};

struct AtomicPlan {
  enum class Form : uint8_t { add, fetch_add, compare_swap, read } form = Form::add;
  size_t words = 1;
  uint64_t flags = 0;
};

class Ledger {
 public:
  static constexpr size_t max_atomic_words = 3000;

  struct Tally {
    uint64_t received = 0, failed = 0, refused_keys = 0, truncated = 0;
  };

  // Each returns false, with nothing posted, on FI_EAGAIN.
  bool send(Rank& rank, Seat& to, const SendPlan& plan = {});
  bool receive(Rank& rank, const ReceivePlan& plan = {});
  bool rma(Rank& rank, Seat& to, const RmaPlan& plan = {});
  bool atomic(Rank& rank, Seat& to, const AtomicPlan& plan = {});
  void cancel_one_receive(Rank& rank);
  void cancel_all_receives();
  // Closes the region that some transfer is using.
  void revoke_one_window();

  // Reads the rank's completions. Returns whether there were any.
  bool reap(Rank& rank);
  // Ends the writes whose data has appeared since they completed.
  void settle_writes();
  // The rank has closed, and dropped its operations.
  void abandon(Rank& rank);

  // From now on, operations with this seat, or between these two, may fail and their messages be lost.
  void excuse(const Seat& seat) { excused_seats_.insert(seat.number); }
  void excuse(const Seat& a, const Seat& b) { excused_pairs_.insert(std::minmax(a.number, b.number)); }

  // No operation but a receive is under way, and each message that must arrive has.
  [[nodiscard]] bool is_settled() const;
  [[nodiscard]] size_t live_operations() const { return live_.size(); }
  [[nodiscard]] size_t live_transmits(const Rank& rank) const;
  [[nodiscard]] size_t live_receives(const Rank& rank) const;
  [[nodiscard]] size_t live_catch_alls(const Rank& rank, bool tagged) const;
  // Of the oldest few that have not arrived at this seat.
  [[nodiscard]] size_t largest_next_message(const Seat& to) const;
  [[nodiscard]] bool awaits(const Rank& rank, const Seat& from) const;
  [[nodiscard]] std::string describe_unsettled() const;
  [[nodiscard]] const Tally& tally() const { return tally_; }
  // Checks order and atomic sums, then forgets the history and the excuses. Nothing may be under way.
  void close_books();

 private:
  enum class Kind : uint8_t { send, receive, write, read, atomic };

  struct Operation {
    uint64_t id;
    Kind kind;
    Rank* rank;
    const Seat* peer;
    uint64_t flags;
    size_t length;
    std::optional<uint64_t> tag;
    uint64_t ignore = 0;
    uint64_t posted_ns = 0;
    uint64_t ended_at = 0;  // ids serve as a clock: the last one given out by then
    bool completed = false;
    int error = 0;
    std::unique_ptr<Buffer> buffer, compares, results;

    // Of a send.
    const Operation* matched_by = nullptr;
    uint64_t received_at = 0;
    // Of a receive.
    std::optional<Completion> peeked;  // before it claimed
    uint64_t cancelled_at = 0;
    // Of a transfer.
    std::unique_ptr<Window> window;
    KeyFault fault = KeyFault::none;
    bool revoked = false, may_be_cancelled = false, notified = false;
    Payload expected;

    [[nodiscard]] void* context() { return this; }
    [[nodiscard]] bool accepts(const Operation& message) const;
    [[nodiscard]] std::string text() const;
  };

  struct Accumulator {
    std::unique_ptr<Window> window;
    std::vector<uint64_t> sums;  // once everything posted has been applied
  };

  Operation& begin(Kind kind, Rank& rank, const Seat* peer, uint64_t flags, size_t length);
  bool accept(Operation& operation, ssize_t result);
  void end(Operation& operation);
  [[nodiscard]] Operation* find(uint64_t id);
  [[nodiscard]] bool is_excused(const Operation& operation) const;
  [[nodiscard]] bool is_excused(size_t seat, size_t other_seat) const;
  [[nodiscard]] bool must_arrive(const Operation& message) const;
  [[nodiscard]] size_t count_live(const std::function<bool(const Operation&)>& wanted) const;
  void require(bool condition, const Operation& operation, const char* complaint) const;

  void complete(Rank& rank, const FailedCompletion& result);
  void check_failure(const Operation& operation, const FailedCompletion& result);
  void check_fence(const Operation& fenced);
  void cancel(Operation& receive);
  void complete_receive(Operation& receive, const FailedCompletion& result);
  void complete_peek(Operation& peek, const FailedCompletion& result);
  void match(Operation& receive, uint64_t message_id, const Completion& completion);
  void check_message(Operation& receive, const FailedCompletion& result);
  void complete_transfer(Operation& transfer, const FailedCompletion& result);
  void complete_atomic(Operation& operation, const FailedCompletion& result);
  void note_remote_write(Rank& rank, const Completion& completion);
  void spread_cancellation(Operation& transfer);
  void check_order() const;
  void check_sums() const;

  uint64_t first_id_ = 0x1'0000'0001;  // of the history
  std::deque<Operation> history_;
  std::map<uint64_t, Operation*> live_;
  std::unordered_map<const void*, Operation*> by_context_;
  std::set<uint64_t> undelivered_, unsettled_writes_;
  std::set<size_t> excused_seats_;
  std::set<std::pair<size_t, size_t>> excused_pairs_;
  std::map<std::pair<size_t, size_t>, Accumulator> accumulators_;  // by the seats of initiator and target
  bool any_bad_key_ = false;
  Tally tally_;
};

}  // namespace pinion::sim
