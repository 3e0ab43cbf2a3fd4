// RMA and atomics. Each transfer has a region of its own, so its bytes can be told from all others.
#include <algorithm>
#include <cstring>

#include "test/sim/ledger.h"

namespace pinion::sim {
namespace {

constexpr Access all_rights = Access::local_write | Access::remote_read | Access::remote_write;

std::span<const std::byte> first_words(const std::vector<uint64_t>& words, size_t count) {
  return std::as_bytes(std::span(words).first(count));
}

}  // namespace

bool Ledger::rma(Rank& rank, Seat& to, const RmaPlan& plan) {
  const fi_addr_t peer = rank.index_of(to);
  const bool is_write = (plan.flags & FI_WRITE) != 0;
  Operation& transfer =
      begin(is_write ? Kind::write : Kind::read, rank, &to, plan.flags | FI_COMPLETION, plan.length);
  transfer.fault = plan.fault;
  transfer.expected = pattern(transfer.id, plan.length);
  transfer.buffer = std::make_unique<Buffer>(rank.buffers, plan.length, plan.pieces);

  const bool writable = is_write != (plan.fault == KeyFault::wrong_rights);
  const Access rights = writable ? Access::local_write | Access::remote_write : Access::remote_read;
  const bool both = plan.fault != KeyFault::wrong_rights && world().random.chance(0.5);
  transfer.window =
      std::make_unique<Window>(*to.rank, plan.length, both ? all_rights : rights, plan.counted, plan.pinned);
  (is_write ? *transfer.buffer : transfer.window->memory).write(transfer.expected);

  RmaOperation operation{transfer.buffer->pieces(),
                         plan.length,
                         peer,
                         transfer.flags,
                         transfer.window->address(),
                         transfer.window->key,
                         transfer.id,
                         transfer.context(),
                         0};
  if (plan.fault == KeyFault::wrong_key) operation.key ^= uint64_t{1} << world().random.below(64);
  if (plan.fault == KeyFault::out_of_range) operation.address += world().random.pick<int64_t>({-1, 1});
  if (plan.fault == KeyFault::closed) transfer.window->close();
  if (!accept(transfer, rank.call([&](Engine& engine) { return engine.rma(engine.member(), operation); })))
    return false;
  spread_cancellation(transfer);
  return true;
}

// A bad key may cancel the transfers that are under way beside it.
void Ledger::spread_cancellation(Operation& transfer) {
  const auto is_bad = [](const Operation& one) { return one.fault != KeyFault::none || one.revoked; };
  any_bad_key_ |= is_bad(transfer);
  if (!any_bad_key_) return;
  for (const auto& [id, other] : live_) {
    if (other == &transfer || other->rank != transfer.rank || other->peer != transfer.peer) continue;
    other->may_be_cancelled |= is_bad(transfer);
    transfer.may_be_cancelled |= is_bad(*other);
  }
}

void Ledger::revoke_one_window() {
  for (const auto& [id, transfer] : live_) {
    Window* window = transfer->window.get();
    if (window == nullptr || !window->is_open() || !window->owner.can_run() ||
        transfer->fault != KeyFault::none)
      continue;
    if (world().random.chance(0.5)) continue;
    // The memory is free at once, and checked when it is used again.
    transfer->window.reset();
    transfer->revoked = true;
    return spread_cancellation(*transfer);
  }
}

void Ledger::complete_transfer(Operation& transfer, const FailedCompletion& result) {
  const bool is_write = transfer.kind == Kind::write;
  if (transfer.fault != KeyFault::none) {
    require(result.error != 0, transfer, "succeeded with a bad key");
    require((is_write ? transfer.window->memory : *transfer.buffer).holds({}), transfer,
            "moved bytes with a bad key");
  }
  if (result.error == FI_EACCES && (transfer.fault != KeyFault::none || transfer.revoked)) {
    ++tally_.refused_keys;
  } else if (result.error != 0) {
    if (result.error != FI_ECANCELED || !transfer.may_be_cancelled) check_failure(transfer, result);
  } else if (!is_write) {
    require(transfer.buffer->holds(transfer.expected), transfer, "has wrong data");
  } else if (transfer.window) {
    require((transfer.flags & FI_DELIVERY_COMPLETE) == 0 || transfer.window->memory.holds(transfer.expected),
            transfer, "completed before its data was visible");
    transfer.buffer.reset();
    unsettled_writes_.insert(transfer.id);
    return;
  }
  end(transfer);
}

void Ledger::settle_writes() {
  for (const uint64_t id : std::set(unsettled_writes_)) {
    Operation& write = *find(id);
    const bool heard = (write.flags & FI_REMOTE_CQ_DATA) == 0 || write.notified;
    if (!write.window || is_excused(write) || (heard && write.window->memory.holds(write.expected)))
      end(write);
  }
}

void Ledger::note_remote_write(Rank& rank, const Completion& completion) {
  Operation* write = find(completion.data);
  if (write == nullptr || write->kind != Kind::write || write->peer != &rank.seat) {
    return world().violation("remote data arrived that no write carried");
  }
  require(!std::exchange(write->notified, true), *write, "was announced twice");
  require(write->fault == KeyFault::none, *write, "was announced in spite of its bad key");
  require(!write->window || write->window->memory.holds(write->expected), *write,
          "was announced before its data was visible");
}

void Ledger::check_fence(const Operation& fenced) {
  for (const auto& [id, earlier] : live_) {
    if (id >= fenced.id) break;
    if (earlier->kind != Kind::write || earlier->rank != fenced.rank || earlier->peer != fenced.peer)
      continue;
    if (!earlier->window || earlier->fault != KeyFault::none || earlier->may_be_cancelled ||
        is_excused(*earlier))
      continue;
    if (!earlier->window->memory.holds(earlier->expected)) {
      world().violation(fenced.text() + " passed its fence before " + earlier->text());
    }
  }
}

// Atomics keep their order, so each knows what it must fetch.
bool Ledger::atomic(Rank& rank, Seat& to, const AtomicPlan& plan) {
  using enum AtomicPlan::Form;
  const fi_addr_t peer = rank.index_of(to);
  Accumulator& target = accumulators_[{rank.seat.number, to.number}];
  if (!target.window || !target.window->is_open()) {
    target.window = std::make_unique<Window>(*to.rank, max_atomic_words * sizeof(uint64_t), all_rights);
    target.sums.assign(max_atomic_words, 0);
  }
  const size_t length = plan.words * sizeof(uint64_t);
  const uint64_t flags = plan.flags | FI_COMPLETION | (plan.form == add ? FI_WRITE : FI_READ);
  Operation& posted = begin(Kind::atomic, rank, &to, flags, length);
  const auto before = first_words(target.sums, plan.words);
  posted.expected.assign(before.begin(), before.end());
  std::vector<uint64_t> after(target.sums.begin(), target.sums.begin() + static_cast<ptrdiff_t>(plan.words));
  for (uint64_t& word : after) word += plan.form == read ? 0 : posted.id;

  const auto filled = [&](std::unique_ptr<Buffer>& buffer, std::span<const std::byte> contents) {
    buffer = std::make_unique<Buffer>(rank.buffers, length);
    buffer->write(contents);
    return buffer->pieces();
  };
  AtomicOperation operation{.length = length,
                            .peer = peer,
                            .flags = flags,
                            .address = target.window->address(),
                            .key = target.window->key,
                            .datatype = FI_UINT64,
                            .op = plan.form == read ? FI_ATOMIC_READ : FI_SUM,
                            .context = posted.context()};
  if (plan.form == compare_swap) {
    operation.op = FI_CSWAP;
    operation.operands = filled(posted.buffer, first_words(after, plan.words));
    operation.compares = filled(posted.compares, before);
  } else if (plan.form != read) {
    operation.operands = filled(posted.buffer, first_words(std::vector(plan.words, posted.id), plan.words));
  }
  if (plan.form != add) operation.results = filled(posted.results, {});
  if (!accept(posted, rank.call([&](Engine& engine) { return engine.atomic(engine.member(), operation); })))
    return false;
  std::ranges::copy(after, target.sums.begin());
  return true;
}

void Ledger::complete_atomic(Operation& operation, const FailedCompletion& result) {
  if (result.error != 0) {
    check_failure(operation, result);
  } else if (operation.results && !is_excused(operation)) {
    require(operation.results->holds(operation.expected), operation, "fetched values out of order");
  }
  end(operation);
}

void Ledger::check_sums() const {
  for (const auto& [seats, target] : accumulators_) {
    if (!is_excused(seats.first, seats.second) &&
        !target.window->memory.holds(std::as_bytes(std::span(target.sums)))) {
      world().violation("atomics were lost or applied twice");
    }
  }
}

}  // namespace pinion::sim
