// The verbs link with its real control thread and real application threads, over the simulated adapter.
// Its purpose is to run under ThreadSanitizer.
#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <thread>

#include "test/sim/link_user.h"

namespace pinion::sim {

// The real control thread runs the handlers here.
bool run_control_threads() { return false; }

namespace {

constexpr uint16_t first_port = 7000, thread_count = 3;
constexpr uint64_t rounds = 12;

// One application thread. In each round it dials all the others as they dial it, sends each a packet and
// a wake request, writes to each through a second connection, and then ends its channels or its whole link.
class Worker {
 public:
  Worker(uint16_t index, std::barrier<>& barrier, std::array<RemoteBuffer, thread_count>& regions,
         std::atomic<uint64_t>& arrivals)
      : index_(index), barrier_(barrier), regions_(regions), arrivals_(arrivals) {}

  void run() {
    for (uint64_t round = 0; round < rounds; ++round) {
      if (!user_) {
        user_.emplace(*world().threaded_process, first_port + index_);
        regions_[index_] = user_->add_region(memory_);
      }
      barrier_.arrive_and_wait();
      exchange(round);
      wait_for_others();
      end_round(round);
      wait_for_others();
    }
    user_.reset();
  }

 private:
  // Simulated time passes more slowly than real time, so that no handshake times out.
  void step() {
    usleep(100);
    world().advance(50 * microsecond_ns);
    if (!user_) return;
    user_->progress();
    if (++steps_ % 8 == 0)
      user_->call([](Link& link) { return link.wait_fd() >= 0 && link.prepare_sleep(); });
  }
  void until(auto done) {
    while (!done()) step();
  }
  // Relaxed, so that it hides no race.
  void wait_for_others() {
    arrivals_.fetch_add(1, std::memory_order_relaxed);
    awaited_arrivals_ += thread_count;
    until([this] { return arrivals_.load(std::memory_order_relaxed) >= awaited_arrivals_; });
  }
  void for_each_peer(auto visit) {
    for (uint16_t other = 0; other < thread_count; ++other) {
      Address peer = user_->name;
      peer.port = first_port + other;
      if (other != index_) visit(peer, other);
    }
  }

  void exchange(uint64_t round) {
    user_->received.clear();
    user_->transfers.clear();
    for_each_peer([this](const Address& peer, uint16_t /*other*/) { user_->connect(peer); });
    for_each_peer([&](const Address& peer, uint16_t other) {
      const iovec piece{&round, sizeof round};
      until([&] {
        return user_->channel_to(peer) != nullptr && LinkUser::send(*user_->channel_to(peer), round);
      });
      user_->channel_to(peer)->wake_peer();
      until([&] {
        return user_->channel_to(peer)->rma_write({&piece, 1}, regions_[other], true, nullptr, 0) > 0;
      });
    });
    until([this] {
      return user_->received.size() == thread_count - 1 && user_->transfers.size() == thread_count - 1;
    });
    for (const auto& [port, numbers] : user_->received) EXPECT_EQ(numbers, std::vector{round});
    EXPECT_EQ(user_->transfers, std::vector(thread_count - 1, 0));
  }

  void end_round(uint64_t round) {
    const uint64_t way = (round + index_) % 4;
    if (way == 0) return user_.reset();
    for_each_peer([&](const Address& peer, uint16_t /*other*/) {
      Channel* channel = user_->channel_to(peer);
      if (channel != nullptr) way == 1 ? channel->abort() : channel->close();
    });
    for_each_peer([this](const Address& peer, uint16_t /*other*/) {
      until([&] { return user_->channel_to(peer) == nullptr; });
    });
  }

  const uint16_t index_;
  std::barrier<>& barrier_;
  std::array<RemoteBuffer, thread_count>& regions_;
  std::atomic<uint64_t>& arrivals_;
  uint64_t awaited_arrivals_ = 0, steps_ = 0;
  std::array<std::byte, 8> memory_{};
  std::optional<LinkUser> user_;
};

void run_workers(const Profile& profile) {
  alarm(240);
  World world(1);
  world.threaded_process = &world.spawn(world.add_node(profile));
  world.while_paused = [] { usleep(400); };
  std::barrier barrier(thread_count);
  std::array<RemoteBuffer, thread_count> regions{};
  std::atomic<uint64_t> arrivals = 0;
  {
    std::vector<std::jthread> threads;
    for (uint16_t index = 0; index < thread_count; ++index) {
      threads.emplace_back([&, index] { Worker(index, barrier, regions, arrivals).run(); });
    }
  }
  EXPECT_EQ(world.violations(), std::vector<std::string>{});
  EXPECT_EQ(world.leaks(), "");
}

TEST(ConnectorThreads, CrossedDialsAndClosesWithASharedReceiveQueue) { run_workers(mlx5_like); }
TEST(ConnectorThreads, CrossedDialsAndClosesWithoutOne) { run_workers(no_srq); }

}  // namespace
}  // namespace pinion::sim
