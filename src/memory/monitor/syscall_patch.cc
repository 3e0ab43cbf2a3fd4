// Patches the C library: finds its code, places a stub near each system call, and keeps the record.
#include "memory/monitor/syscall_patch.h"

#include "base/error.h"
#include "memory/monitor/machine_code.h"

#ifdef PINION_PATCHES_CODE

#include <link.h>
#include <linux/membarrier.h>
#include <sys/auxv.h>

#include <algorithm>
#include <string>

#include "base/os/compat.h"
#include "base/os/system.h"
#include "base/os/thread.h"
#include "memory/mappings.h"
#include "memory/monitor/patched_code.h"

extern "C" {
[[gnu::used]] constinit std::atomic<long (*)(const pinion::SystemCall&) noexcept> pinion_syscall_hook{
    nullptr};
[[gnu::used]] constinit std::atomic<bool> pinion_diverts_all{false};
}

namespace pinion {
namespace {

using machine_code::site_bytes;
using machine_code::stub_bytes;

constexpr std::array<uint32_t, 7> memory_calls{
    SYS_madvise, SYS_process_madvise, SYS_shmat, SYS_mmap, SYS_munmap, SYS_brk, SYS_mremap};
constexpr size_t calls_without_events = 3;  // the first ones

struct Patch {
  const uint8_t* site;
  std::array<uint8_t, site_bytes> jump;

  [[nodiscard]] bool in_place() const noexcept {
    return site != nullptr && std::equal(jump.begin(), jump.end(), site);
  }
};

constinit std::array<Patch, 128> patches{};

// The executable segment that holds `address`, or that belongs to the object loaded there.
Range code_segment_of(uintptr_t address) noexcept {
  Range found;
  for_each_loaded_object([&](const dl_phdr_info& object) {
    for (const ElfW(Phdr) & header : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
      const Range segment = Range::of(object.dlpi_addr + header.p_vaddr, header.p_memsz);
      const bool match = object.dlpi_addr == address || segment.contains(Range::of(address, 1));
      if (header.p_type == PT_LOAD && (header.p_flags & PF_X) != 0 && match) found = segment;
    }
  });
  return found;
}

// Null unless the pages come to lie within `window`.
uint8_t* map_within(Range window, uintptr_t hint, size_t bytes) noexcept {
  void* pages =
      mmap(Range{hint, hint}.address(), bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  if (window.contains(Range::of(pages, bytes))) return static_cast<uint8_t*>(pages);
  munmap(pages, bytes);
  return nullptr;
}

// In a large program, the only room within reach of a jump may be a small gap between two mappings.
uint8_t* map_near(Range code, size_t bytes) {
  constexpr uintptr_t reach = machine_code::jump_reach;
  const Range pages = code.whole_pages();
  const Range window{std::max(pages.end, reach) - reach + page_bytes(), pages.start + reach - page_bytes()};
  if (uint8_t* anywhere = map_within(window, 0, bytes)) return anywhere;
  MappingReader mappings;
  for (uintptr_t gap = window.start; gap < window.end;) {
    const Range next = mappings.at_or_after(gap).value_or(Mapping{{window.end, window.end}}).range;
    if (next.start >= gap + bytes)
      if (uint8_t* in_gap = map_within(window, gap, bytes)) return in_gap;
    gap = next.end;
  }
  throw Error(FI_ENOMEM, "there is no free address near the C library");
}

void protect(Range range, int protection) {
  const Range pages = range.whole_pages();
  if (mprotect(pages.address(), pages.size(), protection) == 0) return;
  const int error = errno;
  throw Error(error, std::string("the system does not let code be patched (") + error_text(error) + ")");
}

void patch(uint8_t* site, const uint8_t* stub, Range spare_page) {
  auto* record = std::ranges::find_if_not(patches, &Patch::in_place);
  if (record == patches.end())
    throw Error(FI_EOPNOTSUPP, "this C library makes memory system calls in too many places");
  protect(Range::of(site, site_bytes), PROT_READ | PROT_WRITE | PROT_EXEC);
  {
    const SignalsBlocked blocked;  // a handler on this thread could be parked for ever
    machine_code::write_jump(site, stub, spare_page);
  }
  record->site = site;
  std::copy_n(site, site_bytes, record->jump.begin());
  protect(Range::of(site, site_bytes), PROT_READ | PROT_EXEC);
}

void patch_segment(Range code) {
  const auto calls =
      std::span(memory_calls).first(pinion_diverts_all ? memory_calls.size() : calls_without_events);
  // Allocators and other libraries' hooks use syscall().
  const std::vector<uint8_t*> sites =
      machine_code::find_sites(code, calls, Range::of(libc_function("syscall"), syscall_wrapper_bytes));
  if (sites.empty()) return;
  const size_t bytes = Range{0, sites.size() * stub_bytes}.whole_pages().size();
  uint8_t* stubs = map_near(code, bytes + page_bytes());
  for (size_t i = 0; i < sites.size(); ++i) machine_code::write_stub(stubs + i * stub_bytes, sites[i]);
  protect(Range::of(stubs, bytes), PROT_READ | PROT_EXEC);
  for (size_t i = 0; i < sites.size(); ++i)
    patch(sites[i], stubs + i * stub_bytes, Range::of(stubs + bytes, page_bytes()));
}

bool holds_patch(Range code) noexcept {
  return std::ranges::any_of(patches, [&](const Patch& patch) {
    return patch.in_place() && code.contains(Range::of(patch.site, 1));
  });
}

bool is_taken_over(const uint8_t* function) noexcept {
  const uint8_t* jump = machine_code::leading_jump(function);
  return jump != nullptr && !holds_patch(Range::of(jump, 1));
}

Range body_of(const uint8_t* function) noexcept {
  Dl_info info{};
  void* symbol = nullptr;
  if (dladdr1(function, &info, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr) return {};
  return Range::of(function, static_cast<const ElfW(Sym)*>(symbol)->st_size);
}

}  // namespace

Diversion divert_memory_calls(Diverted calls, long (*hook)(const SystemCall& call) noexcept) {
  const uint8_t* libc = libc_function("munmap");
  if (libc == nullptr) throw Error(FI_EOPNOTSUPP, "the program is not linked to a shared C library");
  keep_this_library_loaded();
  pinion_syscall_hook = hook;
  if (calls == Diverted::all) pinion_diverts_all = true;
  call_kernel({SYS_membarrier, {MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE}});
  patch_segment(code_segment_of(reinterpret_cast<uintptr_t>(libc)));
  if (const uintptr_t loader = getauxval(AT_BASE)) patch_segment(code_segment_of(loader));
  Diversion result;
  for (const Patch& patch : patches)
    if (patch.in_place()) result.sites.push_back(patch.site);
  for (const std::string_view name : unmapping_functions) {
    const uint8_t* entry = libc_function(name.data());
    if (entry == nullptr || (calls != Diverted::all && !name.ends_with("madvise") && name != "shmat"))
      continue;
    if (is_taken_over(entry)) {
      result.taken_over = name.data();
    } else if (name != "sbrk" && !holds_patch(body_of(entry))) {
      throw Error(FI_EOPNOTSUPP,
                  "this C library's " + std::string(name) + " has a form that cannot be patched");
    }
  }
  return result;
}

}  // namespace pinion

#else

#include <unistd.h>

#include <cerrno>

#include "base/os/compat.h"

namespace pinion {

long call_kernel(const SystemCall& call) noexcept {
  const auto [a, b, c, d, e, f] = call.arguments;
  const long result = syscall(call.number, a, b, c, d, e, f);
  return result == -1 ? -errno : result;
}

Diversion divert_memory_calls(Diverted /*calls*/, long (* /*hook*/)(const SystemCall& call) noexcept) {
  throw Error(FI_EOPNOTSUPP, "code is patched only on x86-64 and aarch64");
}

}  // namespace pinion

#endif
