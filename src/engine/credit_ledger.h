// The receiver's side of flow control: who may send how much that nobody has asked for yet.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/containers/list.h"
#include "engine/wire.h"

namespace pinion {

// All the credit that exists for one peer is its window. It is held by unmatched messages, owed to the
// peer, or at the peer for it to spend.
struct CreditAccount {
  size_t window = wire::credit_floor;
  size_t held = 0;
  size_t owed = 0;
  size_t wanted = 0;      // the cost of the message that a starved peer cannot send
  uint64_t stuck_ns = 0;  // polling time for which it has been starved with none of its messages taken
  bool connected = false;
  bool recalled = false;
  bool reported = false;
  ListHook starved;
  ListHook above_floor;

  [[nodiscard]] size_t at_peer() const noexcept { return window - held - owed; }
};

class CreditListener {
 public:
  // What the account is owed should go out now.
  virtual void credit_due(CreditAccount& account) noexcept = 0;
  virtual void recall_credit(CreditAccount& account) noexcept = 0;
  // Once for each connection: the peer is being lent credit or, in strict mode, is not.
  virtual void report_stall(CreditAccount& account) noexcept = 0;

 protected:
  ~CreditListener() = default;
};

class CreditLedger {
 public:
  CreditLedger(size_t budget, bool strict, CreditListener& listener) noexcept
      : budget_(budget), strict_(strict), listener_(listener) {}

  [[nodiscard]] bool is_strict() const noexcept { return strict_; }

  // A message matched as it arrived.
  void pass(CreditAccount& account, size_t cost) noexcept {
    account.owed += cost;
    if (account.owed >= account.window / 2) [[unlikely]]
      repay(account);
  }
  static void hold(CreditAccount& account, size_t cost) noexcept { account.held += cost; }
  // A message that was held has been taken.
  void release(CreditAccount& account, size_t cost) noexcept;

  // The peer lacks credit for a message of this cost; 0 asks for more without waiting for it.
  void request(CreditAccount& account, size_t cost) noexcept;
  // Answers a recall. False if the peer cannot have had that much to spare.
  [[nodiscard]] bool take_back(CreditAccount& account, size_t amount) noexcept;
  // A connection starts with the floor to spend, and ends with only what its messages still hold.
  void open(CreditAccount& account) noexcept;
  void reset(CreditAccount& account) noexcept;
  // `elapsed_ns` counts only time in which the endpoint was polled.
  void tick(uint64_t elapsed_ns) noexcept;

  // Whether a new connection's floor, on top of what the account holds, would pass the budget.
  [[nodiscard]] bool would_overdraw(const CreditAccount& account) const noexcept {
    return account.held + wire::credit_floor > account.window + unused();
  }
  [[nodiscard]] size_t loaned() const noexcept { return granted_ - std::min(granted_, budget_); }
  [[nodiscard]] bool needs_tick() const noexcept;

 private:
  [[nodiscard]] size_t unused() const noexcept { return budget_ - std::min(granted_, budget_); }
  [[nodiscard]] bool under_pressure() const noexcept { return loaned() != 0 || !starved_.empty(); }
  void resize(CreditAccount& account, size_t window) noexcept;
  void grant(CreditAccount& account, size_t amount) noexcept;
  void reclaim_owed(CreditAccount& account) noexcept;
  void repay(CreditAccount& account) noexcept;
  bool satisfy(CreditAccount& account) noexcept;
  void end_starvation(CreditAccount& account) noexcept;
  void feed_starved() noexcept;
  void recall_spare_credit() noexcept;
  void lend(size_t share) noexcept;

  size_t budget_;
  size_t granted_ = 0;  // the sum of all windows beyond their floors
  bool strict_;
  CreditListener& listener_;
  List<CreditAccount, &CreditAccount::starved> starved_;
  List<CreditAccount, &CreditAccount::above_floor> above_floor_;
};

}  // namespace pinion
