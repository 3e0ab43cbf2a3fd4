// The patches in the C library, without real pins, so that these tests also run under qemu-user.
#include <sys/shm.h>

#include <thread>

#include "base/os/compat.h"
#include "memory/monitor/machine_code.h"
#include "memory/monitor/patched_code.h"
#include "unit/memory/rig.h"

namespace pinion::test {
namespace {

#ifdef PINION_PATCHES_CODE

thread_local SystemCall last_diverted{};

long record_and_call(const SystemCall& call) noexcept {
  last_diverted = call;
  return call_kernel(call);
}

// The number of the last call that `action` had diverted, or 0.
long diverted_by(const std::function<void()>& action) {
  last_diverted = {};
  action();
  return last_diverted.number;
}

class Patches : public testing::Test {
 protected:
  void SetUp() override {
    if (sanitized) GTEST_SKIP() << "a sanitizer makes these calls itself";
  }
};

TEST_F(Patches, EveryMemoryCallReachesTheHookWithItsArguments) {
  in_child([] {
    EXPECT_EQ(divert_memory_calls(Diverted::all, record_and_call).taken_over, nullptr);
    uint8_t* const at = map_apart(4 * page).data();
    EXPECT_EQ(mmap(at, page, PROT_READ, anonymous | MAP_FIXED, 7, 2 * page), at);
    const SystemCall mapped = last_diverted;
    EXPECT_EQ(mapped.number, SYS_mmap);
    EXPECT_EQ(mapped.arguments, (std::array<uintptr_t, 6>{reinterpret_cast<uintptr_t>(at), page, PROT_READ,
                                                          anonymous | MAP_FIXED, 7, 2 * page}));
    EXPECT_EQ(diverted_by([&] { must(madvise(at, page, MADV_DONTNEED)); }), SYS_madvise);
    EXPECT_EQ(diverted_by([&] { EXPECT_EQ(mremap(at + page, 2 * page, page, 0), at + page); }), SYS_mremap);
    EXPECT_EQ(diverted_by([&] { must(munmap(at, page)); }), SYS_munmap);
    EXPECT_EQ(diverted_by([&] { must(syscall(SYS_munmap, at + page, page)); }), SYS_munmap);
    EXPECT_EQ(diverted_by([] { must(brk(sbrk(0))); }), SYS_brk);
    EXPECT_EQ(diverted_by([] { shmat(-1, nullptr, 0); }), SYS_shmat);
    EXPECT_EQ(errno, EINVAL);
    EXPECT_EQ(diverted_by([] { syscall(SYS_process_madvise, -1, 0L, 0L, 0L, 0L); }), SYS_process_madvise);
    // The allocator calls no public function.
    EXPECT_EQ(diverted_by([] { std::vector<uint8_t>().reserve(64 * mib); }), SYS_munmap);
    EXPECT_EQ(diverted_by([] { EXPECT_EQ(syscall(SYS_getpid), getpid()); }), 0);
  });
}

TEST_F(Patches, TheGuardPageHooksLeaveOtherCallsAlone) {
  in_child([] {
    divert_memory_calls(Diverted::without_events, record_and_call);
    for (const long advice : {madv_guard_install, MADV_DONTNEED}) {
      const bool guard = advice == madv_guard_install;
      EXPECT_EQ(diverted_by([&] { madvise(nullptr, 0, static_cast<int>(advice)); }), guard ? SYS_madvise : 0);
      EXPECT_EQ(diverted_by([&] { syscall(SYS_madvise, 0L, 0L, advice); }), guard ? SYS_madvise : 0);
      EXPECT_EQ(diverted_by([&] { syscall(SYS_process_madvise, -1, 0L, 0L, advice, 0L); }),
                guard ? SYS_process_madvise : 0);
    }
    EXPECT_EQ(diverted_by([] { shmat(-1, nullptr, 0); }), SYS_shmat);
    EXPECT_EQ(diverted_by([] { must(syscall(SYS_munmap, map_apart(page).data(), page)); }), 0);
  });
}

TEST_F(Patches, ConcurrentCallersTakeTheHookOnceItIsInPlace) {
  in_child([] {
    std::atomic<bool> patched = false;
    std::atomic<int> running = 0;
    const auto churn = [&] {
      ++running;
      for (bool last = false; !last;) {
        last = patched.load();
        void* pages = mmap(nullptr, page, read_write, anonymous, -1, 0);
        const long number = diverted_by([&] { must(munmap(pages, page)); });
        ASSERT_TRUE(number == SYS_munmap || !last);
      }
    };
    // This one sleeps inside syscall() while that is patched.
    std::array<int, 2> pipe_ends{};
    must(pipe(pipe_ends.data()));
    const std::jthread sleeper([&] {
      char byte = 0;
      ++running;
      EXPECT_EQ(syscall(SYS_read, pipe_ends[0], &byte, 1L), 1);
    });
    const std::jthread first(churn);
    const std::jthread second(churn);
    while (running != 3) relax();
    EXPECT_NO_THROW(divert_memory_calls(Diverted::all, record_and_call));
    patched = true;
    EXPECT_EQ(write(pipe_ends[1], "x", 1), 1);
  });
}

TEST_F(Patches, StubsFindRoomWhenNewMappingsLandOutOfReach) {
  in_child([] {
    const auto libc = reinterpret_cast<intptr_t>(libc_function("munmap"));
    const auto reserve = [](size_t bytes) {
      return reinterpret_cast<intptr_t>(mmap(nullptr, bytes, PROT_NONE, anonymous | MAP_NORESERVE, -1, 0));
    };
    reserve(2 * machine_code::jump_reach);
    while (std::abs(reserve(page) - libc) < static_cast<intptr_t>(machine_code::jump_reach)) continue;
    divert_memory_calls(Diverted::all, record_and_call);
    EXPECT_EQ(diverted_by([] { madvise(nullptr, 0, MADV_DONTNEED); }), SYS_madvise);
  });
}

#ifdef __aarch64__
long spoil_registers(const SystemCall& /*call*/) noexcept {
  asm volatile(R"(
    .irp n, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 17
    mov x\n, #-1
    movi v\n\().2d, #0
    .endr)" ::
                   : "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
                     "x16", "x17", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v9", "v10", "v11", "v12", "v13",
                     "v14", "v15", "v16", "v17");
  return 0;
}

// The compiler keeps values in any register across an inlined system call. munmap() touches none but x8.
TEST_F(Patches, ADivertedCallKeepsEveryRegister) {
  in_child([] {
    const uint8_t* function = libc_function("munmap");
    divert_memory_calls(Diverted::all, record_and_call);
    pinion_syscall_hook = spoil_registers;
    uint64_t difference = 0;
    asm volatile(R"(
      .irp n, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 17
      mov x\n, #\n
      dup v\n\().2d, x\n
      .endr
      blr %1
      .irp n, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 17
      sub x\n, x\n, #\n
      orr %0, %0, x\n
      mov x\n, v\n\().d[1]
      sub x\n, x\n, #\n
      orr %0, %0, x\n
      .endr)"
                 : "+&r"(difference)
                 : "r"(function)
                 : "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
                   "x14", "x15", "x16", "x17", "x18", "x30", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v9",
                   "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "cc", "memory");
    pinion_syscall_hook = record_and_call;
    EXPECT_EQ(difference, 0U);
  });
}
#endif

#endif

}  // namespace
}  // namespace pinion::test
