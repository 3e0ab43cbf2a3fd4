// Sends, receives, and the rules of matching.
#include <algorithm>
#include <cstring>

#include "test/sim/ledger.h"

namespace pinion::sim {
namespace {

uint64_t class_of(const std::optional<uint64_t>& tag) { return tag ? FI_TAGGED : FI_MSG; }

}  // namespace

bool Ledger::Operation::accepts(const Operation& message) const {
  return tag.has_value() == message.tag.has_value() &&
         ((tag.value_or(0) ^ message.tag.value_or(0)) & ~ignore) == 0 &&
         (peer == nullptr || peer == &message.rank->seat);
}

bool Ledger::send(Rank& rank, Seat& to, const SendPlan& plan) {
  const fi_addr_t peer = rank.index_of(to);
  // A message too short to hold its id carries it as remote data.
  const uint64_t flags =
      plan.flags | class_of(plan.tag) | (plan.length < sizeof(uint64_t) ? FI_REMOTE_CQ_DATA : 0);
  Operation& message = begin(Kind::send, rank, &to, flags, plan.length);
  message.tag = plan.tag;
  message.buffer = std::make_unique<Buffer>(rank.buffers, plan.length, plan.pieces);
  message.buffer->write(pattern(message.id, plan.length));
  const SendOperation operation{message.buffer->pieces(),
                                plan.length,
                                peer,
                                flags,
                                plan.tag.value_or(0),
                                message.id,
                                message.context(),
                                0};
  if (!accept(message, rank.call([&](Engine& engine) { return engine.send(engine.member(), operation); })))
    return false;
  undelivered_.insert(message.id);
  return true;
}

bool Ledger::receive(Rank& rank, const ReceivePlan& plan) {
  const fi_addr_t peer = plan.from != nullptr ? rank.index_of(*plan.from) : FI_ADDR_UNSPEC;
  const uint64_t flags = plan.flags | class_of(plan.tag) | FI_COMPLETION;
  Operation& posted = begin(Kind::receive, rank, plan.from, flags, plan.capacity);
  posted.tag = plan.tag;
  posted.ignore = plan.ignore;
  ReceiveOperation operation{{}, 0, peer, flags, plan.tag.value_or(0), plan.ignore, posted.context(), 0};
  if ((flags & FI_PEEK) == 0) {
    posted.buffer = std::make_unique<Buffer>(rank.buffers, plan.capacity, plan.pieces);
    operation.buffers = posted.buffer->pieces();
    operation.length = plan.capacity;
  }
  return accept(posted, rank.call([&](Engine& engine) { return engine.receive(engine.inbox(), operation); }));
}

void Ledger::cancel_one_receive(Rank& rank) {
  std::vector<Operation*> receives;
  for (const auto& [id, operation] : live_) {
    if (operation->rank == &rank && operation->kind == Kind::receive) receives.push_back(operation);
  }
  if (!receives.empty()) cancel(*receives[world().random.below(receives.size())]);
}

void Ledger::cancel_all_receives() {
  for (const auto& [id, operation] : live_) {
    if (operation->kind == Kind::receive) cancel(*operation);
  }
}

void Ledger::cancel(Operation& receive) {
  if (receive.rank->call([&](Engine& engine) { return engine.cancel(engine.member(), receive.context()); })) {
    receive.cancelled_at = first_id_ + history_.size() - 1;
  }
}

void Ledger::complete_receive(Operation& receive, const FailedCompletion& result) {
  const Completion& completion = result.completion;
  if ((receive.flags & FI_PEEK) != 0 && !receive.peeked) return complete_peek(receive, result);
  const bool is_multiple = (receive.flags & FI_MULTI_RECV) != 0;
  if (result.error == FI_ECANCELED && receive.cancelled_at != 0) {
    require(is_multiple || receive.buffer->holds({}), receive, "was written, yet cancelled");
  } else if (result.error != 0 && result.error != FI_ETRUNC) {
    check_failure(receive, result);
  } else if (!receive.buffer) {
    match(receive, receive.peeked.value().data, *receive.peeked);  // discarded
  } else if (!is_multiple || (completion.flags & FI_RECV) != 0) {
    check_message(receive, result);
  }
  receive.completed = !is_multiple || (completion.flags & FI_MULTI_RECV) != 0;
  if (receive.completed) end(receive);
}

void Ledger::complete_peek(Operation& peek, const FailedCompletion& result) {
  const Completion& seen = result.completion;
  if (result.error != 0 && result.error != FI_ENOMSG) check_failure(peek, result);
  if (result.error != 0) return end(peek);
  require(((seen.tag ^ peek.tag.value()) & ~peek.ignore) == 0, peek, "saw a tag that it does not match");
  if ((peek.flags & FI_CLAIM) == 0) return end(peek);

  peek.peeked = seen;
  peek.completed = false;
  ReceiveOperation claim{{}, 0, FI_ADDR_UNSPEC, FI_TAGGED | FI_CLAIM | FI_COMPLETION,
                         0,  0, peek.context(), 0};
  if ((seen.flags & FI_REMOTE_CQ_DATA) != 0 && world().random.chance(0.5)) {
    claim.flags |= FI_DISCARD;
  } else {
    claim.length = peek.length = std::max(seen.length, sizeof(uint64_t));
    peek.buffer = std::make_unique<Buffer>(peek.rank->buffers, claim.length);
    claim.buffers = peek.buffer->pieces();
  }
  require(peek.rank->call([&](Engine& engine) { return engine.receive(engine.inbox(), claim); }) == 0, peek,
          "could not claim");
}

void Ledger::check_message(Operation& receive, const FailedCompletion& result) {
  const Completion& completion = result.completion;
  const bool is_multiple = (receive.flags & FI_MULTI_RECV) != 0;
  const auto* start = static_cast<const std::byte*>(completion.buffer);
  const size_t offset = is_multiple ? start - receive.buffer->data() : 0;
  if (offset > receive.length || completion.length > receive.length - offset) {
    return require(false, receive, "reports bytes outside its buffer");
  }
  const Payload data =
      is_multiple ? Payload(start, start + completion.length) : receive.buffer->read(completion.length);
  uint64_t id = completion.data;
  if ((completion.flags & FI_REMOTE_CQ_DATA) == 0 && data.size() >= sizeof id)
    std::memcpy(&id, data.data(), sizeof id);
  Completion whole = completion;
  whole.length += result.overflow_bytes;
  match(receive, id, whole);

  const bool truncated = whole.length > receive.length - offset;
  if (truncated) ++tally_.truncated;
  require(truncated == (result.error == FI_ETRUNC) &&
              completion.length == std::min(whole.length, receive.length - offset),
          receive, "misreports truncation");
  const Payload expected = pattern(id, completion.length);
  require(is_multiple ? data == expected : receive.buffer->holds(expected), receive, "has wrong data");
}

void Ledger::match(Operation& receive, uint64_t message_id, const Completion& completion) {
  Operation* message = find(message_id);
  if (message == nullptr || message->kind != Kind::send || message->peer != &receive.rank->seat) {
    return require(false, receive, "got a message that nobody sent to it");
  }
  require(message->matched_by == nullptr, *message, "arrived twice");
  require(receive.accepts(*message), *message, "went to a receive that does not match it");
  require(completion.length == message->length && (!message->tag || completion.tag == *message->tag) &&
              ((completion.flags ^ message->flags) & (FI_REMOTE_CQ_DATA | FI_TAGGED | FI_MSG)) == 0,
          *message, "arrived with the wrong length, tag or flags");
  const std::optional<Address> source = receive.rank->addresses.at(completion.source);
  require(completion.source == FI_ADDR_NOTAVAIL || source == message->rank->seat.address, *message,
          "arrived from the wrong source");
  if ((message->flags & FI_MATCH_COMPLETE) != 0 && message->completed && message->error == 0) {
    require(receive.id <= message->ended_at, *message, "completed before its receive was posted");
  }
  if ((message->flags & FI_FENCE) != 0) check_fence(*message);
  message->matched_by = &receive;
  message->received_at = first_id_ + history_.size() - 1;
  undelivered_.erase(message->id);
  ++tally_.received;
}

// Whatever broke afterwards, a receiver that lives has what it acknowledged.
bool Ledger::must_arrive(const Operation& message) const {
  const bool was_delivered =
      message.completed && message.error == 0 && (message.flags & FI_DELIVERY_COMPLETE) != 0;
  return !is_excused(message) || (was_delivered && !excused_seats_.contains(message.peer->number));
}

size_t Ledger::live_receives(const Rank& rank) const {
  return count_live([&](const Operation& live) { return live.rank == &rank && live.kind == Kind::receive; });
}

size_t Ledger::live_catch_alls(const Rank& rank, bool tagged) const {
  return count_live([&](const Operation& live) {
    return live.rank == &rank && live.kind == Kind::receive && live.peer == nullptr &&
           live.tag.has_value() == tagged && (!tagged || live.ignore == UINT64_MAX);
  });
}

size_t Ledger::largest_next_message(const Seat& to) const {
  size_t largest = sizeof(uint64_t);
  size_t left = 16;
  for (auto id = undelivered_.begin(); id != undelivered_.end() && left != 0; ++id) {
    const Operation& message = history_[*id - first_id_];
    if (message.peer != &to || message.error != 0) continue;
    largest = std::max(largest, message.length);
    --left;
  }
  return largest;
}

bool Ledger::awaits(const Rank& rank, const Seat& from) const {
  return count_live([&](const Operation& live) {
           return live.rank == &rank && live.kind == Kind::receive && live.peer == &from;
         }) != 0;
}

// A receive takes the oldest message that it matches, and a message the oldest receive.
void Ledger::check_order() const {
  // For each pair of ranks and each tag, the message so far whose receive was posted last.
  std::map<std::pair<const Rank*, const Rank*>, std::map<std::optional<uint64_t>, const Operation*>> latest;
  std::map<const Rank*, std::vector<const Operation*>> cancelled;
  for (const Operation& operation : history_) {
    if (operation.cancelled_at != 0) cancelled[operation.rank].push_back(&operation);
  }
  for (const Operation& message : history_) {
    const Operation* receive = message.matched_by;
    if (receive == nullptr) continue;
    auto& by_tag = latest[{message.rank, receive->rank}];
    for (const auto& [tag, earlier] : by_tag) {
      if (receive->accepts(*earlier) && earlier->matched_by->id > receive->id) {
        world().violation(message.text() + " overtook " + earlier->text());
      }
    }
    const Operation*& last = by_tag[message.tag];
    if (last == nullptr || last->matched_by->id < receive->id) last = &message;
    for (const Operation* idle : cancelled[receive->rank]) {
      if (idle->id < receive->id && idle->cancelled_at > message.received_at && idle->accepts(message)) {
        world().violation(message.text() + " passed over " + idle->text());
      }
    }
  }
}

}  // namespace pinion::sim
