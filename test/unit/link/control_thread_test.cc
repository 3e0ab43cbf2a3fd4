#include "core/control_thread.h"

#include <sys/eventfd.h>

#include <atomic>
#include <csignal>

#include "base/error.h"
#include "base/os/system.h"
#include "test/unit/link/link_fixture.h"

namespace pinion::test {
namespace {

FileDescriptor readable_fd() { return FileDescriptor(eventfd(1, 0)); }

TEST(ControlThread, RunsWithSignalsBlockedAndLeavesNothingBehind) {
  const FileDescriptor fd = readable_fd();
  const size_t descriptors = open_descriptors();
  std::atomic<bool> blocked = false;
  {
    const ControlWatch watch(fd.get(), [&] {
      sigset_t mask;
      pthread_sigmask(SIG_BLOCK, nullptr, &mask);
      blocked = sigismember(&mask, SIGPROF) == 1;
    });
    EXPECT_TRUE(eventually([&] { return blocked.load(); }));
  }
  EXPECT_EQ(open_descriptors(), descriptors);
  EXPECT_THROW(ControlWatch(-1, [] {}), Error);
  EXPECT_EQ(open_descriptors(), descriptors);
}

TEST(ControlThread, DestructionWaitsForARunningHandler) {
  const FileDescriptor fd = readable_fd();
  const FileDescriptor quiet(eventfd(0, 0));
  const ControlWatch keeps_thread(quiet.get(), [] {});
  std::atomic<bool> inside = false;
  {
    const ControlWatch watch(fd.get(), [&] {
      inside = true;
      for (int i = 0; i < 50; ++i) pause_briefly();
      inside = false;
    });
    ASSERT_TRUE(eventually([&] { return inside.load(); }));
  }
  EXPECT_FALSE(inside);
}

TEST(ControlThread, AHandlerMayDestroyTheLastWatch) {
  const FileDescriptor fd(eventfd(0, 0));
  const size_t descriptors = open_descriptors();
  std::atomic<bool> stored = false;
  std::atomic<int> calls = 0;
  ControlWatch watch;
  watch = ControlWatch(fd.get(), [&] {
    if (!stored) return;
    watch = {};
    ++calls;
  });
  stored = true;
  eventfd_write(fd.get(), 1);
  EXPECT_TRUE(eventually([&] { return calls != 0 && open_descriptors() == descriptors; }));
  EXPECT_EQ(calls, 1);
}

TEST(ControlThread, AForkedChildDoesNotRemoveItsParentsWatch) {
  const FileDescriptor fd(eventfd(0, 0));
  std::atomic<bool> called = false;
  ControlWatch watch(fd.get(), [&] { called = true; });
  EXPECT_TRUE(Child([&](Pipe& /*parent*/) { watch = {}; }).succeeds());
  eventfd_write(fd.get(), 1);
  EXPECT_TRUE(eventually([&] { return called.load(); }));
}

}  // namespace
}  // namespace pinion::test
