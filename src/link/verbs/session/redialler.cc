#include "link/verbs/session/redialler.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/system.h"

namespace pinion::verbs {
namespace {

// So that the best path wins if it works.
constexpr uint64_t stagger_ns = 100 * millisecond_ns;
constexpr uint64_t redial_ns = 300 * millisecond_ns;
constexpr uint64_t first_deferral_ns = 50 * millisecond_ns;
constexpr uint8_t max_deferral_doublings = 5;
constexpr uint64_t first_knock_ns = 200 * millisecond_ns;
constexpr uint64_t knock_interval_ns = 2 * second_ns;
// After one rail has refused, the others have this long to show that the process lives.
constexpr uint64_t second_opinion_ns = 600 * millisecond_ns;
// Noticing, and draining afterwards, take this much of the timeout.
constexpr uint64_t overhead_ns = second_ns;
// However short the timeout, a search gets this long, unless so many before it were futile.
constexpr uint64_t least_search_ns = second_ns;
constexpr uint32_t least_searches = 3;
// A longer gap between two looks is time in which this process was stopped, or did not poll.
constexpr uint64_t longest_step_ns = 500 * millisecond_ns;

}  // namespace

// A search that follows a futile one puts another path first.
void Redialler::begin(size_t path_count, uint64_t now) {
  for (size_t turn = 0; turn < path_count; ++turn) {
    const Path path = paths_.all()[(searches_ + turn) % path_count];
    if (paths_.is_usable(path))
      attempts_.push_back({.path = path, .dial_due_ns = now + attempts_.size() * stagger_ns});
  }
}

void Redialler::stop() noexcept {
  for (const Attempt& attempt : std::exchange(attempts_, {})) {
    for (Connection* dial : {attempt.dial, attempt.knock}) {
      if (dial != nullptr) context_.connector.abandon(*dial);
    }
  }
  judged_ns_ = searched_ns_ = refused_ns_ = 0;
  verdict_ = shortage_ = {};
}

void Redialler::dial_if_due(Attempt& attempt, uint64_t now) {
  if (!paths_.is_usable(attempt.path)) return;
  if (attempt.dial == nullptr && now >= attempt.dial_due_ns) {
    attempt.dial = &paths_.dial(purpose_, attempt.path, attempt.answers);
    if (!attempt.ignored) attempt.knock_due_ns = std::max(attempt.knock_due_ns, now + first_knock_ns);
  }
  if (is_searching() && (attempt.dial != nullptr || attempt.ignored) && attempt.knock == nullptr &&
      now >= attempt.knock_due_ns)
    attempt.knock = &paths_.dial(Purpose::knock, attempt.path);
}

void Redialler::try_first_path(uint64_t now) noexcept {
  if (is_searching()) stop();
  purpose_ = Purpose::replace;
  try {
    if (attempts_.empty()) begin(1, now);
    for (Attempt& attempt : attempts_) dial_if_due(attempt, now);
  } catch (const std::bad_alloc&) {
    stop();  // the next tick tries again
  }
}

std::optional<Failure> Redialler::search(Purpose purpose, uint64_t silent_ns, uint64_t now) noexcept {
  try {
    if (!is_searching()) {
      stop();
      begin(paths_.all().size(), now);
      ++searches_;
      judged_ns_ = now;
      unreachable_ns_ += silent_ns;
    } else if (purpose != purpose_) {
      for (Attempt& attempt : attempts_) attempt.dial_due_ns = std::min(attempt.dial_due_ns, now);
    }
    purpose_ = purpose;
    if (const std::optional<Failure> failure = judge(now)) return failure;
    for (Attempt& attempt : attempts_) dial_if_due(attempt, now);
    return std::nullopt;
  } catch (const std::bad_alloc&) {
    return Failure{FI_ENOMEM, "there was no memory to connect again"};
  }
}

std::optional<Failure> Redialler::judge(uint64_t now) noexcept {
  if (verdict_.error != 0) return verdict_;
  const uint64_t elapsed_ns = std::min(now - std::exchange(judged_ns_, now), longest_step_ns);
  size_t usable = 0;
  size_t refusing = 0;
  bool has_gone = false;
  for (const Attempt& attempt : attempts_) {
    if (!paths_.is_usable(attempt.path)) continue;
    if (attempt.answers) {
      unreachable_ns_ -= std::min(unreachable_ns_, elapsed_ns);
      return std::nullopt;
    }
    ++usable;
    if (attempt.refused) ++refusing;
    has_gone |= attempt.refused && paths_.has_connected(attempt.path);
  }
  if (usable == 0) return Failure{FI_EIO, "every RDMA device that reaches it has failed or been removed"};
  if (refusing == usable || (has_gone && now >= refused_ns_ + second_opinion_ns))
    return Failure{FI_ECONNRESET, "it closed the connection or died"};
  unreachable_ns_ += elapsed_ns;
  searched_ns_ += elapsed_ns;
  if (unreachable_ns_ + overhead_ns < context_.settings.peer_timeout_ns ||
      (searched_ns_ < least_search_ns && searches_ <= least_searches))
    return std::nullopt;
  context_.rails[attempts_.front().path.rail].note_break();
  if (shortage_.error != 0) return shortage_;
  return Failure{FI_ECONNRESET,
                 "it was unreachable for FI_PINION_PEER_TIMEOUT: its node, its port or the network is down"};
}

void Redialler::on_outcome(const Connection& dial, Failure failure) noexcept {
  const uint64_t now = now_ns();
  for (Attempt& attempt : attempts_) {
    if (attempt.knock == &dial) {
      attempt.knock = nullptr;
      attempt.answers = failure.error == FI_ECONNREFUSED && !attempt.refused;
      attempt.knock_due_ns = now + (attempt.answers ? knock_interval_ns : redial_ns);
    } else if (attempt.dial == &dial) {
      attempt.dial = nullptr;
      attempt.dial_due_ns = now + (is_searching() ? redial_ns : knock_interval_ns);
      if (failure.error != 0) on_dial_failed(attempt, failure, now);
    }
  }
}

void Redialler::on_dial_failed(Attempt& attempt, Failure failure, uint64_t now) noexcept {
  const bool is_denial = failure.error == FI_ECONNRESET || failure.error == EPROTO;
  const bool refused_before = std::exchange(attempt.refused, is_denial || failure.error == FI_ECONNREFUSED);
  if (is_denial && paths_.has_connected(attempt.path)) verdict_ = failure;
  shortage_ = failure.error == FI_ENOMEM ? failure : Failure{};
  attempt.ignored = failure.error == FI_ETIMEDOUT;
  // Silence says nothing new: the knocks tell a stopped process from a lost node.
  if (!attempt.ignored) attempt.answers = failure.error == FI_EAGAIN;
  if (failure.error == FI_EAGAIN) {
    attempt.dial_due_ns = now + (first_deferral_ns << attempt.deferrals);
    attempt.deferrals = std::min<uint8_t>(attempt.deferrals + 1, max_deferral_doublings);
  }
  if (!attempt.refused || refused_before) return;
  refused_ns_ = now;
  for (Attempt& other : attempts_) {
    if (other.refused) continue;
    other.answers = false;
    other.dial_due_ns = other.knock_due_ns = now;
  }
}

}  // namespace pinion::verbs
