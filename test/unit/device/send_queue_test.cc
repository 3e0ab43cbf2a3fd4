#include "link/verbs/queue/send_queue.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "mock_verbs.h"

namespace pinion::verbs {
namespace {

using test::PostedRequest;

constexpr uint64_t peer_scratch = 0x1000;
constexpr RemoteBuffer target{0x2000, 1};
constexpr bool for_rma = true;
constexpr size_t small = 32;
constexpr size_t buffered = 1000;
constexpr Sizing sizes{
    .packet_bytes = min_packet_bytes, .send_buffers = 16, .send_depth = 64, .send_credits = 256};

RequestId id_of(const PostedRequest& request) { return std::bit_cast<RequestId>(request.wr_id); }

bool send(SendQueue& queue, size_t bytes, CommitOptions options = {}) {
  if (queue.reserve(bytes) == nullptr) return false;
  queue.commit(bytes, options);
  return true;
}

size_t fill(SendQueue& queue, size_t bytes) {
  size_t count = 0;
  while (send(queue, bytes)) ++count;
  return count;
}

void transfer(SendQueue& queue, bool is_read) {
  const ibv_sge piece{.length = 8};
  Work* work = queue.begin_work(false);
  ASSERT_NE(work, nullptr);
  queue.post_transfer(*work, is_read, {&piece, 1}, target);
}

class Sending : public test::MockVerbs {
 protected:
  Sending() { pool_.set_stats(stats_, bytes_); }
  ~Sending() override {
    for (SendQueue& queue : queues_) queue.release_all();
    EXPECT_EQ(pool_.buffers().free(), pool_.buffers().size());
  }

  SendQueue& open(bool rma = false) { return queues_.emplace_back(pool_, new_setup(rma), tasks_, task_); }

  SendQueue::Setup new_setup(bool rma) {
    const auto key = static_cast<uint32_t>(qps_.size() + 1);
    return {qps_.emplace_back(adapter_.create_queue_pair({.inline_data = true}, key)),
            key,
            sizes.send_depth,
            rma,
            {peer_scratch, 0}};
  }

  // Completes what `queue` has posted, and what it posts in response. Returns the packets confirmed.
  uint32_t complete(SendQueue& queue) {
    uint32_t confirmed = 0;
    for (; completed_ < posted.size(); ++completed_) {
      const PostedRequest request = posted[completed_];
      if (request.signalled() && queue.owns(id_of(request))) confirmed += queue.on_success(id_of(request));
      while (Work* work = queue.finished_work()) queue.discard(*work);
    }
    return confirmed;
  }

  [[nodiscard]] long signalled() const { return std::ranges::count_if(posted, &PostedRequest::signalled); }

  Device adapter_{"mock0", 1};
  RegistrationCache cache_{adapter_, Settings{.monitor = MonitorChoice::none}};
  TrafficStats stats_;
  Stat bytes_;
  TaskQueue tasks_;
  Task task_;
  SendPool pool_{cache_, sizes};
  std::deque<QueuePair> qps_;
  std::deque<SendQueue> queues_;
  size_t completed_ = 0;
};

TEST_F(Sending, ASmallMessageIsOneInlineRequestAndFewAreSignalled) {
  SendQueue& queue = open();
  constexpr long count = 70'000 / 16 * 16;  // past the wrap of the sequence
  for (long sent = 0; sent < count; ++sent) {
    if (send(queue, small)) continue;
    complete(queue);
    ASSERT_TRUE(send(queue, small));
  }
  EXPECT_EQ(doorbells, count);
  EXPECT_EQ(signalled(), count / 16);
  EXPECT_TRUE(std::ranges::all_of(posted, [](auto& request) { return request.flags & IBV_SEND_INLINE; }));
}

TEST_F(Sending, MoreSharesADoorbellUntilAnotherQueueSends) {
  SendQueue& queue = open();
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(send(queue, small, {.more = true}));
  EXPECT_EQ(doorbells, 1);
  ASSERT_TRUE(send(open(), small));
  EXPECT_EQ(doorbells, 3);
  ASSERT_EQ(posted.size(), 21U);
  EXPECT_TRUE(queue.owns(id_of(posted[19])));
}

TEST_F(Sending, AStreamOfConfirmedSendsIsSettledAtItsEnd) {
  SendQueue& queue = open();
  for (int i = 0; i < 60; ++i) ASSERT_TRUE(send(queue, small, {.confirm = true}));
  EXPECT_TRUE(posted.front().signalled());
  EXPECT_EQ(complete(queue), 60U);
  EXPECT_EQ(posted.size(), 61U);
  EXPECT_EQ(signalled(), 5);
}

TEST_F(Sending, AnIdleTailGivesItsBufferBack) {
  SendQueue& queue = open();
  ASSERT_TRUE(send(queue, buffered));
  EXPECT_EQ(signalled(), 0);
  for (int ticks = 0; ticks < 2; ++ticks) {
    EXPECT_TRUE(pool_.needs_tick());
    pool_.tick(1);
  }
  EXPECT_EQ(posted.back().remote_address, peer_scratch);
  EXPECT_TRUE(pool_.needs_tick()) << "the ping may never complete";
  complete(queue);
  for (int ticks = 0; ticks < 2; ++ticks) pool_.tick(1);
  EXPECT_FALSE(pool_.needs_tick());
  EXPECT_EQ(pool_.buffers().free(), sizes.send_buffers);
}

TEST_F(Sending, StalledPeersCannotStarveALiveOne) {
  // Half of the pool, and then the signalled request that will free them.
  EXPECT_EQ(fill(open(), buffered), sizes.send_buffers / 2 + 1);
  constexpr uint32_t stalled = 40;
  for (uint32_t i = 0; i < stalled; ++i) {
    SendQueue& queue = open();
    if (fill(queue, buffered) != 0) continue;
    EXPECT_TRUE(pool_.tick(1));
    EXPECT_EQ(fill(queue, buffered), 1U);
  }
  EXPECT_LE(pool_.buffers().size(), sizes.send_buffers + stalled + 8);
  SendQueue& live = open();
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(send(live, buffered) || (pool_.tick(1) && send(live, buffered)));
    complete(live);
  }
}

TEST_F(Sending, RequestsNeverOutnumberTheCompletionQueue) {
  for (int i = 0; i < 300; ++i) fill(open(), small);
  for (SendQueue& queue : queues_) queue.signal_tail();
  EXPECT_TRUE(std::ranges::all_of(queues_, [](auto& queue) { return queue.in_flight() < sizes.send_depth; }));
  EXPECT_TRUE(queues_.front().post_drain());
  for (SendQueue& queue : queues_) std::ignore = queue.post_drain();
  EXPECT_EQ(posted.size(), sizes.send_credits);
}

TEST_F(Sending, WritesFinishOnlyWithALaterReadOfThePeersWord) {
  SendQueue& queue = open(for_rma);
  for (int i = 0; i < 10; ++i) transfer(queue, false);
  EXPECT_EQ(queue.finished_work(), nullptr);
  complete(queue);
  EXPECT_EQ(queue.transfers_in_flight(), 0U);
  EXPECT_EQ(posted.size(), 12U);
  for (const PostedRequest& request : posted) {
    EXPECT_EQ(request.signalled(), request.opcode == IBV_WR_RDMA_READ);
    EXPECT_EQ(request.signalled(), request.remote_address == peer_scratch);
  }
}

TEST_F(Sending, ASignalledWriteStillWaitsForItsFlush) {
  Sizing each_signalled = sizes;
  each_signalled.signals_writes = true;
  SendPool pool(cache_, each_signalled);
  pool.set_stats(stats_, bytes_);
  SendQueue queue(pool, new_setup(for_rma), tasks_, task_);
  transfer(queue, false);
  ASSERT_EQ(signalled(), 2);
  queue.on_success(id_of(posted[0]));
  EXPECT_EQ(queue.finished_work(), nullptr);
  queue.on_success(id_of(posted[1]));
  EXPECT_NE(queue.finished_work(), nullptr);
  queue.release_all();
}

TEST_F(Sending, OnlyAWriteBehindARealReadIsFenced) {
  SendQueue& queue = open(for_rma);
  transfer(queue, false);
  transfer(queue, false);
  EXPECT_EQ(posted.back().flags & IBV_SEND_FENCE, 0U);
  transfer(queue, true);
  transfer(queue, false);
  EXPECT_NE(posted.back().flags & IBV_SEND_FENCE, 0U);
}

TEST_F(Sending, ABadKeyFailsItsOwnTransferAndCancelsThoseBehind) {
  SendQueue& queue = open(for_rma);
  for (int i = 0; i < 4; ++i) transfer(queue, false);
  ASSERT_EQ(posted.size(), 5U);  // the second is the flush of the first
  queue.on_success(id_of(posted[1]));
  queue.on_error(id_of(posted[3]), IBV_WC_REM_ACCESS_ERR);
  queue.on_error(id_of(posted[4]), IBV_WC_WR_FLUSH_ERR);
  std::vector<int> outcomes;
  while (Work* work = queue.remaining_work()) {
    outcomes.push_back(queue.outcome_of(*work, FI_EIO));
    queue.discard(*work);
  }
  EXPECT_EQ(outcomes, (std::vector{0, 0, FI_EACCES, FI_ECANCELED}));
}

TEST_F(Sending, AWriteWhoseFlushIsLostHasNotSucceeded) {
  SendQueue& queue = open(for_rma);
  transfer(queue, false);
  queue.on_error(id_of(posted[1]), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(queue.outcome_of(*queue.remaining_work(), FI_ECONNRESET), FI_ECONNRESET);
}

TEST_F(Sending, SendsBeforeTheFirstFailureAreConfirmed) {
  SendQueue& queue = open();
  for (int i = 0; i < 5; ++i) ASSERT_TRUE(send(queue, small, {.confirm = true}));
  EXPECT_EQ(queue.on_error(id_of(posted[3]), IBV_WC_WR_FLUSH_ERR), 3U);
  EXPECT_EQ(queue.on_error(id_of(posted[4]), IBV_WC_WR_FLUSH_ERR), 0U);
}

TEST_F(Sending, ARefusedPostStopsTheQueueAndIsLeftToThePoll) {
  SendQueue& queue = open();
  post_error = EINVAL;
  EXPECT_EQ(fill(queue, buffered), 1U);
  EXPECT_EQ(queue.post_error(), EINVAL);
  EXPECT_TRUE(task_.due_hook.is_linked());
}

}  // namespace
}  // namespace pinion::verbs
