// What one operation promises about others: fences, completion levels on counters, and FI_MORE.
#include <algorithm>

#include "api/transfers.h"

namespace pinion::test {
namespace {

enum class Call { send, write, write_with_data, atomic };

// Each sets a word of the target to `value`. A send needs a receive for that word, with tag 0.
ssize_t set_word(Endpoint& from, fi_addr_t peer, Call call, Value<uint64_t>& value, Target target,
                 uint64_t flags) {
  if (call == Call::send) return send_with(from, peer, bytes_in(value), 0, flags);
  if (call == Call::atomic) {
    const fi_ioc operand{value.data(), 1};
    const fi_rma_ioc element{target.address, 1, target.key};
    const fi_msg_atomic message{&operand, nullptr, 1, peer, &element, 1, FI_UINT64, FI_ATOMIC_WRITE, &value};
    return fi_atomicmsg(from.ep, &message, flags);
  }
  const iovec buffer{value.data(), 8};
  const fi_rma_iov window{target.address, 8, target.key};
  const fi_msg_rma message{&buffer, nullptr, 1, peer, &window, 1, &value};
  return fi_writemsg(from.ep, &message, flags | (call == Call::write_with_data ? FI_REMOTE_CQ_DATA : 0));
}

// Polls one endpoint alone, for a moment.
void leave_target_busy(Endpoint& initiator) {
  for (const auto end = Clock::now() + quiet_time(); Clock::now() < end; relax()) initiator.poll();
}

// Two endpoints of one thread, so that a test decides exactly when the target polls.
struct Pair {
  explicit Pair(const Options& options = {}) : a(options), b(options), to_b(a.insert(b.name())) {
    b.insert(a.name());
    EXPECT_EQ(finish([&] { a.start_read(to_b, bytes_in(seen), region.target); }, seen.data()), 0);
  }
  template <class Start>
  int finish(Start start, void* context) {
    start();
    b.poll_until([&] {
      a.poll();
      return std::ranges::count(a.completions, context, &Completion::op_context) != 0;
    });
    return a.result(context).err;
  }
  // Polls both until nothing is under way, and forgets the completions.
  void drain() {
    b.poll_until([&] { return a.poll(), a.census().empty() && b.census().empty(); });
    b.poll_for(quiet_time());
    a.poll();
    for (Endpoint* side : {&a, &b}) {
      for (const Completion& done : std::exchange(side->completions, {})) EXPECT_EQ(done.err, 0);
    }
  }

  Endpoint a, b;
  fi_addr_t to_b;
  Value<uint64_t> word, seen;
  Region region{b.domain, bytes_in(word)};
};

TEST(Fence, EveryKindOfOperationReplacesOrSeesTheResultOfEveryEarlierKind) {
  run_processes({.ranks = 1}, [](Process& /*process*/) {
    Pair pair;
    uint64_t next = 0;
    const auto start = [&](Call call, Value<uint64_t>& value, uint64_t flags) {
      value.set(++next);
      if (call == Call::send) pair.b.start_receive(0, bytes_in(pair.word));
      must(set_word(pair.a, pair.to_b, call, value, pair.region.target, flags));
    };
    for (const Call earlier : {Call::send, Call::write, Call::write_with_data, Call::atomic}) {
      Value<uint64_t> first;
      Value<uint64_t> second;
      for (const Call later : {Call::send, Call::write, Call::atomic}) {
        start(earlier, first, 0);
        start(later, second, FI_FENCE);
        leave_target_busy(pair.a);
        pair.drain();
        EXPECT_EQ(pair.word.get(), second.get())
            << static_cast<int>(earlier) << " then " << static_cast<int>(later);
      }
      start(earlier, first, 0);
      const iovec buffer{pair.seen.data(), 8};
      const fi_rma_iov window{pair.region.target.address, 8, pair.region.target.key};
      const fi_msg_rma read{&buffer, nullptr, 1, pair.to_b, &window, 1};
      must(fi_readmsg(pair.a.ep, &read, FI_FENCE));
      leave_target_busy(pair.a);
      pair.drain();
      EXPECT_EQ(pair.seen.get(), first.get()) << static_cast<int>(earlier) << " then a read";
    }
  });
}

TEST(Fence, ItsCompletionLevelCoversAnEarlierSend) {
  run_processes({.ranks = 1}, [](Process& /*process*/) {
    Pair pair;
    Value<uint64_t> received;
    Value<uint64_t> value(5);
    pair.b.start_receive(0, bytes_in(received));
    pair.a.send(pair.to_b, bytes_in(value));
    const auto write = [&] {
      must(set_word(pair.a, pair.to_b, Call::write, value, pair.region.target,
                    FI_FENCE | FI_DELIVERY_COMPLETE));
      leave_target_busy(pair.a);
    };
    EXPECT_EQ(pair.finish(write, &value), 0);
    EXPECT_EQ(received.get(), value.get());
    pair.drain();
  });
}

TEST(Counters, AnInjectIsCountedAtTheDefaultCompletionLevel) {
  for (const uint64_t level : {FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE}) {
    run_processes({.ranks = 1}, [level](Process& /*process*/) {
      Pair pair({.hints = [level](fi_info& hints) { hints.tx_attr->op_flags = level; }, .counters = FI_SEND});
      Value<uint64_t> received;
      const Value<uint64_t> value(5);
      pair.b.start_receive(0, bytes_in(received));
      must(fi_tinject(pair.a.ep, value.data(), 8, pair.to_b, 0));
      leave_target_busy(pair.a);
      const auto counted = [&] { return fi_cntr_read(pair.a.counter(FI_SEND)) == 1; };
      if (!counted()) pair.b.poll_until(counted);
      EXPECT_EQ(received.get(), value.get());
      pair.drain();
    });
  }
}

TEST(More, ABatchLeavesWithAnyCallThatFailsOrTransmitsWithoutIt) {
  run_ranks({.job = without_helper()}, [](Rank& r) {
    r.connect_all();
    Bytes bytes(2 * r.info->tx_attr->inject_size);
    Value<uint64_t> word;
    const std::vector<std::function<void()>> endings{
        [&] { EXPECT_EQ(fi_inject(r.ep, bytes.data(), bytes.size(), 1), -FI_EMSGSIZE); },
        [&] { EXPECT_EQ(fi_inject(r.ep, bytes.data(), 1, 99), -FI_EINVAL); },
        [&] { EXPECT_EQ(fi_recv(r.ep, nullptr, 1, nullptr, 1, nullptr), -FI_EINVAL); },
        [&] { EXPECT_EQ(fi_inject_write(r.ep, bytes.data(), bytes.size(), 1, 0, 0), -FI_EMSGSIZE); },
        [&] { must(fi_tinject(r.ep, bytes.data(), 1, 0, 1)); },  // on another link
    };
    for (const auto& end_batch : endings) {
      if (r.rank == 1) {
        r.receive(0, bytes_in(word));
        r.tell(0);
        continue;
      }
      must(send_with(r, 1, bytes_in(word), 0, FI_MORE));
      end_batch();
      r.hear(1, Progress::no);
      r.complete(word.data());
    }
    if (r.rank == 0) r.receive(0, bytes, 1);
  });
}

}  // namespace
}  // namespace pinion::test
