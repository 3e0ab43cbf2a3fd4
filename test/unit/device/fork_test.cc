// A fork while pages are registered, on kernels that copy them for the child and on those that do not.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <span>

#include "device/device.h"
#include "memory/mappings.h"
#include "mock_verbs.h"
#include "observe/log.h"

namespace pinion::test {
namespace {

const size_t page = page_bytes();

class Forking : public MockVerbs {
 protected:
  ~Forking() override { munmap(bytes.data(), bytes.size()); }

  std::span<char> map(int sharing) {
    void* pages = mmap(nullptr, 8 * page, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    bytes = {static_cast<char*>(pages), 8 * page};
    std::ranges::fill(bytes, 'p');
    return bytes;
  }

  // Runs `body` while two overlapping ranges, which end inside pages, are registered.
  void while_registered(const std::function<void()>& body) {
    Device adapter("mock0", 1);
    std::array<MemoryKeys, 2> keys;
    ASSERT_EQ(adapter.pin(&bytes[2 * page + 100], 4 * page, Access::local_write, keys[0]), 0);
    ASSERT_EQ(adapter.pin(&bytes[page + 100], 2 * page, Access::local_write, keys[1]), 0);
    body();
    for (const MemoryKeys& key : keys) adapter.unpin(key);
  }

  // The child reads all the bytes, stops for `meanwhile`, and overwrites them.
  bool child_has_the_bytes(const std::function<void()>& meanwhile = [] {}) {
    const pid_t child = fork();
    if (child == 0) {
      if (!is_mapped(Range::of(bytes.data(), bytes.size()))) _exit(1);
      const bool same = std::ranges::count(bytes, 'p') == std::ssize(bytes);
      kill(getpid(), SIGSTOP);
      std::ranges::fill(bytes, 'c');
      _exit(same ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, WUNTRACED);
    if (!WIFSTOPPED(status)) return false;
    meanwhile();
    kill(child, SIGCONT);
    return waitpid(child, &status, 0) == child && status == 0;
  }

  // A write keeps a page that no other process maps, on any kernel.
  bool is_exclusive(size_t number) {
    const FileDescriptor pagemap(open("/proc/self/pagemap", O_RDONLY));
    uint64_t entry = 0;
    const auto at =
        static_cast<off_t>((reinterpret_cast<uintptr_t>(bytes.data()) / page + number) * sizeof entry);
    EXPECT_EQ(pread(pagemap.get(), &entry, sizeof entry, at), 8);
    return (entry >> 56 & 1) != 0;
  }

  void expect_both_to_have_their_pages() {
    map(MAP_PRIVATE);
    while_registered([&] {
      EXPECT_TRUE(child_has_the_bytes([&] {
        // The first and last pages are not registered, and so are the control.
        for (size_t number = 0; number < 8; ++number)
          EXPECT_EQ(is_exclusive(number), number >= 1 && number <= 6) << number;
      }));
    });
    EXPECT_TRUE(child_has_the_bytes());
  }

  std::span<char> bytes;
};

TEST_F(Forking, TheChildHasItsHeapThoughAnotherLibraryCalledForkInit) {
  fork_initialized = true;
  map(MAP_PRIVATE);
  while_registered([&] { EXPECT_TRUE(child_has_the_bytes()); });
}

TEST_F(Forking, WhatTheProgramHidesFromChildrenStaysHidden) {
  ASSERT_EQ(madvise(&map(MAP_PRIVATE)[3 * page], page, MADV_DONTFORK), 0);
  while_registered([&] { EXPECT_FALSE(child_has_the_bytes()); });
  EXPECT_FALSE(fork_initialized);
}

TEST_F(Forking, OnAnOldKernelTheParentKeepsItsPagesAndTheChildGetsACopy) {
  kernel_copies_on_fork = false;
  const uint64_t warnings = warning_count();
  expect_both_to_have_their_pages();
  EXPECT_TRUE(fork_initialized);
  EXPECT_EQ(warning_count(), warnings);
}

TEST_F(Forking, SoTheyDoWhenItIsTooLateForForkInitWhichIsWorthAWarning) {
  kernel_copies_on_fork = false;
  too_late_for_fork_init = true;
  const uint64_t warnings = warning_count();
  expect_both_to_have_their_pages();
  EXPECT_EQ(warning_count(), warnings + 1);
}

TEST_F(Forking, OnAnOldKernelSharedMemoryStaysShared) {
  kernel_copies_on_fork = false;
  map(MAP_SHARED);
  while_registered([&] { EXPECT_TRUE(child_has_the_bytes()); });
  EXPECT_EQ(std::ranges::count(bytes, 'c'), std::ssize(bytes));
}

}  // namespace
}  // namespace pinion::test
