// The orders between reads, writes, atomics and messages that an endpoint may ask for.
#include <algorithm>

#include "api/transfers.h"

namespace pinion::test {
namespace {

constexpr size_t window_bytes = 200 * kib;

// Rank 0 works on rank 1's window, under the basic mode and then with keys that must be asked about.
void run_ordered(uint64_t order, const std::function<void(Rank&, Bytes&, Target)>& body) {
  for (const bool basic : {true, false}) {
    const auto ask = [=](fi_info& hints) {
      hints.tx_attr->msg_order = order;
      if (!basic) hints.domain_attr->mr_mode = 0;
    };
    run_ranks({.options = {.caps = FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV, .hints = ask}},
              [&](Rank& r) {
                EXPECT_EQ(r.info->tx_attr->msg_order & order, order);
                EXPECT_EQ(r.info->ep_attr->max_order_raw_size, r.info->ep_attr->max_msg_size);
                Bytes window(window_bytes);
                const Region region(r.domain, window);
                r.connect_all();
                body(r, window, r.exchange(basic ? region.target : Target{})[1]);
                r.barrier();
              });
  }
}

// Every operation is posted at once, and each read must see what a copy that runs them in turn sees.
void expect_sequential(Rank& r, Target at, bool with_atomics) {
  struct Step {
    Bytes bytes;
    std::vector<uint8_t> expected;
  };
  std::deque<Step> steps;
  std::vector<uint8_t> model(window_bytes);
  const Value<uint8_t> one(1);
  auto random = seeded(3);
  for (int count = 0; count < scaled(300, 50); ++count) {
    const size_t length = std::array<size_t, 4>{8, 2000, 20'000, window_bytes}[random() % 4];
    const auto last = std::span(model).last(length);
    const Target place = at + (window_bytes - length);
    const uint64_t kind = random() % (with_atomics ? 3 : 2);
    Step& step = steps.emplace_back(Step{pattern(kind == 2 ? 1 : length, count), {}});
    if (kind == 0) {
      std::ranges::copy(step.bytes.on_host(), last.begin());
      r.start_write(1, step.bytes, place);
    } else if (kind == 1) {
      step.expected.assign(last.begin(), last.end());
      r.start_read(1, step.bytes, place);
    } else {
      step.expected = {model.back()++};
      r.post([&] {
        return fi_fetch_atomic(r.ep, one.data(), 1, nullptr, step.bytes.data(), nullptr, 1,
                               at.address + window_bytes - 1, at.key, FI_UINT8, FI_SUM, &step);
      });
    }
  }
  r.complete_all(steps.size());
  for (const Step& step : steps) {
    ASSERT_TRUE(step.expected.empty() || same(step.bytes, step.expected)) << step.bytes.size() << " bytes";
  }
}

TEST(RmaOrder, ReadsAndWritesOfAnySizeTakeEffectInTurn) {
  run_ordered(FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAR,
              [](Rank& r, Bytes&, Target at) {
                if (r.rank == 0) expect_sequential(r, at, false);
              });
}

TEST(RmaOrder, SoDoAtomicsAmongThem) {
  run_ordered(FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_RAR, [](Rank& r, Bytes&, Target at) {
    if (r.rank == 0) expect_sequential(r, at, true);
  });
}

TEST(RmaOrder, AMessageFollowsEarlierWritesAndReads) {
  run_ordered(FI_ORDER_SAW | FI_ORDER_SAR, [](Rank& r, Bytes& window, Target at) {
    Bytes signal(1);
    for (const size_t length : {window_bytes, size_t{8}, window_bytes}) {
      if (r.rank == 1) {
        r.receive(0, signal);
        EXPECT_TRUE(holds(std::span(window).first(length), length));
        r.send(0, signal);
        r.receive(0, signal);
        wipe(window);
      } else {
        Bytes bytes = pattern(length, length);
        r.start_write(1, bytes, at);
        r.post([&] { return fi_tinject(r.ep, signal.data(), 1, 1, 0); });
        r.complete(bytes.data());
        r.receive(1, signal);
        wipe(bytes);
        r.start_read(1, bytes, at);
        r.send(1, signal);
        r.complete(bytes.data());
        EXPECT_TRUE(holds(bytes, length));
      }
      r.barrier();
    }
  });
}

TEST(RmaOrder, AnAccessFollowsEarlierMessagesButNotTheirCompletion) {
  run_ordered(FI_ORDER_RAS | FI_ORDER_WAS | FI_ORDER_SAW, [](Rank& r, Bytes& window, Target at) {
    Bytes unmatched(rendezvous_bytes);
    const auto start = std::span(window).first(20'000);
    if (r.rank == 1) r.start_receive(0, start, 1);
    r.barrier();
    if (r.rank == 1) {
      r.complete(start.data());
      r.receive(0, {}, 3);
      EXPECT_TRUE(holds(start.first(8), 2));
      r.receive(0, unmatched, 2);
      return;
    }
    const Bytes message = pattern(8000, 1);
    const Bytes word = pattern(8, 2);
    Bytes seen(message.size() - 8);
    r.start_send(1, unmatched, 2);
    r.start_send(1, message, 1);
    r.start_read(1, seen, at + 8);
    r.start_write(1, word, at);
    r.start_send(1, {}, 3);
    r.complete_all(5);
    EXPECT_TRUE(same(seen, std::span(message).subspan(8)));
  });
}

}  // namespace
}  // namespace pinion::test
