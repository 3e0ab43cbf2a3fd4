#include "engine/flow/credit_ledger.h"

#include "base/os/system.h"

namespace pinion {
namespace {

using wire::credit_floor;

constexpr size_t first_grant = size_t{128} << 10;
// A peer whose messages match on arrival gets this far without asking, which keeps a stream from stalling.
constexpr size_t streaming_window = size_t{1} << 20;
constexpr uint64_t patience_ns = second_ns;
constexpr size_t min_loan_per_second = size_t{128} << 10;

size_t shortfall(const CreditAccount& account) noexcept {
  return account.wanted - std::min(account.wanted, account.window - account.held);
}

}  // namespace

void CreditLedger::resize(CreditAccount& account, size_t window) noexcept {
  granted_ = granted_ + window - account.window;
  account.window = window;
  if (window == credit_floor) {
    account.above_floor.unlink();
  } else if (!account.above_floor.is_linked()) {
    above_floor_.push_back(account);
  }
}

void CreditLedger::grant(CreditAccount& account, size_t amount) noexcept {
  resize(account, account.window + amount);
  account.owed += amount;
}

// Leaves a floor's worth of room beside the backlog, so that the peer's other traffic keeps moving.
void CreditLedger::reclaim_owed(CreditAccount& account) noexcept {
  const size_t room = account.window - account.held;
  const size_t amount = std::min(account.owed, room - std::min(room, credit_floor));
  account.owed -= amount;
  resize(account, account.window - amount);
}

void CreditLedger::repay(CreditAccount& account) noexcept {
  if (under_pressure()) {
    reclaim_owed(account);
    feed_starved();
  } else if (account.window < streaming_window && granted_ + streaming_window < budget_ / 2) {
    grant(account, std::max(account.window, first_grant));
  }
  listener_.credit_due(account);
}

void CreditLedger::release(CreditAccount& account, size_t cost) noexcept {
  account.held -= cost;
  account.owed += cost;
  account.stuck_ns = 0;
  if (!account.connected) {
    reset(account);
    return;
  }
  if (under_pressure()) {
    reclaim_owed(account);
    if (account.starved.is_linked() && shortfall(account) == 0) end_starvation(account);
    feed_starved();
  }
  if (account.owed >= account.window / 2) listener_.credit_due(account);
}

// Doubles the window where it can, but takes only half of what is left, to leave some for the next peer.
bool CreditLedger::satisfy(CreditAccount& account) noexcept {
  const size_t needed = shortfall(account);
  if (needed > unused()) return false;
  grant(account, std::max(needed, std::min(std::max(account.window, first_grant), unused() / 2)));
  if (needed != 0) account.stuck_ns = 0;
  end_starvation(account);
  return true;
}

void CreditLedger::end_starvation(CreditAccount& account) noexcept {
  account.starved.unlink();
  account.wanted = 0;
  listener_.credit_due(account);
}

void CreditLedger::feed_starved() noexcept {
  while (!starved_.empty() && satisfy(starved_.front())) {
  }
}

void CreditLedger::request(CreditAccount& account, size_t cost) noexcept {
  account.wanted = cost;
  if (starved_.empty() && satisfy(account)) return;
  if (shortfall(account) == 0) return end_starvation(account);
  if (account.starved.is_linked()) return;
  const bool first = starved_.empty();
  starved_.push_back(account);
  // Later ones leave it to the tick, so that a crowd of starved peers does not cost a scan each.
  if (first) recall_spare_credit();
}

void CreditLedger::recall_spare_credit() noexcept {
  for (auto next = above_floor_.begin(); next != above_floor_.end();) {
    CreditAccount& account = *next++;
    reclaim_owed(account);
    // A peer that is living on loans is about to spend them.
    if (account.recalled || account.at_peer() <= credit_floor || account.stuck_ns != 0) continue;
    account.recalled = true;
    listener_.recall_credit(account);
  }
  feed_starved();
}

bool CreditLedger::take_back(CreditAccount& account, size_t amount) noexcept {
  if (!account.recalled || amount > account.at_peer()) return false;
  account.recalled = false;
  // Later messages can overtake the answer, and their credit may have been reclaimed in the meantime.
  const size_t taken = std::min(amount, account.window - credit_floor);
  account.owed += amount - taken;
  resize(account, account.window - taken);
  feed_starved();
  return true;
}

void CreditLedger::reset(CreditAccount& account) noexcept {
  account.starved.unlink();
  account.owed = 0;
  account.wanted = 0;
  account.stuck_ns = 0;
  account.connected = account.recalled = false;
  account.reported = 0;
  resize(account, std::max(account.held, credit_floor));
  feed_starved();
}

void CreditLedger::open(CreditAccount& account) noexcept {
  account.connected = true;
  resize(account, account.held + credit_floor);
}

bool CreditLedger::needs_tick() const noexcept {
  if (!strict_) return under_pressure();
  return std::any_of(starved_.begin(), starved_.end(),
                     [](const CreditAccount& account) { return account.reported == 0; });
}

void CreditLedger::tick(uint64_t elapsed_ns) noexcept {
  if (!under_pressure()) {
    ceiling_valid_ns_ = 0;
    return;
  }
  recall_spare_credit();
  if (elapsed_ns == 0) return;
  size_t stuck = 0;
  for (CreditAccount& account : starved_) {
    account.stuck_ns += elapsed_ns;
    if (account.stuck_ns <= patience_ns) continue;
    ++stuck;
    if (strict_) report(account, Stall::strict);
  }
  if (stuck != 0 && !strict_) lend(stuck, elapsed_ns);
}

void CreditLedger::lend(size_t stuck_accounts, uint64_t elapsed_ns) noexcept {
  if (ceiling_valid_ns_ <= elapsed_ns) {
    ceiling_ = listener_.loan_ceiling(loaned());
    ceiling_valid_ns_ = second_ns + elapsed_ns;
  }
  ceiling_valid_ns_ -= elapsed_ns;
  const size_t room = ceiling_ - std::min(ceiling_, loaned());
  const size_t due = std::max(budget_ / 8, min_loan_per_second) / 1000 * (elapsed_ns / millisecond_ns);
  const size_t share = std::min(std::max(due, stuck_accounts), room) / stuck_accounts;
  for (auto next = starved_.begin(); next != starved_.end();) {
    CreditAccount& account = *next++;
    if (account.stuck_ns <= patience_ns) continue;
    report(account, share != 0 ? Stall::lending : Stall::ceiling);
    grant(account, share);
    if (shortfall(account) == 0) end_starvation(account);
  }
}

void CreditLedger::report(CreditAccount& account, Stall stall) noexcept {
  const unsigned bit = 1U << static_cast<unsigned>(stall);
  if ((account.reported & bit) == 0) listener_.report_stall(account, stall);
  account.reported |= bit;
}

}  // namespace pinion
