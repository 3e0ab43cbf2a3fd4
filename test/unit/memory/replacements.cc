#include "unit/memory/replacements.h"

#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "memory/mappings.h"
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

using enum Replacement::Route;

}  // namespace

bool can_pin_system_v() { return kernel_is_at_least(6, 5); }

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
