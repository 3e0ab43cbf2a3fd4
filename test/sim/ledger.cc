// What all operations share: their one beginning and their one end.
#include "test/sim/ledger.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace pinion::sim {

std::string Ledger::Operation::text() const {
  constexpr std::array names{"send", "receive", "write", "read", "atomic"};
  return fmt::format("{} {:#x} of {} bytes by {} with {} (flags {:#x}, tag {}, posted at {} us)",
                     names[static_cast<size_t>(kind)], id, length, rank->seat.address.text(),
                     peer != nullptr ? peer->address.text() : "anybody", flags,
                     tag ? std::to_string(*tag) : "none", posted_ns / microsecond_ns);
}

Ledger::Operation& Ledger::begin(Kind kind, Rank& rank, const Seat* peer, uint64_t flags, size_t length) {
  const uint64_t id = first_id_ + history_.size();
  return history_.emplace_back(Operation{.id = id,
                                         .kind = kind,
                                         .rank = &rank,
                                         .peer = peer,
                                         .flags = flags,
                                         .length = length,
                                         .posted_ns = world().now()});
}

bool Ledger::accept(Operation& operation, ssize_t result) {
  if (result != 0) {
    if (result != -FI_EAGAIN && !is_excused(operation)) {
      world().violation(operation.text() + " was refused: " + error_text(static_cast<int>(-result)));
    }
    history_.pop_back();
    return false;
  }
  if (operation.kind != Kind::receive) ++operation.rank->accepted_transmits;
  by_context_[operation.context()] = &operation;
  if ((operation.flags & FI_COMPLETION) != 0) live_[operation.id] = &operation;
  if ((operation.flags & FI_INJECT) != 0) operation.buffer.reset();
  return true;
}

void Ledger::end(Operation& operation) {
  live_.erase(operation.id);
  unsettled_writes_.erase(operation.id);
  operation.buffer.reset();
  operation.compares.reset();
  operation.results.reset();
  operation.window.reset();
  operation.expected = Payload();
}

Ledger::Operation* Ledger::find(uint64_t id) {
  return id - first_id_ < history_.size() ? &history_[id - first_id_] : nullptr;
}

bool Ledger::is_excused(size_t seat, size_t other_seat) const {
  return excused_seats_.contains(seat) || excused_seats_.contains(other_seat) ||
         excused_pairs_.contains(std::minmax(seat, other_seat));
}

bool Ledger::is_excused(const Operation& operation) const {
  const size_t own = operation.rank->seat.number;
  if (operation.peer != nullptr) return is_excused(own, operation.peer->number);
  return !excused_seats_.empty() || std::ranges::any_of(excused_pairs_, [&](auto pair) {
    return pair.first == own || pair.second == own;
  });
}

void Ledger::require(bool condition, const Operation& operation, const char* complaint) const {
  if (!condition) world().violation(operation.text() + " " + complaint);
}

bool Ledger::reap(Rank& rank) {
  CompletionQueue& queue = rank.completions;
  const bool any = !queue.empty();
  const RunAs owner(rank.process);  // of the memory of error entries
  while (!queue.empty()) {
    const FailedCompletion result =
        queue.failure_is_next() ? queue.pop_failure().value() : FailedCompletion{queue.pop()};
    const RunAs simulator(nullptr);
    complete(rank, result);
  }
  queue.trim();
  return any;
}

void Ledger::complete(Rank& rank, const FailedCompletion& result) {
  if ((result.completion.flags & FI_REMOTE_WRITE) != 0) return note_remote_write(rank, result.completion);
  const auto found = by_context_.find(result.completion.context);
  if (found == by_context_.end() || found->second->rank != &rank) {
    return world().violation(fmt::format("{} completed something that it was never given, with error {}: {}",
                                         rank.seat.address.text(), result.error, result.reason));
  }
  Operation& operation = *found->second;
  if (operation.completed) return require(false, operation, "completed twice");
  require(result.error != 0 || (operation.flags & FI_COMPLETION) != 0, operation, "completed unasked");
  operation.completed = true;
  operation.error = result.error;
  operation.ended_at = first_id_ + history_.size() - 1;
  if (result.error == 0 && (operation.flags & FI_FENCE) != 0) check_fence(operation);
  switch (operation.kind) {
    case Kind::send:
      if (result.error != 0) check_failure(operation, result);
      return end(operation);
    case Kind::receive:
      return complete_receive(operation, result);
    case Kind::write:
    case Kind::read:
      return complete_transfer(operation, result);
    case Kind::atomic:
      return complete_atomic(operation, result);
  }
}

void Ledger::check_failure(const Operation& operation, const FailedCompletion& result) {
  ++tally_.failed;
  const bool names_peer =
      operation.peer == nullptr || result.reason.find(operation.peer->address.text()) != std::string::npos;
  if (is_excused(operation) && names_peer) return;
  world().violation(fmt::format("{} failed {}: {}: {}", operation.text(),
                                is_excused(operation) ? "without naming its peer" : "with no fault to blame",
                                error_text(result.error), result.reason));
}

void Ledger::abandon(Rank& rank) {
  excuse(rank.seat);
  std::vector<Operation*> dropped;
  for (const auto& [id, operation] : live_) {
    if (operation->rank == &rank) dropped.push_back(operation);
  }
  for (Operation* operation : dropped) end(*operation);
}

size_t Ledger::count_live(const std::function<bool(const Operation&)>& wanted) const {
  return std::ranges::count_if(live_, [&](const auto& entry) { return wanted(*entry.second); });
}

size_t Ledger::live_transmits(const Rank& rank) const {
  return count_live([&](const Operation& live) { return live.rank == &rank && live.kind != Kind::receive; });
}

bool Ledger::is_settled() const {
  return std::ranges::all_of(live_, [](const auto& entry) { return entry.second->kind == Kind::receive; }) &&
         std::ranges::none_of(undelivered_,
                              [&](uint64_t id) { return must_arrive(history_[id - first_id_]); });
}

std::string Ledger::describe_unsettled() const {
  constexpr size_t most_listed = 10;
  std::string text;
  size_t count = 0;
  const auto list = [&](const Operation& operation, const char* state) {
    if (++count <= most_listed) text += "\n  " + operation.text() + state;
  };
  for (const auto& [id, operation] : live_) {
    if (operation->kind != Kind::receive)
      list(*operation, operation->completed ? " has not landed" : " is under way");
  }
  for (const uint64_t id : undelivered_) {
    if (must_arrive(history_[id - first_id_])) list(history_[id - first_id_], " has not arrived");
  }
  for (const auto& [id, operation] : live_) {
    if (operation->kind == Kind::receive) list(*operation, " is waiting");
  }
  return text;
}

void Ledger::close_books() {
  check_order();
  check_sums();
  first_id_ += history_.size();
  live_.clear();
  by_context_.clear();
  undelivered_.clear();
  unsettled_writes_.clear();
  history_.clear();
  accumulators_.clear();
  excused_seats_.clear();
  excused_pairs_.clear();
}

}  // namespace pinion::sim
