// The receiver's side of flow control: who may send how much that nobody has asked for yet.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "engine/peer/peer.h"

namespace pinion {

// Why a peer that has waited a second for credit is in trouble.
enum class Stall : uint8_t { lending, strict, ceiling };

class CreditListener {
 public:
  // What the account is owed should go out now.
  virtual void credit_due(CreditAccount& account) noexcept = 0;
  virtual void recall_credit(CreditAccount& account) noexcept = 0;
  // Once for each connection and cause.
  virtual void report_stall(CreditAccount& account, Stall stall) noexcept = 0;
  // The most that may be on loan, with so much out now. It is asked at most once a second.
  virtual size_t loan_ceiling(size_t loaned) noexcept = 0;

 protected:
  ~CreditListener() = default;
};

class CreditLedger {
 public:
  CreditLedger(size_t budget, bool strict, CreditListener& listener) noexcept
      : budget_(budget), strict_(strict), listener_(listener) {}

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
  void lend(size_t stuck_accounts, uint64_t elapsed_ns) noexcept;
  void report(CreditAccount& account, Stall stall) noexcept;

  size_t budget_;
  size_t granted_ = 0;  // the sum of all windows beyond their floors
  size_t ceiling_ = 0;
  uint64_t ceiling_valid_ns_ = 0;  // the lending time for which it still holds
  bool strict_;
  CreditListener& listener_;
  List<CreditAccount, &CreditAccount::starved> starved_;
  List<CreditAccount, &CreditAccount::above_floor> above_floor_;
};

}  // namespace pinion
