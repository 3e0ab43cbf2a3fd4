// An engine with thousands of receives posted, against a plain list.
#include <gtest/gtest.h>
#include <rdma/fi_errno.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>

#include "observe/log.h"
#include "test/unit/engine/node.h"

namespace {
bool out_of_pages = false;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
extern "C" {
decltype(mmap) __real_mmap;
void* __wrap_mmap(void* address, size_t length, int protection, int flags, int fd, off_t offset) {
  return out_of_pages ? MAP_FAILED : __real_mmap(address, length, protection, flags, fd, offset);
}
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)

namespace pinion::test {
namespace {

constexpr uint64_t protocol_bit = uint64_t{1} << 40;

// Node 0 receives from the other two.
class DeepQueue : public testing::Test {
 protected:
  struct Waiting {
    fi_addr_t source;
    uint64_t tag;
    uint64_t ignore;
    Data room;

    [[nodiscard]] bool takes(fi_addr_t from, uint64_t message_tag) const {
      return (source == FI_ADDR_UNSPEC || source == from) && ((tag ^ message_tag) & ~ignore) == 0;
    }
  };
  struct Message {
    fi_addr_t source;
    uint64_t tag;
    Data bytes;
  };

  void SetUp() override { open(1); }
  void TearDown() override { out_of_pages = false; }

  void open(unsigned seed) {
    nodes_.clear();
    receives_.clear();
    messages_.clear();
    network_ = MemoryNetwork(seed);
    for (int node = 0; node < 3; ++node)
      nodes_.push_back(std::make_unique<Node>(network_, node, Settings{}, 3));
  }
  Engine& receiver() { return *nodes_[0]->engine; }
  std::vector<FailedCompletion>& done() { return nodes_[0]->done; }
  [[nodiscard]] size_t live() {
    return receiver().stats().live_requests[static_cast<size_t>(RequestKind::receive)].get();
  }

  template <class Reached>
  void run_until(Reached reached) {
    for (int round = 0; round < 10000 && !reached(); ++round) {
      for (const auto& node : nodes_) {
        if (node != nullptr) node->poll();
      }
    }
    ASSERT_TRUE(reached());
  }

  void expect_match(std::list<Waiting>::iterator receive, std::list<Message>::iterator message) {
    const size_t kept = std::min(receive->room.size(), message->bytes.size());
    ASSERT_NO_FATAL_FAILURE(
        run_until([&] { return !done().empty() && nodes_[message->source]->queue.empty(); }));
    ASSERT_EQ(done().size(), 1U);
    const FailedCompletion got = std::exchange(done(), {}).front();
    ASSERT_EQ(got.completion.context, &*receive);
    EXPECT_EQ(got.completion.flags, FI_RECV | FI_TAGGED);
    EXPECT_EQ(got.completion.tag, message->tag);
    EXPECT_EQ(got.completion.source, message->source);
    EXPECT_EQ(got.completion.length, kept);
    EXPECT_EQ(got.error, kept < message->bytes.size() ? FI_ETRUNC : 0);
    EXPECT_TRUE(
        std::ranges::equal(std::span(receive->room).first(kept), std::span(message->bytes).first(kept)));
    receives_.erase(receive);
    messages_.erase(message);
  }

  void post(fi_addr_t source, uint64_t tag, uint64_t ignore = protocol_bit, size_t bytes = 8,
            size_t pieces = 1) {
    const auto receive = receives_.insert(receives_.end(), {source, tag, ignore, Data(bytes)});
    const size_t first = bytes / pieces;
    const std::array<iovec, 2> room{
        {{receive->room.data(), first}, {receive->room.data() + first, bytes - first}}};
    ASSERT_EQ(receiver().receive(receiver().inbox(), {std::span(room).first(pieces), bytes, source,
                                                      FI_TAGGED | FI_COMPLETION, tag, ignore, &*receive}),
              0);
    const auto message = std::ranges::find_if(
        messages_, [&](const Message& each) { return receive->takes(each.source, each.tag); });
    if (message != messages_.end()) expect_match(receive, message);
  }

  std::list<Message>::iterator start_send(fi_addr_t source, uint64_t tag, size_t bytes) {
    const auto message = messages_.insert(messages_.end(), {source, tag, Data(bytes)});
    for (size_t index = 0; index < bytes; index += 1 + bytes / 16)
      message->bytes[index] = network_.random() | 1;
    const iovec piece{message->bytes.data(), bytes};
    EXPECT_EQ(nodes_[source]->engine->send(nodes_[source]->engine->member(),
                                           {{&piece, 1}, bytes, 0, FI_TAGGED, tag}),
              0);
    return message;
  }

  void send(fi_addr_t source, uint64_t tag, size_t bytes = 8) {
    const uint64_t received = receiver().stats().received_messages.get();
    const auto message = start_send(source, tag, bytes);
    ASSERT_NO_FATAL_FAILURE(run_until([&] { return receiver().stats().received_messages.get() > received; }));
    const auto receive =
        std::ranges::find_if(receives_, [&](const Waiting& each) { return each.takes(source, tag); });
    if (receive != receives_.end()) expect_match(receive, message);
  }

  void cancel(std::list<Waiting>::iterator receive) {
    ASSERT_TRUE(receiver().cancel(receiver().member(), &*receive));
    EXPECT_FALSE(receiver().cancel(receiver().member(), &*receive));
    nodes_[0]->poll();
    ASSERT_EQ(done().size(), 1U);
    const FailedCompletion got = std::exchange(done(), {}).front();
    EXPECT_EQ(got.error, FI_ECANCELED);
    EXPECT_EQ(got.completion.context, &*receive);
    EXPECT_EQ(got.completion.flags, FI_RECV | FI_TAGGED);
    EXPECT_EQ(got.completion.tag, receive->tag);
    EXPECT_EQ(got.completion.buffer, receive->room.data());
    receives_.erase(receive);
  }

  fi_addr_t random_sender() { return 1 + network_.random() % 2; }
  size_t random_size() { return network_.chance(97) ? network_.random() % 40 : network_.random() % 100'000; }
  void post_any_kind(uint64_t tags) {
    constexpr std::array<uint64_t, 3> odd_masks{0, 3, ~uint64_t{0}};
    const fi_addr_t source = network_.chance(20) ? FI_ADDR_UNSPEC : random_sender();
    const uint64_t tag = network_.random() % tags;
    const uint64_t ignore =
        network_.chance(98) ? protocol_bit : odd_masks[network_.random() % odd_masks.size()];
    const size_t bytes = random_size();
    post(source, tag, ignore, bytes, network_.chance(95) ? 1 : 2);
  }
  // Tags from 0, from each sender in turn. One message out of order from each has them indexed.
  void fill_and_index(uint64_t depth, size_t bytes = 8) {
    for (uint64_t tag = 0; tag < depth + 2; ++tag) post(1 + tag % 2, tag, protocol_bit, bytes);
    send(1, depth);
    send(2, depth + 1);
  }

  MemoryNetwork network_;
  std::vector<std::unique_ptr<Node>> nodes_;
  std::list<Waiting> receives_;
  std::list<Message> messages_;
};

TEST_F(DeepQueue, EachMessageFindsTheOldestReceive) {
  const uint64_t warnings = warning_count();
  for (unsigned seed = 1; seed <= 6; ++seed) {
    SCOPED_TRACE(seed);
    open(seed);
    const uint64_t tags = 100U << seed;
    const unsigned cancels = seed % 2 == 0 ? 5 : 0;
    for (unsigned round = 0; round < 5000 && !HasFatalFailure(); ++round) {
      const auto some =
          std::next(receives_.begin(), static_cast<ptrdiff_t>(network_.random() % (live() + 1)));
      if (round < 1000 || some == receives_.end() || network_.chance(40)) {
        post_any_kind(tags);
      } else if (network_.chance(cancels)) {
        cancel(some);
      } else {
        const fi_addr_t source = some->source != FI_ADDR_UNSPEC ? some->source : random_sender();
        const uint64_t tag = network_.chance(90) ? some->tag : network_.random() % tags;
        send(source, tag | (round % 2 * protocol_bit),
             network_.chance(80) ? some->room.size() : random_size());
      }
      ASSERT_EQ(live(), receives_.size());
    }
    while (!receives_.empty()) ASSERT_NO_FATAL_FAILURE(cancel(receives_.begin()));
    EXPECT_TRUE(receiver().census().empty());
    EXPECT_EQ(receiver().stats().request_pool.in_use_bytes.get(), 0U);
  }
  EXPECT_EQ(warning_count(), warnings);
}

TEST_F(DeepQueue, UntaggedReceivesKeepTheirOrderAroundAMultiReceiveBuffer) {
  const auto post_untagged = [&](fi_addr_t source, Data& room, uint64_t flags = 0) {
    const iovec piece{room.data(), room.size()};
    ASSERT_EQ(
        receiver().receive(receiver().inbox(),
                           {{&piece, 1}, room.size(), source, FI_MSG | FI_COMPLETION | flags, 0, 0, &room}),
        0);
  };
  const auto taker_of = [&](Data message) {
    const iovec piece{message.data(), message.size()};
    EXPECT_EQ(nodes_[1]->engine->send(nodes_[1]->engine->member(), {{&piece, 1}, message.size(), 0, FI_MSG}),
              0);
    run_until([&] { return !done().empty(); });
    const Completion last = std::exchange(done(), {}).back().completion;
    EXPECT_EQ(last.flags, FI_RECV | FI_MSG);
    EXPECT_EQ(std::memcmp(last.buffer, message.data(), message.size()), 0);
    return last.context;
  };
  Data for_silent_peer(8);
  Data whole(300);
  Data directed(200);
  Data any(200);
  for (size_t count = 0; count < 500; ++count) post_untagged(2, for_silent_peer);
  post_untagged(FI_ADDR_UNSPEC, whole, FI_MULTI_RECV);
  post_untagged(1, directed);
  post_untagged(FI_ADDR_UNSPEC, any);

  EXPECT_EQ(taker_of(Data(200, 1)), &whole);
  EXPECT_EQ(taker_of(Data(200, 2)), &directed);  // it does not fit the rest of the buffer
  EXPECT_EQ(taker_of(Data(200, 3)), &any);
}

TEST_F(DeepQueue, ReceivesKeepARemovedPeerAliveUntilTheyAreCancelled) {
  fill_and_index(1000);
  nodes_[0]->addresses.remove(2);
  receiver().address_removed(2);
  run_until([polls = 0]() mutable { return ++polls > 100; });
  EXPECT_EQ(receiver().stats().peers.get(), 2U);
  EXPECT_EQ(live(), 1000U);
  while (!receives_.empty()) ASSERT_NO_FATAL_FAILURE(cancel(receives_.begin()));
  EXPECT_TRUE(receiver().census().empty());
}

TEST_F(DeepQueue, ALostPeerFailsItsReceivesAndNoOthers) {
  fill_and_index(1000);
  post(FI_ADDR_UNSPEC, 5000);
  nodes_[0]->link->channels.back()->inbox.emplace_back(1);  // no packet is that short
  run_until([&] { return done().size() >= 500; });
  for (const FailedCompletion& got : std::exchange(done(), {})) {
    EXPECT_NE(got.error, 0);
    EXPECT_EQ(got.completion.source, 2U);
    EXPECT_EQ(receives_.remove_if([&](const Waiting& each) { return &each == got.completion.context; }), 1U);
  }
  EXPECT_EQ(live(), 501U);
  while (!receives_.empty()) ASSERT_NO_FATAL_FAILURE(send(1, receives_.back().tag));
  EXPECT_TRUE(receiver().census().empty());
}

TEST_F(DeepQueue, WithNoMemoryForAnIndexReceivesStillMatch) {
  send(1, 9999);
  send(2, 9999);
  for (uint64_t tag = 0; tag < 1000; ++tag) post(1, tag);
  out_of_pages = true;
  while (!receives_.empty()) {
    ASSERT_NO_FATAL_FAILURE(send(1, receives_.back().tag));
  }
}

TEST_F(DeepQueue, WithNoMemoryForAnIndexWaitingMessagesStillMatch) {
  for (uint64_t tag = 0; tag < 600; ++tag) {
    send(1, tag);
    if (tag == 100) post(1, tag);  // makes the index by source, too small for what follows
  }
  out_of_pages = true;
  while (!messages_.empty()) {
    ASSERT_NO_FATAL_FAILURE(post(messages_.size() % 2 == 0 ? 1 : FI_ADDR_UNSPEC, messages_.back().tag));
  }
  EXPECT_EQ(receiver().stats().unexpected_messages.get(), 0U);
}

TEST_F(DeepQueue, WithNoMemoryForAnUnexpectedMessageOnlyItsSenderIsLost) {
  post(1, 1);
  post(2, 2);
  const iovec none{};
  for (const fi_addr_t sender : {1, 2}) {
    ASSERT_EQ(
        nodes_[sender]->engine->send(nodes_[sender]->engine->member(), {{&none, 1}, 0, 0, FI_TAGGED, 2}), 0);
  }
  out_of_pages = true;
  run_until([&] { return done().size() == 2; });
  for (const FailedCompletion& got : done()) EXPECT_EQ(got.error, got.completion.source == 1 ? FI_ENOMEM : 0);
}

}  // namespace
}  // namespace pinion::test
