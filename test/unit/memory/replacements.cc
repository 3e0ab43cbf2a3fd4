#include "unit/memory/replacements.h"

#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/utsname.h>

#include "base/os/compat.h"
#include "memory/monitor/patched_code.h"
#include "memory/monitor/syscall_patch.h"

namespace pinion::test {
namespace {

void expect_at(Span pages, const void* result) { EXPECT_EQ(result, pages.data()) << "errno " << errno; }

void move_onto(Span from, Span to, int flags = 0) {
  expect_at(to,
            mremap(from.data(), from.size(), to.size(), MREMAP_MAYMOVE | MREMAP_FIXED | flags, to.data()));
}

void attach_over(Span pages) {
  const int id = shmget(IPC_PRIVATE, pages.size(), 0600);
  expect_at(pages, shmat(id, pages.data(), SHM_REMAP));
  shmctl(id, IPC_RMID, nullptr);
}

void unmap_raw(Span pages) {
  must(call_kernel({SYS_munmap, {reinterpret_cast<uintptr_t>(pages.data()), pages.size()}}));
}

constexpr int madv_guard_remove = 103;

// The buffer comes second in the list, after a range of no importance.
void advise_process(Span pages, int advice, bool by_syscall_function) {
  using Function = ssize_t(int, const iovec*, size_t, int, unsigned);
  const auto function = reinterpret_cast<Function*>(const_cast<uint8_t*>(libc_function("process_madvise")));
  const FileDescriptor self(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  const iovec list[] = {{map_apart(page).data(), page}, {pages.data(), pages.size()}};
  EXPECT_EQ(by_syscall_function || function == nullptr
                ? syscall(SYS_process_madvise, self.get(), list, 2L, advice, 0)
                : function(self.get(), list, 2, advice, 0),
            static_cast<ssize_t>(page + pages.size()));
  must(madvise(pages.data(), pages.size(), madv_guard_remove));
}

void guard_for_a_moment(Span pages) {
  must(madvise(pages.data(), pages.size(), madv_guard_install));
  must(madvise(pages.data(), pages.size(), madv_guard_remove));
}

using enum Replacement::Route;

}  // namespace

bool can_pin_system_v() {
  utsname system{};
  uname(&system);
  return strverscmp(system.release, "6.5") >= 0;
}

bool has_guard_pages() { return madvise(nullptr, 0, madv_guard_remove) == 0; }

std::vector<Replacement> guard_page_replacements() {
  if (!has_guard_pages()) return {};
  return {
      {"guard_pages", rare_call, guard_for_a_moment},
      {"guard_on_a_middle_page", rare_call,
       [](Span pages) { guard_for_a_moment(pages.subspan(3 * page, page)); }},
      {"guard_pages_by_the_syscall_function", rare_call,
       [](Span pages) {
         for (const int advice : {madv_guard_install, madv_guard_remove})
           must(syscall(SYS_madvise, pages.data(), pages.size(), advice));
       }},
      {"guard_pages_by_process_madvise", rare_call,
       [](Span pages) { advise_process(pages, madv_guard_install, false); }},
      {"guard_pages_by_process_madvise_and_the_syscall_function", rare_call,
       [](Span pages) { advise_process(pages, madv_guard_install, true); }},
      {"process_madvise_dontneed", rare_call,
       [](Span pages) { advise_process(pages, MADV_DONTNEED, false); }},
  };
}

std::vector<Replacement> replacements() {
  std::vector<Replacement> all{
      {"munmap", common_call, remap},
      {"munmap_of_first_page", common_call, [](Span pages) { remap(pages.first(page)); }},
      {"munmap_of_middle_page", common_call, [](Span pages) { remap(pages.subspan(3 * page, page)); }},
      {"munmap_of_last_page", common_call, [](Span pages) { remap(pages.last(page)); }},
      {"munmap_of_one_byte", rare_call,
       [](Span pages) {
         must(munmap(pages.last(page).data(), 1));
         map_into_hole(pages.last(page));
       }},
      {"munmap_by_the_syscall_function", rare_call,
       [](Span pages) {
         must(syscall(SYS_munmap, pages.data(), pages.size()));
         map_into_hole(pages);
       }},
      {"munmap_by_a_raw_instruction", raw_call,
       [](Span pages) {
         unmap_raw(pages);
         map_into_hole(pages);
       }},
      {"map_fixed", common_call,
       [](Span pages) {
         expect_at(pages, mmap(pages.data(), pages.size(), read_write, anonymous | MAP_FIXED, -1, 0));
       }},
      {"madvise_dontneed", common_call,
       [](Span pages) { must(madvise(pages.data(), pages.size(), MADV_DONTNEED)); }},
      {"mremap_away", rare_call,
       [](Span pages) {
         move_onto(pages, map_apart(pages.size()));
         map_into_hole(pages);
       }},
      {"mremap_away_without_unmapping", rare_call,
       [](Span pages) { move_onto(pages, map_apart(pages.size()), MREMAP_DONTUNMAP); }},
      {"mremap_onto", rare_call, [](Span pages) { move_onto(map_apart(pages.size()), pages); }},
      {"mremap_shrink_and_grow", common_call,
       [](Span pages) {
         expect_at(pages, mremap(pages.data(), pages.size(), page, 0));
         expect_at(pages, mremap(pages.data(), page, pages.size(), 0));
       }},
      {"shmat_remap_then_shmdt", rare_call,
       [](Span pages) {
         attach_over(pages);
         must(shmdt(pages.data()));
         map_into_hole(pages);
       }},
  };
  if (can_pin_system_v()) all.insert(all.begin(), {"shmat_remap", rare_call, attach_over});
  for (const Replacement& way : guard_page_replacements()) all.insert(all.begin(), way);
  return all;
}

testing::AssertionResult survives(Rig& rig, const Replacement& way, bool blind) {
  const Span buffer = map_apart(8 * page);
  const uint64_t hits = rig.cache.stats().hits.get();
  EXPECT_TRUE(rig.transfers(buffer));
  EXPECT_TRUE(rig.transfers(buffer));
  EXPECT_EQ(rig.cache.stats().hits.get() - hits, monitor_in_use() == MonitorChoice::none ? 0U : 1U);
  if (!blind) rig.announce(buffer);
  way.replace(buffer);
  return rig.transfers(buffer) << " after " << way.name;
}

testing::AssertionResult survives_negative_sbrk(Rig& rig, bool blind) {
  // With room to spare, malloc leaves the break alone meanwhile.
  mallopt(M_TRIM_THRESHOLD, 64 * mib);
  mallopt(M_MMAP_THRESHOLD, 16 * mib);
  pattern(mib, 0);
  const auto bytes = static_cast<intptr_t>(4 * page);
  const Span buffer(static_cast<uint8_t*>(sbrk(bytes)), 4 * page);
  EXPECT_TRUE(rig.transfers(buffer));
  if (!blind) rig.announce(buffer);
  EXPECT_EQ(sbrk(-bytes), buffer.data() + bytes);
  expect_at(buffer, sbrk(bytes));
  return rig.transfers(buffer);
}

}  // namespace pinion::test
