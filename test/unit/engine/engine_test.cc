#include "engine/engine.h"

#include <gtest/gtest.h>

#include <array>
#include <functional>

#include "engine/wire/wire.h"
#include "observe/log.h"
#include "test/unit/engine/node.h"

namespace pinion::test {
namespace {

class EngineTest : public testing::Test {
 protected:
  void open(unsigned seed = 1, const Settings& settings = {}) {
    a_.reset();
    b_.reset();
    network_ = MemoryNetwork(seed);
    a_ = std::make_unique<Node>(network_, 0, settings);
    b_ = std::make_unique<Node>(network_, 1, settings);
  }
  void SetUp() override { open(); }

  [[nodiscard]] bool run_until(const std::function<bool()>& reached) {
    for (int round = 0; round < 200000 && !reached(); ++round) {
      Node* node = network_.chance(50) ? a_.get() : b_.get();
      if (node != nullptr) node->poll();
    }
    return reached();
  }
  [[nodiscard]] bool run_until_done(size_t at_a, size_t at_b) {
    return run_until([&] { return a_->done.size() >= at_a && (at_b == 0 || b_->done.size() >= at_b); });
  }
  void settle() {
    for (int round = 0; round < 50; ++round) {
      a_->poll();
      b_->poll();
    }
  }
  void expect_nothing_left() {
    settle();
    EXPECT_TRUE(a_->engine->census().empty());
    EXPECT_TRUE(b_->engine->census().empty());
    EXPECT_TRUE(network_.exposures.empty());
  }

  Data random_data(size_t length) {
    Data data(length);
    for (size_t index = 0; index < length; index += 3) data[index] = static_cast<uint8_t>(network_.random());
    return data;
  }
  std::vector<iovec> cut(Data& data) {
    std::vector<iovec> pieces;
    size_t offset = 0;
    for (size_t left = 1 + network_.random() % max_iov_count; left != 0; --left) {
      const size_t size = left == 1 ? data.size() - offset : network_.random() % (data.size() - offset + 1);
      pieces.push_back({data.data() + offset, size});
      offset += size;
    }
    return pieces;
  }
  void spoil_link() {
    const auto sometimes = [this] { return network_.chance(50) ? 0 : 30; };
    network_.faults = {1 + network_.random() % 8, 3000 + network_.random() % 30000, sometimes(), sometimes(),
                       sometimes()};
  }

  void send(Data& data, uint64_t tag, uint64_t flags = 0) {
    ASSERT_EQ(a_->engine->send(a_->engine->member(),
                               {cut(data), data.size(), 1, FI_TAGGED | FI_COMPLETION | flags, tag, 0, &data}),
              0);
  }
  void receive(Data& data, uint64_t tag, fi_addr_t from = FI_ADDR_UNSPEC) {
    ASSERT_EQ(b_->engine->receive(b_->engine->inbox(),
                                  {cut(data), data.size(), from, FI_TAGGED | FI_COMPLETION, tag, 0, &data}),
              0);
  }
  Region& expose(Data& data) {
    return b_->regions.insert(reinterpret_cast<uintptr_t>(data.data()), data.size(),
                              Access::remote_read | Access::remote_write, {}, false);
  }
  void access(uint64_t direction, Data& data, const Region& region) {
    ASSERT_EQ(a_->engine->rma(a_->engine->member(), {cut(data), data.size(), 1, direction | FI_COMPLETION,
                                                     region.address, region.key, 0, &data}),
              0);
  }
  template <class Header>
  void forge(const Header& header, size_t payload_bytes = 0) {
    std::vector<std::byte> packet(sizeof header + payload_bytes);
    std::memcpy(packet.data(), &header, sizeof header);
    b_->link->channels.front()->inbox.push_back(packet);
  }
  void connect() {
    Data nothing;
    send(nothing, 99);
    receive(nothing, 99);
    ASSERT_TRUE(run_until_done(1, 1));
    a_->done.clear();
    b_->done.clear();
  }
  // Leaves one send waiting for room at each of more peers than a poll retries.
  void block_on_a_crowd() {
    network_.faults.queued_packets = 0;
    for (int node = 2; node < 42; ++node) {
      crowd_.push_back(std::make_unique<MemoryLink>(network_, address_of(node)));
      const fi_addr_t index = a_->addresses.insert(address_of(node));
      ASSERT_EQ(a_->engine->send(a_->engine->member(), {{}, 0, index, FI_TAGGED | FI_COMPLETION}), 0);
    }
    a_->poll();
    network_.faults.quiet = true;
  }
  [[nodiscard]] bool falls_asleep() {
    for (int round = 0; round < 100; ++round) {
      a_->poll();
      if (a_->engine->prepare_sleep()) return true;
    }
    return false;
  }

  MemoryNetwork network_;
  std::vector<std::unique_ptr<MemoryLink>> crowd_;
  std::unique_ptr<Node> a_;
  std::unique_ptr<Node> b_;
};

TEST_F(EngineTest, MessagesArriveWholeAndInOrderWhateverTheLinkRefuses) {
  const uint64_t warnings = warning_count();
  for (unsigned seed = 1; seed <= 150; ++seed) {
    SCOPED_TRACE(seed);
    open(seed);
    spoil_link();
    constexpr size_t count = 12;
    std::array<Data, count> sent;
    std::array<Data, count> received;
    for (size_t index = 0; index < count; ++index) {
      sent[index] = random_data(network_.random() % (size_t{1} << network_.random() % 18));
      received[index].resize(network_.chance(80) ? sent[index].size() : sent[index].size() / 2);
    }
    constexpr std::array<uint64_t, 4> levels{0, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE,
                                             FI_MATCH_COMPLETE};
    for (size_t sends = 0, receives = 0; sends < count || receives < count;) {
      if (sends < count && network_.chance(40))
        send(sent[sends++], 7, levels[network_.random() % levels.size()]);
      if (receives < count && network_.chance(30)) receive(received[receives++], 7);
      (network_.chance(50) ? a_ : b_)->poll();
    }
    ASSERT_TRUE(run_until_done(count, count));
    for (const auto& entry : a_->done) EXPECT_EQ(entry.error, 0);
    for (const auto& entry : b_->done) {
      const Data& buffer = *static_cast<Data*>(entry.completion.context);
      const Data& message = sent[static_cast<size_t>(&buffer - received.data())];
      EXPECT_EQ(entry.error, buffer.size() < message.size() ? FI_ETRUNC : 0);
      EXPECT_EQ(entry.overflow_bytes, message.size() - buffer.size());
      EXPECT_TRUE(std::equal(buffer.begin(), buffer.end(), message.begin()));
    }
    expect_nothing_left();
  }
  EXPECT_EQ(warning_count(), warnings);
}

TEST_F(EngineTest, AFencedReadSeesTheWriteWhateverTheLinkRefuses) {
  const uint64_t warnings = warning_count();
  for (unsigned seed = 1; seed <= 150; ++seed) {
    SCOPED_TRACE(seed);
    open(seed);
    spoil_link();
    Data written = random_data(1 + network_.random() % (size_t{1} << network_.random() % 18));
    Data target(written.size());
    Data read(written.size());
    const Region& region = expose(target);
    access(FI_WRITE, written, region);
    access(FI_READ | FI_FENCE, read, region);
    ASSERT_TRUE(run_until_done(2, 0));
    EXPECT_EQ(a_->done[0].error + a_->done[1].error, 0);
    EXPECT_TRUE(read == written);
    expect_nothing_left();
  }
  EXPECT_EQ(warning_count(), warnings);
}

TEST_F(EngineTest, NoByteMovesAfterARegionClosesInMidTransfer) {
  int denied = 0;
  for (unsigned seed = 1; seed <= 100; ++seed) {
    SCOPED_TRACE(seed);
    open(seed);
    spoil_link();
    Data local(100000, 1);
    Data target(local.size(), 2);
    Region& region = expose(target);
    access(seed % 2 == 0 ? FI_WRITE : FI_READ, local, region);
    for (unsigned round = 0; round < seed / 2; ++round) (round % 2 == 0 ? a_ : b_)->poll();
    b_->engine->region_closing(region);
    b_->regions.remove(region);
    std::ranges::fill(target, 3);
    ASSERT_TRUE(run_until_done(1, 0));
    expect_nothing_left();
    EXPECT_EQ(std::ranges::count(target, 3), static_cast<ptrdiff_t>(target.size()));
    EXPECT_EQ(std::ranges::count(local, 3), 0);
    ASSERT_EQ(a_->done.size(), 1U);
    if (a_->done[0].error == 0) continue;
    EXPECT_EQ(a_->done[0].error, FI_EACCES);
    ++denied;
  }
  EXPECT_GT(denied, 20);
}

TEST_F(EngineTest, RemovingAnAddressLosesNoMessageThatCrossesIt) {
  for (unsigned seed = 1; seed <= 200; ++seed) {
    SCOPED_TRACE(seed);
    open(seed);
    std::array<Data, 6> sent;
    std::array<Data, 6> received;
    for (size_t index = 0; index < sent.size(); ++index) {
      sent[index] = random_data(network_.chance(70) ? 10 : 40000);
      received[index].resize(sent[index].size());
      receive(received[index], 0);
      send(sent[index], 0);
      for (unsigned polls = network_.random() % 6; polls != 0; --polls)
        (network_.chance(50) ? a_ : b_)->poll();
      const int other = network_.chance(50) ? 1 : 0;
      Node& node = other == 1 ? *a_ : *b_;
      node.addresses.remove(other);
      node.engine->address_removed(other);
      node.engine->address_inserted(node.addresses.insert(address_of(other)));
    }
    ASSERT_TRUE(run_until_done(sent.size(), sent.size()));
    EXPECT_TRUE(received == sent);
    expect_nothing_left();
  }
}

TEST_F(EngineTest, AMatchFenceCompletesOnlyWhenEarlierMessagesHaveMatchedToo) {
  Data first{1};
  Data fenced{2};
  Data later{3};
  Data room(1);
  send(first, 1);
  send(fenced, 2, FI_FENCE | FI_MATCH_COMPLETE);
  settle();
  send(later, 3);
  receive(room, 2);
  settle();
  ASSERT_EQ(b_->done.size(), 1U) << "the fenced message itself is not held back";
  ASSERT_EQ(a_->done.size(), 2U);
  EXPECT_EQ(a_->done[1].completion.context, &later);
  receive(room, 1);
  settle();
  ASSERT_EQ(a_->done.size(), 3U) << "the later message is still unexpected, and does not count";
  EXPECT_EQ(a_->done[2].completion.context, &fenced);
}

TEST_F(EngineTest, AShutdownEndsEverythingAtOnceWhateverItsState) {
  for (unsigned seed = 1; seed <= 60; ++seed) {
    SCOPED_TRACE(seed);
    open(seed);
    connect();
    spoil_link();
    Data sent(100000, 1);
    Data received(sent.size());
    Data written(50000, 2);
    Data target(written.size());
    Data unused(8);
    send(sent, 0);
    access(FI_WRITE, written, expose(target));
    send(written, 1, FI_FENCE);
    ASSERT_EQ(a_->engine->receive(a_->engine->inbox(),
                                  {cut(unused), unused.size(), FI_ADDR_UNSPEC, FI_TAGGED | FI_COMPLETION}),
              0);
    for (unsigned round = 0; round < seed; ++round) (round % 2 == 0 ? a_ : b_)->poll();
    const uint64_t warnings = warning_count();
    a_->engine->hang_up(address_of(1));
    a_->engine->shut_down(a_->engine->member());
    EXPECT_EQ(warning_count(), warnings);
    EXPECT_TRUE(a_->engine->census().empty());
    std::ranges::fill(sent, 3);
    std::ranges::fill(written, 3);
    receive(received, 0);
    settle();
    EXPECT_EQ(a_->done.size(), 4U);
    EXPECT_EQ(std::ranges::count(received, 3) + std::ranges::count(target, 3), 0);
    EXPECT_TRUE(network_.exposures.empty());
  }
}

TEST_F(EngineTest, ARemovedPeerIsFreed) {
  connect();
  a_->addresses.remove(1);
  a_->engine->address_removed(1);
  settle();
  EXPECT_EQ(a_->engine->stats().peers.get(), 0U);
  EXPECT_EQ(b_->engine->stats().connected_peers.get(), 0U);
  EXPECT_EQ(b_->engine->stats().failed_peers.get(), 0U);
}

TEST_F(EngineTest, AMessageWhoseSenderLeftFailsItsReceiveAndTheNextKeepsItsPlace) {
  Data large(100000);
  Data small{1, 2, 3};
  send(large, 5);
  send(small, 5);
  settle();
  a_.reset();
  b_->poll();
  b_->poll();
  Data first(large.size());
  Data second(small.size());
  receive(first, 5);
  receive(second, 5);
  b_->poll();
  ASSERT_EQ(b_->done.size(), 2U);
  EXPECT_EQ(b_->done[0].error, FI_ECONNRESET);
  EXPECT_NE(b_->done[0].reason.find(address_of(0).text()), std::string::npos);
  EXPECT_EQ(second, small);
}

TEST_F(EngineTest, ACrowdOfFullPeersDoesNotPreventSleep) {
  block_on_a_crowd();
  EXPECT_TRUE(falls_asleep());
}

TEST_F(EngineTest, RoomThatComesJustBeforeSleepServesEveryPeer) {
  block_on_a_crowd();
  ASSERT_TRUE(falls_asleep());
  network_.faults = {};
  ASSERT_FALSE(a_->engine->prepare_sleep());
  network_.faults.quiet = true;
  ASSERT_TRUE(falls_asleep());
  EXPECT_EQ(a_->done.size(), crowd_.size());
}

TEST_F(EngineTest, TheCensusSaysWhatEachRequestWaitsFor) {
  Data large(100000);
  send(large, 5);
  EXPECT_EQ(a_->engine->census().at(0).waiting_for, WaitReason::connection);
  settle();
  const auto entries = a_->engine->census();
  ASSERT_EQ(entries.size(), 2U);
  for (const CensusEntry& entry : entries) {
    EXPECT_EQ(entry.waiting_for, WaitReason::match);
    EXPECT_EQ(entry.peer, address_of(1));
    EXPECT_FALSE(entry.orphaned);
  }
}

TEST_F(EngineTest, ABadPacketEndsItsConnectionAndFailsOnlyWhatNamesThePeer) {
  using wire::Kind;
  const std::vector<std::function<void()>> forgeries{
      [&] { forge(uint8_t{1}); },
      [&] { forge(wire::Prefix{Kind{200}}); },
      [&] { forge(wire::Prefix{Kind::eager}); },
      [&] {
        forge(wire::Prefix{Kind::credit, 0, 1});
      },
      [&] { forge(wire::Prefix{Kind::segment}, 10); },
      [&] { forge(wire::Envelope{{Kind::eager}}, wire::credit_floor); },
      [&] {
        forge(wire::FirstSegment{{Kind::first_segment}, 0, 0, uint64_t{1} << 40}, 10);
      },
      [&] {
        forge(wire::Announce{{Kind::announce}, 0, 0, {1, 10, {0, 0, 11}}});
      },
      [&] {
        forge(wire::Amount{{Kind::credit_returned}, 1});
      },
      [&] {
        forge(wire::Amount{{Kind::credit_request}, uint64_t{1} << 40});
      },
      [&] {
        forge(wire::Atomic{{Kind::atomic}, 1, 0, 0, 0, 8, 0, 8, 999, FI_SUM}, 8);
      },
      [&] {
        forge(wire::Status{{Kind::write_reply}, 1});
      },
      [&] { forge(wire::Prefix{Kind::flushed}); },
  };
  for (size_t index = 0; index < forgeries.size(); ++index) {
    SCOPED_TRACE(index);
    open();
    connect();
    Data directed(8);
    Data wildcard(8);
    receive(directed, 1, 0);
    receive(wildcard, 1);
    const uint64_t warnings = warning_count();
    forgeries[index]();
    settle();
    ASSERT_EQ(b_->done.size(), 1U);
    EXPECT_EQ(b_->done[0].error, EPROTO);
    EXPECT_EQ(b_->done[0].completion.context, &directed);
    EXPECT_EQ(b_->engine->census().size(), 1U);
    EXPECT_EQ(warning_count(), warnings + 1);
  }
}

// Over verbs a close takes round trips, and the endpoint may be gone before they are.
TEST_F(EngineTest, ABadPacketIsReportedBeforeItsConnectionHasEnded) {
  connect();
  const uint64_t warnings = warning_count();
  network_.faults.slow_close = true;
  forge(wire::Prefix{wire::Kind{200}});
  b_->poll();
  b_.reset();
  EXPECT_EQ(warning_count(), warnings + 1);
}

}  // namespace
}  // namespace pinion::test
