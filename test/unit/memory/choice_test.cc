// Which monitor starts, and how it lives beside other libraries that watch memory.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <cstring>
#include <thread>

#include "api/memory_privileges.h"
#include "base/error.h"
#include "base/os/compat.h"
#include "memory/monitor/patched_code.h"
#include "memory/monitor/self_test.h"
#include "memory/monitor/syscall_patch.h"
#include "unit/memory/replacements.h"

namespace pinion::test {
namespace {

using enum MonitorChoice;

// As a container's profile would. Only calls whose argument has one of `flags` are refused.
void forbid(uint32_t call, uint32_t argument, uint32_t flags, int error) {
  std::array<sock_filter, 6> steps{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
               static_cast<uint32_t>(offsetof(seccomp_data, args) + argument * sizeof(uint64_t))),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, flags, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | static_cast<uint32_t>(error)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{steps.size(), steps.data()};
  must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  must(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

void forbid_userfaultfd(int error, uint32_t flags = UINT32_MAX) {
  forbid(SYS_userfaultfd, 0, flags, error);
  deny_userfaultfd(false);
}

void forbid_patching() { forbid(SYS_mprotect, 2, PROT_EXEC, EACCES); }

// Asks the kernel, and not the monitor.
bool kernel_hides_guard_pages() {
  if (!has_guard_pages()) return false;
  const Span pages = map_apart(page);
  FileDescriptor file(static_cast<int>(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY | O_NONBLOCK)));
  uffdio_api api{.api = UFFD_API, .features = UFFD_FEATURE_EVENT_REMOVE};
  uffdio_register request{{reinterpret_cast<uintptr_t>(pages.data()), page}, UFFDIO_REGISTER_MODE_WP};
  must(ioctl(file.get(), UFFDIO_API, &api) | ioctl(file.get(), UFFDIO_REGISTER, &request));
  std::atomic<bool> returned = false;
  const std::jthread installer([&] { returned = madvise(pages.data(), page, madv_guard_install) <= 0; });
  for (uffd_msg message{}; !returned; relax())
    if (read(file.get(), &message, sizeof message) > 0) return false;
  return true;
}

// Takes over a function as other libraries do, and then goes straight to the kernel.
template <long Number>
void take_over(const char* function) {
  int (*replacement)(uintptr_t, size_t, uintptr_t) = [](uintptr_t address, size_t length, uintptr_t third) {
    return static_cast<int>(call_kernel({Number, {address, length, third}}));
  };
#ifdef __aarch64__
  std::array<uint8_t, 16> jump{0x50, 0x00, 0x00, 0x58,
                               0x00, 0x02, 0x1f, 0xd6};  // ldr x16, what follows; br x16
#else
  std::array<uint8_t, 14> jump{0xff, 0x25};  // jmp to what follows
#endif
  std::memcpy(jump.end() - sizeof replacement, &replacement, sizeof replacement);
  const Range entry = Range::of(libc_function(function), jump.size());
  must(mprotect(entry.whole_pages().address(), entry.whole_pages().size(), read_write | PROT_EXEC));
  std::memcpy(entry.address(), jump.data(), jump.size());
  __builtin___clear_cache(static_cast<char*>(entry.address()),
                          static_cast<char*>(entry.address()) + jump.size());
}

void patch_munmap() { take_over<SYS_munmap>("munmap"); }

std::string why_it_cannot_start(MonitorChoice monitor) {
  try {
    const Rig rig(monitor);
  } catch (const Error& error) {
    return error.what();
  }
  return "it started";
}

void expect_to_survive(Rig& rig, Replacement::Route up_to) {
  for (const Replacement& way : replacements()) {
    if (way.route > up_to) continue;
    EXPECT_TRUE(survives(rig, way, true));
  }
  EXPECT_TRUE(survives_negative_sbrk(rig, true));
}

TEST(MonitorChoice, AutoTakesUserfaultfdEvenWithoutPrivileges) {
  with_real_pins(userfaultfd, [] {
    drop_privileges();
    Rig rig(automatic);
    EXPECT_EQ(monitor_in_use(), userfaultfd);
    expect_to_survive(rig, Replacement::raw_call);
  });
}

TEST(MonitorChoice, AutoCachesNothingWithoutUserfaultfdAndSaysInOneLineWhatToDo) {
  for (const int error : {EPERM, ENOSYS}) {
    const Outcome outcome = with_real_pins(
        none,
        [&] {
          forbid_userfaultfd(error);
          Rig rig(automatic);
          const Rig second_domain(automatic);
          EXPECT_EQ(monitor_in_use(), none);
          expect_to_survive(rig, Replacement::raw_call);
        },
        {"not cached", "seccomp", "/dev/userfaultfd", "FI_PINION_MONITOR=memhooks", std::strerror(error)});
    EXPECT_EQ(outcome.warnings.size(), outcome.skipped.empty() ? 1U : 0U);
  }
}

// The control of the test above.
TEST(MonitorChoice, NamedMemhooksCachesWithoutUserfaultfdButGoesStaleAfterARawCall) {
  with_real_pins(memhooks, [] {
    forbid_userfaultfd(EPERM);
    Rig rig(memhooks);
    for (const Replacement& way : replacements())
      EXPECT_EQ(static_cast<bool>(survives(rig, way)), way.route != Replacement::raw_call) << way.name;
  });
}

TEST(MonitorChoice, AutoTakesTheDeviceWhereTheSystemCallIsDenied) {
  with_real_pins(userfaultfd, [] {
    if (!FileDescriptor(open("/dev/userfaultfd", O_RDWR)))
      GTEST_SKIP() << "/dev/userfaultfd cannot be opened";
    forbid(SYS_userfaultfd, 0, UINT32_MAX, EPERM);
    Rig rig(automatic);
    EXPECT_EQ(monitor_in_use(), userfaultfd);
    expect_to_survive(rig, Replacement::raw_call);
  });
}

TEST(MonitorChoice, AKernelThatCallsItselfOldIsJudgedByWhatItDoes) {
  with_real_pins(userfaultfd, [] {
    ASSERT_NE(personality(UNAME26), -1);
    const Rig rig(automatic);
    EXPECT_EQ(monitor_in_use(), userfaultfd);
  });
}

class GuardPages : public testing::Test {
 protected:
  static void run(const std::function<void()>& body, std::vector<std::string> must_warn = {}) {
    with_real_pins(
        userfaultfd,
        [&] {
          if (!kernel_hides_guard_pages()) GTEST_SKIP() << "this kernel lacks guard pages, or reports them";
          body();
        },
        std::move(must_warn));
  }
};

TEST_F(GuardPages, AutoCachesNothingWhereTheyCannotBeHooked) {
  run(
      [] {
        forbid_patching();
        Rig rig(automatic);
        EXPECT_EQ(monitor_in_use(), none);
        expect_to_survive(rig, Replacement::raw_call);
      },
      {"not cached", "does not let code be patched", "FI_PINION_MONITOR=userfaultfd"});
}

// The control of every test of them under userfaultfd.
TEST_F(GuardPages, NamedUserfaultfdRunsWithoutTheHooksAndThenGoesStale) {
  run([] {
    forbid_patching();
    Rig rig(userfaultfd);
    for (const Replacement& way : guard_page_replacements())
      EXPECT_EQ(static_cast<bool>(survives(rig, way)), !contains(way.name, "guard")) << way.name;
  });
}

TEST_F(GuardPages, CachingStopsWhenAnotherLibraryHidesThem) {
  run(
      [] {
        Rig rig(automatic);
        const Span buffer = map_apart(8 * page);
        EXPECT_TRUE(rig.transfers(buffer));
        take_over<SYS_madvise>("madvise");
        guard_page_replacements().front().replace(buffer);
        EXPECT_TRUE(rig.transfers(buffer));
        EXPECT_EQ(monitor_in_use(), none);
      },
      {"hides MADV_GUARD_INSTALL"});
}

TEST(MonitorChoice, UserfaultfdIsTriedAgainWithoutTheUserModeFlag) {
  with_real_pins(userfaultfd, [] {
    if (!FileDescriptor(static_cast<int>(syscall(SYS_userfaultfd, 0)))) GTEST_SKIP() << "needs privileges";
    forbid_userfaultfd(EINVAL, UFFD_USER_MODE_ONLY);
    const Rig rig(automatic);
    EXPECT_EQ(monitor_in_use(), userfaultfd);
  });
}

TEST(MonitorChoice, ANamedMonitorThatCannotStartIsAnErrorWithItsCause) {
  with_real_pins(memhooks, [] {
    forbid_userfaultfd(EPERM);
    const std::string forbidden = why_it_cannot_start(userfaultfd);
    for (const char* part : {"FI_PINION_MONITOR", "Operation not permitted", "seccomp"})
      EXPECT_TRUE(contains(forbidden, part)) << forbidden;
    patch_munmap();
    EXPECT_TRUE(contains(why_it_cannot_start(memhooks), "already patched munmap"));
  });
}

TEST(MonitorChoice, TheSelfTestFailsAMonitorThatHearsNothing) {
  in_child([] { EXPECT_THROW(self_test(*start_external_monitor()), Error); });
}

TEST(OtherWatchers, MemhooksNoticesALaterPatcher) {
  with_real_pins(memhooks,
                 [] {
                   Rig rig(memhooks);
                   const Span buffer = map_apart(4 * page);
                   EXPECT_TRUE(rig.transfers(buffer));
                   patch_munmap();
                   for (int round = 0; round < 3; ++round) {
                     remap(buffer);
                     EXPECT_TRUE(rig.transfers(buffer));
                   }
                   EXPECT_EQ(misses(rig.cache, MissReason::no_monitor), 3U);
                   EXPECT_EQ(monitor_in_use(), none);
                   EXPECT_EQ(Process::warnings().size(), 1U);
                 },
                 {"another library has rewritten"});
}

TEST(OtherWatchers, MemoryOfAnotherUserfaultfdGoesUncached) {
  with_real_pins(
      userfaultfd,
      [] {
        Rig rig(userfaultfd);
        const Span buffer = map_apart(4 * page);
        const FileDescriptor other(static_cast<int>(syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY)));
        uffdio_api api{.api = UFFD_API};
        uffdio_register request{{reinterpret_cast<uintptr_t>(buffer.data()), buffer.size()},
                                UFFDIO_REGISTER_MODE_WP};
        must(ioctl(other.get(), UFFDIO_API, &api));
        must(ioctl(other.get(), UFFDIO_REGISTER, &request));
        for (int round = 0; round < 3; ++round) {
          EXPECT_TRUE(rig.transfers(buffer));
          must(madvise(buffer.data(), buffer.size(), MADV_DONTNEED));
        }
        EXPECT_EQ(misses(rig.cache, MissReason::unwatchable), 3U);
      },
      {"another userfaultfd"});
}

// Each makes the library install its hooks, as it does in a real job. False if it is not installed.
bool start_open_mpi() {
  void* library = dlopen("libopen-pal.so.40", RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) return false;
  must(reinterpret_cast<int (*)(int*, char***)>(dlsym(library, "opal_init_util"))(nullptr, nullptr));
  must(reinterpret_cast<int (*)()>(dlsym(library, "opal_mem_hooks_init"))());
  must(reinterpret_cast<int (*)(void*, int)>(dlsym(library, "mca_base_framework_open"))(
      dlsym(library, "opal_memory_base_framework"), 0));
  return true;
}

bool start_ucx() {
  constexpr int vm_unmapped = 1 << 17;
  using Callback = void(int, void*, void*);
  void* library = dlopen("libucs.so.0", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return false;
  must(static_cast<int8_t>(
      reinterpret_cast<int (*)(int, int, Callback*, void*)>(dlsym(library, "ucm_set_event_handler"))(
          vm_unmapped, 0, [](int, void*, void*) {}, nullptr)));
  return true;
}

struct Host {
  const char* name;
  bool (*start)();
  Replacement::Route works_up_to;  // UCX 1.13 makes the program's own MREMAP_FIXED fail

  friend void PrintTo(const Host& host, std::ostream* out) { *out << host.name; }
};

class BesideHooks : public testing::TestWithParam<Host> {
 protected:
  static void run(const std::function<void()>& body, std::vector<std::string> must_warn = {}) {
    if (sanitized) GTEST_SKIP() << "these hooks do not work under a sanitizer";
    with_real_pins(
        memhooks,
        [&] {
          if (!GetParam().start()) GTEST_SKIP() << GetParam().name << " is not installed";
          body();
        },
        std::move(must_warn));
  }
};

INSTANTIATE_TEST_SUITE_P(Of, BesideHooks,
                         testing::Values(Host{"open_mpi", start_open_mpi, Replacement::rare_call},
                                         Host{"ucx", start_ucx, Replacement::common_call}),
                         testing::PrintToStringParamName());

TEST_P(BesideHooks, UserfaultfdIsUnaffected) {
  run([] {
    Rig rig(automatic);
    EXPECT_EQ(monitor_in_use(), userfaultfd);
    expect_to_survive(rig, Replacement::common_call);
    for (const Replacement& way : guard_page_replacements()) EXPECT_TRUE(survives(rig, way));
  });
}

TEST_P(BesideHooks, UserfaultfdGoesOnCachingWhenTheyComeLater) {
  if (sanitized) GTEST_SKIP() << "these hooks do not work under a sanitizer";
  with_real_pins(userfaultfd, [] {
    Rig rig(automatic);
    const Span buffer = map_apart(4 * page);
    EXPECT_TRUE(rig.transfers(buffer));
    if (!GetParam().start()) GTEST_SKIP() << GetParam().name << " is not installed";
    EXPECT_TRUE(rig.transfers(buffer));
    EXPECT_EQ(monitor_in_use(), userfaultfd);
    expect_to_survive(rig, Replacement::common_call);
    for (const Replacement& way : guard_page_replacements()) EXPECT_TRUE(survives(rig, way));
  });
}

TEST_P(BesideHooks, ExternalSubscribesToThemWhereCodeMayNotBePatched) {
  run([] {
    forbid_patching();
    Rig rig(external);
    EXPECT_EQ(monitor_in_use(), external);
    expect_to_survive(rig, Replacement::common_call);
  });
}

TEST_P(BesideHooks, ExternalNoticesWhenTheyAreOverwritten) {
  run(
      [] {
        Rig rig(external);
        const Span buffer = map_apart(4 * page);
        EXPECT_TRUE(rig.transfers(buffer));
        patch_munmap();
        remap(buffer);
        EXPECT_TRUE(rig.transfers(buffer));
      },
      {"the external monitor has stopped"});
}

TEST_P(BesideHooks, MemhooksWorksBeneathThemAndSeesWhatTheyMiss) {
  run([] {
    Rig rig(memhooks);
    expect_to_survive(rig, GetParam().works_up_to);
  });
}

}  // namespace
}  // namespace pinion::test
