// Cross-memory attach between two processes: denied, shared with the sender, and cut short.
#include <rdma/fi_errno.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

#include "base/os/system.h"
#include "test/unit/link/link_fixture.h"

namespace {

// Each runs once, ahead of the link's next system call of its kind.
std::function<void()> before_pull, before_push;
int pulls = 0;

}  // namespace

extern "C" {
decltype(process_vm_readv) __real_process_vm_readv;
decltype(process_vm_writev) __real_process_vm_writev;

ssize_t __wrap_process_vm_readv(pid_t pid, const iovec* here, unsigned long here_count, const iovec* there,
                                unsigned long there_count, unsigned long flags) {
  ++pulls;
  if (before_pull) std::exchange(before_pull, nullptr)();
  return __real_process_vm_readv(pid, here, here_count, there, there_count, flags);
}

ssize_t __wrap_process_vm_writev(pid_t pid, const iovec* here, unsigned long here_count, const iovec* there,
                                 unsigned long there_count, unsigned long flags) {
  if (before_push) std::exchange(before_push, nullptr)();
  return __real_process_vm_writev(pid, here, here_count, there, there_count, flags);
}
}

namespace pinion::test {
namespace {

constexpr size_t buffer_bytes = size_t{2} << 20;

// Exposes a buffer and polls, and so pushes, until told to end.
void serve_buffer(Pipe& parent) {
  const Bytes source = pattern(buffer_bytes, 1);
  Endpoint endpoint;
  parent.put(endpoint.port());
  parent.put_buffer(endpoint.expose(endpoint.accept(), source));
  EXPECT_TRUE(endpoint.until([&] { return parent.has_value(); }));
}

class BulkCopy : public ::testing::Test {
 protected:
  void connect(Child& owner) {
    prctl(PR_SET_PTRACER, owner.pid());
    endpoint = std::make_unique<Endpoint>();
    channel = &endpoint->connect(owner.get());
    exposed = owner.get_buffer();
  }
  ssize_t start_read() { return channel->read(into.data(), into.size(), exposed, nullptr, 1); }

  const Bytes expected = pattern(buffer_bytes, 1);
  Bytes into = Bytes(buffer_bytes);
  std::unique_ptr<Endpoint> endpoint;
  Channel* channel = nullptr;
  RemoteBuffer exposed{};
};

TEST_F(BulkCopy, DeniedAttachIsAnErrorOfReadAndPacketsGoOn) {
  Child reader([&](Pipe& /*parent*/) {
    Child owner(serve_buffer);
    ASSERT_TRUE(deny_system_call(SYS_process_vm_readv, EPERM));
    connect(owner);
    EXPECT_EQ(start_read(), -EPERM);
    EXPECT_EQ(start_read(), -EPERM);
    endpoint->send(*channel, pattern(8000, 1));
    endpoint->progress();
    EXPECT_TRUE(endpoint->transfers.empty() && endpoint->closed.empty());
  });
  EXPECT_TRUE(reader.succeeds());
}

TEST_F(BulkCopy, DataIsWholeWhetherOrNotTheOwnerMayPush) {
  for (const bool denied : {false, true}) {
    Child owner([&](Pipe& parent) {
      ASSERT_TRUE(!denied || deny_system_call(SYS_process_vm_writev, EPERM));
      serve_buffer(parent);
    });
    connect(owner);
    for (int round = 0; round < 30; ++round) {
      into = Bytes(buffer_bytes);
      ASSERT_EQ(endpoint->read(*channel, into, exposed), 0);
      ASSERT_TRUE(into == expected);
    }
    endpoint.reset();
  }
}

TEST_F(BulkCopy, NothingLandsAfterCancel) {
  Child owner(serve_buffer);
  connect(owner);
  const Bytes untouched(buffer_bytes);
  for (int round = 0; round < 30; ++round) {
    ASSERT_GT(start_read(), 0);
    channel->cancel_read(1);
    into = untouched;
    pause_briefly();
    ASSERT_TRUE(into == untouched);
  }
}

TEST_F(BulkCopy, ADeadOwnerGivesAnErrorAndNoData) {
  Child owner(serve_buffer);
  connect(owner);
  owner.kill();
  EXPECT_EQ(start_read(), -ESRCH);
}

// The owner stops between claiming its share and copying it.
class StoppedPusher : public BulkCopy {
 protected:
  void SetUp() override {
    connect(owner);
    before_pull = [this] { waitpid(owner.pid(), nullptr, WUNTRACED); };
    ASSERT_EQ(start_read(), buffer_bytes);
    endpoint->link->poll();
    ASSERT_TRUE(endpoint->transfers.empty()) << "the owner did not claim a share";
  }

  void expect_no_late_bytes() {
    const Bytes untouched = pattern(buffer_bytes, 2);
    into = untouched;  // in place
    owner.resume();
    owner.put();
    ASSERT_TRUE(owner.succeeds());
    EXPECT_TRUE(into == untouched);
  }

  Child owner{[](Pipe& parent) {
    before_push = [] { raise(SIGSTOP); };
    serve_buffer(parent);
  }};
};

TEST_F(StoppedPusher, FinishesItsShareIfItResumesInTime) {
  owner.resume();
  ASSERT_TRUE(eventually([&] { return endpoint->link->poll() && !endpoint->transfers.empty(); }));
  EXPECT_EQ(endpoint->transfers[0].second, 0);
  EXPECT_TRUE(into == expected);
}

TEST_F(StoppedPusher, IsOvertakenAndWritesNothingLater) {
  ASSERT_TRUE(endpoint->until([&] { return !endpoint->transfers.empty(); }));
  EXPECT_EQ(endpoint->transfers[0].second, 0);
  EXPECT_TRUE(into == expected);
  ASSERT_EQ(endpoint->read(*channel, into, exposed), 0);  // must not arm the held job again
  expect_no_late_bytes();
}

TEST_F(StoppedPusher, IsDisarmedByCancel) {
  channel->cancel_read(1);
  expect_no_late_bytes();
}

TEST_F(StoppedPusher, IsDisarmedByClose) {
  channel->close();
  ASSERT_TRUE(endpoint->until([&] { return !endpoint->closed.empty(); }));
  expect_no_late_bytes();
}

TEST_F(StoppedPusher, IsDisarmedByAbortWithoutAPoll) {
  channel->abort();
  expect_no_late_bytes();
}

TEST_F(StoppedPusher, IsDisarmedByTheEndOfTheLink) {
  endpoint.reset();
  expect_no_late_bytes();
}

TEST_F(StoppedPusher, EndsTheChannelIfItIsKilled) {
  owner.kill();
  ASSERT_TRUE(endpoint->until([&] { return !endpoint->closed.empty(); }));
  EXPECT_EQ(endpoint->closed[0].error, FI_ECONNRESET);
  for (const auto& [token, error] : endpoint->transfers) EXPECT_EQ(error, FI_ECONNRESET);
}

TEST_F(BulkCopy, AnOwnerThatDoesNotHelpIsAskedSeldomUntilItDoes) {
  Endpoint owner;
  Endpoint reader;
  exposed = owner.expose(owner.connect(reader.port()), expected);
  Channel& in = reader.accept();
  const auto pulls_of_a_read = [&] {
    into = Bytes(buffer_bytes);
    pulls = 0;
    EXPECT_EQ(reader.read(in, into, exposed), 0);
    EXPECT_TRUE(into == expected);
    return pulls;
  };
  // An offer that is taken back makes the second pull.
  for (const int count : {2, 2, 1, 1, 2, 1, 1, 1}) EXPECT_EQ(pulls_of_a_read(), count);
  before_pull = [&] { owner.link->poll(); };
  EXPECT_EQ(pulls_of_a_read(), 1);
  EXPECT_EQ(pulls_of_a_read(), 2);
}

TEST_F(BulkCopy, AWithdrawalDuringThePullFailsTheRead) {
  Endpoint owner;
  Endpoint reader;
  Channel& out = owner.connect(reader.port());
  exposed = owner.expose(out, expected);
  before_pull = [&] { out.withdraw(owner.last_exposure); };
  EXPECT_EQ(reader.read(reader.accept(), into, exposed), FI_EACCES);
}

TEST_F(BulkCopy, AnAbortDuringThePullFailsTheReadButNotPacketsOrOtherPeers) {
  Endpoint owner;
  Endpoint reader;
  Endpoint other;
  const RemoteBuffer for_other = owner.expose(owner.connect(other.port()), expected);
  Channel& out = owner.connect(reader.port());
  exposed = owner.expose(out, expected);
  Channel& in = reader.accept();
  before_pull = [&] {
    owner.send(out, pattern(8, 1));
    out.abort();
  };
  EXPECT_EQ(reader.read(in, into, exposed), FI_ECONNRESET);
  EXPECT_TRUE(owner.closed.empty()) << "abort called upward";
  EXPECT_EQ(reader.receive(), pattern(8, 1));
  out.withdraw(owner.last_exposure);
  ASSERT_TRUE(owner.until([&] { return !owner.closed.empty(); }));
  EXPECT_EQ(owner.closed[0].error, 0);
  EXPECT_EQ(other.read(other.accept(), into, for_other), 0);
}

// The owner changes its buffer as soon as it has withdrawn it, while another process reads.
TEST_F(BulkCopy, AReadThatSucceedsNeverHoldsBytesFromAfterTheWithdrawal) {
  constexpr size_t bytes = 256;
  constexpr int rounds = 300;
  const Bytes offered = pattern(bytes, 1);
  Child owner([&](Pipe& parent) {
    Endpoint own;
    parent.put(own.port());
    Channel& out = own.accept();
    Bytes source(bytes);
    for (int round = 0; round < rounds; ++round) {
      std::ranges::copy(offered, source.begin());
      parent.put_buffer(own.expose(out, source));
      parent.get();
      out.withdraw(own.last_exposure);
      std::ranges::fill(source, std::byte{});
    }
    parent.get();
  });
  endpoint = std::make_unique<Endpoint>();
  channel = &endpoint->connect(owner.get());
  into.resize(bytes);
  for (int round = 0; round < rounds; ++round) {
    exposed = owner.get_buffer();
    ASSERT_EQ(endpoint->read(*channel, into, exposed), 0);
    owner.put();
    while (endpoint->read(*channel, into, exposed) == 0) ASSERT_TRUE(into == offered);
  }
}

}  // namespace
}  // namespace pinion::test
