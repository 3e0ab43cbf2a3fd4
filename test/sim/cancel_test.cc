// Cancelling where an adapter may still use the buffer: it is given back only once none can.
#include "base/error.h"
#include "test/sim/cluster.h"
#include "test/sim/isolated.h"

namespace pinion::sim {
namespace {

constexpr size_t large = 300'000;

// The ledger knows nothing of these operations, so the ranks are polled here.
FailedCompletion await_entry(Rank& rank, std::initializer_list<Rank*> running, uint64_t limit_ns) {
  for (const uint64_t end = world().now() + limit_ns; rank.completions.empty();
       world().advance(100 * microsecond_ns)) {
    if (world().now() > end) throw std::runtime_error("no entry came in time");
    for (Rank* one : running) one->progress();
  }
  CompletionQueue& queue = rank.completions;
  return queue.ready() != 0 ? FailedCompletion{queue.pop()} : *queue.pop_failure();
}

void send(Rank& from, Seat& to, Buffer& buffer) {
  const SendOperation operation{
      buffer.pieces(), buffer.size(), from.index_of(to), FI_MSG | FI_COMPLETION, 0, 0, &buffer, 0};
  EXPECT_EQ(from.call([&](Engine& engine) { return engine.send(engine.member(), operation); }), 0);
}

void receive(Rank& rank, Buffer& buffer) {
  const ReceiveOperation operation{
      buffer.pieces(), buffer.size(), FI_ADDR_UNSPEC, FI_MSG | FI_COMPLETION, 0, 0, &buffer, 0};
  EXPECT_EQ(rank.call([&](Engine& engine) { return engine.receive(engine.inbox(), operation); }), 0);
}

SCENARIO(Cancel, APeerThatAnswersKeepsItsConnectionAndOneThatDoesNotIsShutOut) {
  Rank& sender = *cluster.add().rank;
  Rank& receiver = *cluster.add().rank;
  Buffer out(sender.buffers, large);
  Buffer in(receiver.buffers, large);
  const auto cancel = [&] {
    EXPECT_TRUE(sender.call([&](Engine& engine) { return engine.cancel(engine.member(), &out); }));
  };
  const auto deliver = [&](uint64_t id) {
    out.write(pattern(id, large));
    send(sender, receiver.seat, out);
    receive(receiver, in);
    EXPECT_EQ(await_entry(sender, {&sender, &receiver}, 10 * second_ns).error, 0);
    EXPECT_EQ(await_entry(receiver, {&sender, &receiver}, second_ns).error, 0);
    EXPECT_TRUE(in.holds(pattern(id, large)));
  };
  deliver(1);
  send(sender, receiver.seat, out);
  cancel();
  EXPECT_EQ(await_entry(sender, {&sender, &receiver}, Cancellations::patience_ns / 2).error, FI_ECANCELED);
  deliver(2);
  EXPECT_EQ(sender.stats().traffic[static_cast<size_t>(LinkKind::verbs)].connections.get(), 1U);

  receive(receiver, in);
  send(sender, receiver.seat, out);
  cancel();
  EXPECT_EQ(await_entry(sender, {&sender}, Cancellations::abort_ns + second_ns).error, FI_ECANCELED);
  out.write(pattern(3, large));
  EXPECT_NE(await_entry(receiver, {&sender, &receiver}, 10 * second_ns).error, 0);
  EXPECT_FALSE(in.holds(pattern(3, large)));
  deliver(4);
  sender.accepted_transmits += 5;
}

}  // namespace
}  // namespace pinion::sim
