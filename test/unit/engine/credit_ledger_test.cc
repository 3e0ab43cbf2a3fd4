// The credit ledger by itself.
#include "engine/flow/credit_ledger.h"

#include <gtest/gtest.h>

#include <deque>

#include "base/os/system.h"

namespace pinion {
namespace {

// Senders that answer at once.
class Credits : public testing::Test, protected CreditListener {
 protected:
  static constexpr size_t budget = size_t{8} << 20;
  static constexpr size_t cost = wire::message_cost(4096);

  void start(bool strict) {
    ledger_.emplace(budget, strict, static_cast<CreditListener&>(*this));
    for (CreditAccount& account : accounts_) ledger_->open(account);
  }
  void flood(CreditAccount& account) {
    while (true) {
      while (account.at_peer() >= cost) CreditLedger::hold(account, cost);
      ledger_->request(account, cost);
      answer_recalls();
      if (account.at_peer() < cost) return;
    }
  }
  void answer_recalls() {
    for (; !recalled_.empty(); recalled_.pop_front()) {
      CreditAccount& account = *recalled_.front();
      ASSERT_TRUE(
          ledger_->take_back(account, account.at_peer() - std::min(account.at_peer(), wire::credit_floor)));
    }
  }
  void tick() {
    ledger_->tick(100 * millisecond_ns);
    answer_recalls();
  }

  void credit_due(CreditAccount& account) noexcept override { account.owed = 0; }
  void recall_credit(CreditAccount& account) noexcept override { recalled_.push_back(&account); }
  void report_stall(CreditAccount& /*account*/, Stall stall) noexcept override { stalls_.push_back(stall); }
  size_t loan_ceiling(size_t /*loaned*/) noexcept override { return ceiling_; }

  std::array<CreditAccount, 2> accounts_;
  std::optional<CreditLedger> ledger_;
  std::deque<CreditAccount*> recalled_;
  std::vector<Stall> stalls_;
  size_t ceiling_ = SIZE_MAX;
};

TEST_F(Credits, AnIdlePeerGivesItsCreditToABusyOne) {
  start(true);
  for (int wish = 0; wish < 10; ++wish) ledger_->request(accounts_[0], 0);
  ASSERT_GT(accounts_[0].window, budget / 2);
  flood(accounts_[1]);
  EXPECT_EQ(accounts_[0].window, wire::credit_floor);
  EXPECT_GT(accounts_[1].held, budget - cost);
}

TEST_F(Credits, StrictModeLendsNothingAndReportsOnce) {
  start(true);
  for (int ticks = 0; ticks < 50; ++ticks) {
    flood(accounts_[0]);
    tick();
  }
  EXPECT_LE(accounts_[0].held, budget + wire::credit_floor);
  EXPECT_EQ(stalls_, std::vector{Stall::strict});
}

TEST_F(Credits, LoansStartAfterASecondRunAtAnEighthASecondAndComeBack) {
  start(false);
  for (int ticks = 1; ticks <= 30; ++ticks) {
    for (CreditAccount& account : accounts_) flood(account);
    tick();
    ASSERT_EQ(ledger_->loaned() != 0, ticks > 10);
  }
  EXPECT_NEAR(static_cast<double>(ledger_->loaned()), budget / 4.0, budget / 100.0);
  for (CreditAccount& account : accounts_) {
    while (account.held != 0) ledger_->release(account, cost);
  }
  tick();
  EXPECT_EQ(ledger_->loaned(), 0U);
}

TEST_F(Credits, LoansStopAtTheCeilingWithOneReportAndGoOnWhenItRises) {
  start(false);
  const auto flood_for = [this](int seconds) {
    for (int ticks = 0; ticks < 10 * seconds; ++ticks) {
      flood(accounts_[0]);
      tick();
    }
  };
  ceiling_ = budget / 2;
  flood_for(20);
  EXPECT_EQ(ledger_->loaned(), ceiling_);
  EXPECT_EQ(stalls_, (std::vector{Stall::lending, Stall::ceiling}));
  ceiling_ = budget;
  flood_for(20);
  EXPECT_EQ(ledger_->loaned(), ceiling_);
}

TEST_F(Credits, ASlowReceiverLendsNothing) {
  start(false);
  for (int ticks = 0; ticks < 100; ++ticks) {
    flood(accounts_[0]);
    if (ticks % 5 == 0) ledger_->release(accounts_[0], cost);
    tick();
  }
  EXPECT_EQ(ledger_->loaned(), 0U);
  EXPECT_TRUE(stalls_.empty());
}

}  // namespace
}  // namespace pinion
