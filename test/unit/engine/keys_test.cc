// The initiator's remembered keys and the orders that it keeps, without the engine.
#include "engine/rma/rma_initiator.h"
#include "test/unit/engine/one_peer.h"

namespace pinion::test {
namespace {

using wire::Kind;

class RememberedKeys : public OnePeer {
 protected:
  RememberedKeys() { channel_.limits.direct_rma = true; }

  void write(uint64_t key, size_t length) {
    RmaInitiator::enqueue(
        *transmits_.accept(peer_, RmaOperation{buffer(length), length, 0, FI_WRITE | FI_COMPLETION, 0, key}));
    serve();
  }
  void serve() { ASSERT_TRUE(initiator_.serve(peer_)); }
  void answer(uint64_t key) {
    EXPECT_EQ(take<wire::Amount>(Kind::key_query).value, key);
    constexpr uint32_t bits = wire::KeyAnswer::exists | wire::KeyAnswer::writable;
    ASSERT_TRUE(initiator_.on_key_answer(peer_, {{}, {0, key, memory_.size()}, 0, 5, bits}));
    serve();
  }
  // The lengths of what the adapter had.
  std::vector<size_t> end_accesses(std::initializer_list<int> errors) {
    std::vector<size_t> lengths;
    const auto accesses = std::exchange(channel_.accesses, {});
    EXPECT_EQ(accesses.size(), errors.size());
    for (const int error : errors) {
      initiator_.on_direct_end(accesses.at(lengths.size()).token, error);
      lengths.push_back(accesses[lengths.size()].length);
    }
    serve();
    return lengths;
  }
  void learn(uint64_t key) {
    write(key, large);
    EXPECT_TRUE(channel_.accesses.empty());
    answer(key);
    end_accesses({0});
    EXPECT_EQ(outcomes(), std::vector{0});
  }

  static constexpr size_t large = 100'000;
  RegionTable chosen_{{.chosen_keys = true}};
  Summons summons_;
  Transmits transmits_{pools_.transmits, heap_, scheduler_, outbox_, completions_, summons_};
  RmaInitiator initiator_{chosen_, scheduler_, outbox_, transmits_, sources_, sinks_};
};

TEST_F(RememberedKeys, ASmallAccessDoesNotWaitForTheAnswer) {
  write(1, 8);
  answer(1);
  take<wire::Write>(Kind::write);
  write(1, 8);
  EXPECT_EQ(channel_.accesses.size(), 1U);
  EXPECT_FALSE(initiator_.on_key_answer(peer_, {})) << "nobody asked";
}

TEST_F(RememberedKeys, ADeadOneIsAskedForOnceAndWhatWasBehindItIsRepeatedInOrder) {
  learn(1);
  learn(2);
  write(1, large);
  write(2, 8);
  write(2, 9);
  end_accesses({FI_EACCES, FI_ECANCELED, FI_ECANCELED});
  answer(1);
  EXPECT_EQ(end_accesses({FI_EACCES, FI_ECANCELED, FI_ECANCELED}), (std::vector<size_t>{large, 8, 9}));
  take<wire::WriteAnnounce>(Kind::write_announce);
  EXPECT_TRUE(channel_.packets.empty());
  end_accesses({0, 0});
  EXPECT_EQ(outcomes(), (std::vector{0, 0}));
}

TEST_F(RememberedKeys, AWriteWhoseFateIsUnknownIsNotRepeated) {
  learn(1);
  write(1, 8);
  write(1, 8);
  end_accesses({FI_ECONNRESET, FI_ECANCELED});
  EXPECT_EQ(outcomes(), (std::vector{FI_ECONNRESET, FI_ECANCELED}));
}

TEST_F(RememberedKeys, TheyEndWithTheConnectionAndTheTableIsBounded) {
  learn(1);
  initiator_.fail_started(peer_, {});
  learn(1);
  RemoteKeys keys;
  for (uint64_t key = 0; key < RemoteKeys::capacity + 10; ++key) ASSERT_NE(keys.await(peer_, key), nullptr);
  EXPECT_EQ(keys.size(), RemoteKeys::capacity);
}

TEST_F(RememberedKeys, OrderedWritesWaitOnlyWhenTheyChangeTheirWay) {
  transmits_.require_orders(FI_ORDER_RMA_WAW);
  write(1, 8);
  answer(1);
  write(1, 8);
  write(1, 8);
  EXPECT_TRUE(channel_.accesses.empty());
  ASSERT_TRUE(
      initiator_.on_write_reply(peer_, {{}, take<wire::Write>(Kind::write).request, wire::Outcome::success}));
  serve();
  EXPECT_EQ(channel_.accesses.size(), 2U);
}

}  // namespace
}  // namespace pinion::test
