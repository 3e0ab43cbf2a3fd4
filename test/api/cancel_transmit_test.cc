// fi_cancel of sends, RMA and atomics: each ends once, and its buffer is then the program's again.
#include <algorithm>

#include "api/transfers.h"

namespace pinion::test {
namespace {

const RankJob one_sided{.options = {.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_FENCE}};

void cancel(Rank& r, const void* context) { must(fi_cancel(&r.ep->fid, const_cast<void*>(context))); }

TEST(Cancel, AnUnmatchedSendIsNeverReceived) {
  run_ranks([](Rank& r) {
    std::vector<Bytes> messages;
    for (uint64_t seed = 0; seed < 20; ++seed) messages.push_back(pattern(140 * kib, seed));
    if (r.rank == 0) {
      for (const Bytes& message : messages) r.start_send(1, message);
    } else {
      await_unexpected(r, messages.size());
    }
    r.barrier();
    for (size_t i = messages.size(); r.rank == 0 && i-- > 0;) {
      if (i == 7) continue;
      cancel(r, messages[i].data());
      EXPECT_EQ(r.result(messages[i].data()).err, FI_ECANCELED);
    }
    r.barrier();
    if (r.rank == 0) return r.complete_all(1);
    EXPECT_EQ(r.stats().unexpected_messages, 1);
    r.receive(0, messages[0]);
    EXPECT_TRUE(holds(messages[0], 7));
  });
}

TEST(Cancel, OperationsThatHaveNotBegunEndAtOnceAndTheOthersGoOn) {
  run_ranks(one_sided, [](Rank& r) {
    Bytes window(8);
    const Region region(r.domain, window);
    const Target at = r.exchange(region.target)[1];
    Bytes first(rendezvous_bytes);
    if (r.rank == 0) {
      std::array<Bytes, 4> held{Bytes{1}, Bytes{2}, Bytes{3}, Bytes{4}};
      r.start_send(1, first);
      r.post([&] { return send_with(r, 1, held[0], 0, FI_FENCE | FI_COMPLETION); });
      r.start_write(1, held[1], at);
      r.start_read(1, held[2], at);
      r.start_send(1, held[3]);
      for (const size_t i : {1, 2, 0}) {
        cancel(r, held[i].data());
        r.poll();
        ASSERT_FALSE(r.completions.empty());
        EXPECT_EQ(r.result(held[i].data()).err, FI_ECANCELED);
      }
      r.complete(held[3].data());
      r.tell(1);
      r.complete(first.data());
      return r.barrier();
    }
    r.hear(0);
    r.receive(0, first);
    r.receive(0, first);
    EXPECT_EQ(value_of(first[0]), 4);
    r.barrier();
    EXPECT_TRUE(all_zero(window));
  });
}

TEST(Cancel, ASendThatRacesWithItsReceiveIsEitherReceivedOrNot) {
  run_ranks([](Rank& r) {
    r.connect_all();
    for (uint64_t round = 0; round < scaled(40U, 6U); ++round) {
      Bytes bytes = r.rank == 0 ? pattern(rendezvous_bytes, round) : Bytes(rendezvous_bytes);
      r.barrier();
      if (r.rank == 0) {
        r.start_send(1, bytes, round);
        cancel(r, bytes.data());
        const int error = r.result(bytes.data()).err;
        wipe(bytes);
        r.tell(1, error);
        continue;
      }
      if (round % 2 == 0) r.poll_for(1ms);
      r.start_receive(0, bytes, round);
      const int sent = r.hear<int>(0);
      cancel(r, bytes.data());
      const int received = r.result(bytes.data()).err;
      EXPECT_TRUE(sent == FI_ECANCELED || (sent == 0 && received == 0)) << sent << " " << received;
      EXPECT_TRUE(received != 0 || holds(bytes, round));
    }
  });
}

TEST(Cancel, EverythingEndsWhileThePeerIsStopped) {
  run_ranks({.job = {.may_warn = {"lost peer"}}, .options = one_sided.options}, [](Rank& r) {
    constexpr size_t length = rendezvous_bytes;
    Bytes window = pattern(2 * length, 1);
    const Region region(r.domain, window);
    const Target at = r.exchange(region.target)[1];
    Bytes room(length);
    r.connect_all();
    if (r.rank == 1) {
      r.start_receive(FI_ADDR_UNSPEC, room, 1);
      r.barrier();
      r.hear(0);
      cancel(r, room.data());
      const int error = r.result(room.data()).err;
      EXPECT_TRUE(error != 0 || holds(room, 2)) << "it received what the sender wrote after cancelling";
      EXPECT_LT(std::ranges::count(Bytes(std::span(window).subspan(length, 64)).on_host(), 0xee), 64);
      r.tell(0);
      return expect_messages_flow(r, 0);
    }
    EXPECT_EQ(r.read(1, room, at), 0);
    r.barrier();
    Process::stop(1);
    std::array<Bytes, 6> buffers;
    for (size_t i = 0; i < buffers.size(); ++i) buffers[i] = pattern(i < 3 ? length : 8, 2);
    r.start_send(1, buffers[0], 1);
    r.start_write(1, buffers[1], at + length);
    r.start_read(1, buffers[2], at);
    r.start_read(1, buffers[3], at);
    r.post([&] { return send_with(r, 1, buffers[4], 2, FI_DELIVERY_COMPLETE | FI_COMPLETION); });
    r.post([&] {
      return fi_fetch_atomic(r.ep, nullptr, 1, nullptr, buffers[5].data(), nullptr, 1, at.address, at.key,
                             FI_UINT64, FI_ATOMIC_READ, buffers[5].data());
    });
    for (const Bytes& buffer : buffers) cancel(r, buffer.data());
    for (size_t i = 0; i < buffers.size(); ++i) {
      const int error = r.result(buffers[i].data()).err;
      const bool adapter_may_finish = over_verbs() && i >= 1 && i <= 3;
      EXPECT_TRUE(error == FI_ECANCELED || (error == 0 && adapter_may_finish))
          << i << ": " << fi_strerror(error);
      wipe(buffers[i], 0xee);
    }
    Process::resume(1);
    r.settle();
    r.tell(1);
    r.hear(1);
    expect_messages_flow(r, 1);
    for (const Bytes& buffer : buffers) EXPECT_TRUE(same(buffer, Bytes(buffer.size(), 0xee)));
  });
}

// Mercury takes no other error for the end of an operation that it has cancelled.
TEST(Cancel, AFailureThatIsStillUnreadBecomesACancellation) {
  Options options = one_sided.options;
  options.counters = FI_SEND | FI_RECV;
  run_ranks({.job = {.may_warn = {"lost peer"}}, .options = options}, [](Rank& r) {
    r.connect_all();
    if (r.rank == 1) Process::await_death();
    std::array<Bytes, 3> buffers{Bytes(rendezvous_bytes), Bytes(8), Bytes(8)};
    r.start_send(1, buffers[0]);
    r.start_receive(1, buffers[1]);
    r.start_receive(1, buffers[2]);
    Process::kill(1);
    while (fi_cntr_readerr(r.counter(FI_SEND)) + fi_cntr_readerr(r.counter(FI_RECV)) < 3) relax();
    cancel(r, buffers[0].data());
    cancel(r, buffers[2].data());
    EXPECT_EQ(r.result(buffers[0].data()).err, FI_ECANCELED);
    EXPECT_EQ(r.result(buffers[1].data()).err, FI_ECONNRESET);
    EXPECT_EQ(r.result(buffers[2].data()).err, FI_ECANCELED);
  });
}

}  // namespace
}  // namespace pinion::test
