// Patches the C library. Each patch replaces the one five-byte instruction before a `syscall` by a jump. No
// thread can be stopped in the middle of a single instruction, nothing needs relocating, and the library
// keeps its own handling of arguments and errno.
#include "memory/monitor/syscall_patch.h"

#include "base/error.h"

#if defined(__x86_64__) && defined(__GLIBC__)

#include <link.h>
#include <linux/membarrier.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <span>
#include <string>

#include "base/os/system.h"
#include "base/os/thread.h"
#include "memory/monitor/patched_code.h"

extern "C" {
[[gnu::used]] constinit std::atomic<long (*)(const pinion::SystemCall&) noexcept> pinion_syscall_hook{
    nullptr};
[[gnu::used]] constinit std::atomic<bool> pinion_diverts_all{false};
void pinion_syscall_entry();
}

// Entered with the registers set for a system call and %rcx pointing at its instruction. Like that
// instruction it changes only %rax, %rcx and %r11, and leaves the red zone alone. A call that is not
// diverted goes straight back to that instruction (label 1); one that is calls the hook (label 2).
static_assert(SYS_mmap == 9 && SYS_munmap == 11 && SYS_brk == 12 && SYS_mremap == 25 && SYS_madvise == 28 &&
              SYS_shmat == 30 && SYS_process_madvise == 440 && pinion::madv_guard_install == 102);
asm(R"(
  .pushsection .text
  .globl pinion_syscall_entry
  .hidden pinion_syscall_entry
  .type pinion_syscall_entry, @function
pinion_syscall_entry:
  .cfi_startproc
  .cfi_undefined rip
  cmp $440, %rax
  jne 3f
  cmp $102, %r10d
  jmp 4f
3:
  cmp $28, %rax
  jne 5f
  cmp $102, %edx
4:
  je 2f
5:
  cmp $30, %rax
  je 2f
  cmpb $0, pinion_diverts_all(%rip)
  je 1f
  cmp $440, %rax
  je 2f
  cmp $31, %rax
  ja 1f
  mov $(1 << 9 | 1 << 11 | 1 << 12 | 1 << 25 | 1 << 28), %r11d
  bt %eax, %r11d
  jc 2f
1:
  jmp *%rcx
2:
  lea -128(%rsp), %rsp
  .irp saved, rcx, rbx, r9, r8, r10, rdx, rsi, rdi, rax
  push %\saved
  .endr
  mov %rsp, %rbx
  sub $512, %rsp
  and $-16, %rsp
  fxsave64 (%rsp)
  mov %rbx, %rdi
  call *pinion_syscall_hook(%rip)
  fxrstor64 (%rsp)
  lea 8(%rbx), %rsp
  .irp saved, rdi, rsi, rdx, r10, r8, r9, rbx, rcx
  pop %\saved
  .endr
  lea 128(%rsp), %rsp
  add $2, %rcx
  jmp *%rcx
  .cfi_endproc
  .size pinion_syscall_entry, . - pinion_syscall_entry
  .popsection
)");

namespace pinion {
namespace {

constexpr size_t site_bytes = 5;
constexpr size_t stub_bytes = 32;
constexpr uint8_t jump_opcode = 0xe9;
constexpr std::array<uint32_t, 4> mapping_calls{SYS_mmap, SYS_munmap, SYS_brk, SYS_mremap};
constexpr std::array<uint8_t, 2> syscall_opcode{0x0f, 0x05};
// mov 8(%rsp), %r9: the last instruction before the call in syscall(), which allocators and other libraries'
// hooks use.
constexpr std::array<uint8_t, site_bytes> load_sixth_argument{0x4c, 0x8b, 0x4c, 0x24, 0x08};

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

// mov $number, %eax
bool loads_diverted_number(const uint8_t* site) noexcept {
  uint32_t number = 0;
  std::memcpy(&number, site + 1, sizeof number);
  return site[0] == 0xb8 && (number == SYS_madvise || number == SYS_process_madvise || number == SYS_shmat ||
                             (pinion_diverts_all && std::ranges::count(mapping_calls, number) != 0));
}

std::vector<uint8_t*> find_sites(Range code, const uint8_t* syscall_function) {
  std::vector<uint8_t*> sites;
  if (code.size() <= site_bytes) return sites;
  auto* at = static_cast<uint8_t*>(code.address()) + site_bytes;
  const uint8_t* end = at + code.size() - site_bytes;
  const Range generic = Range::of(syscall_function, syscall_wrapper_bytes);
  while (void* call =
             memmem(at, static_cast<size_t>(end - at), syscall_opcode.data(), syscall_opcode.size())) {
    uint8_t* site = static_cast<uint8_t*>(call) - site_bytes;
    if (loads_diverted_number(site) || (generic.contains(Range::of(site, site_bytes)) &&
                                        std::ranges::equal(std::span(site, site_bytes), load_sixth_argument)))
      sites.push_back(site);
    at = static_cast<uint8_t*>(call) + syscall_opcode.size();
  }
  return sites;
}

// A jump reaches 2 GiB.
uint8_t* map_near(Range code, size_t bytes) {
  constexpr uintptr_t reach = uintptr_t{1} << 30;
  constexpr uintptr_t step = uintptr_t{1} << 20;
  const uintptr_t middle = code.whole_pages().start;
  for (uintptr_t distance = 0; distance < reach; distance += step) {
    for (const uintptr_t hint : {middle - distance, middle + distance}) {
      void* page = mmap(Range{hint, hint}.address(), bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (page == MAP_FAILED) continue;
      if (reinterpret_cast<uintptr_t>(page) - middle + reach <= 2 * reach) return static_cast<uint8_t*>(page);
      munmap(page, bytes);
    }
  }
  throw Error(FI_ENOMEM, "there is no free address near the C library");
}

void protect(Range range, int protection) {
  const Range pages = range.whole_pages();
  if (mprotect(pages.address(), pages.size(), protection) == 0) return;
  const int error = errno;
  throw Error(error, std::string("the system does not let code be patched (") + error_text(error) + ")");
}

template <class T>
void append(uint8_t*& at, T value) noexcept {
  std::memcpy(at, &value, sizeof value);
  at += sizeof value;
}

int32_t displacement(const uint8_t* from, const uint8_t* to) noexcept {
  return static_cast<int32_t>(reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from));
}

void write_stub(uint8_t* stub, const uint8_t* site) noexcept {
  stub = std::copy_n(site, site_bytes, stub);
  append(stub, std::array<uint8_t, 3>{0x48, 0x8d, 0x0d});  // lea the syscall instruction, %rcx
  append(stub, displacement(stub + sizeof(int32_t), site + site_bytes));
  append(stub, std::array<uint8_t, 6>{0xff, 0x25});  // jmp to the address that follows
  append(stub, &pinion_syscall_entry);
}

// Makes every thread fetch its instructions anew. Where membarrier is missing, the interrupts that
// withdrawing a page's rights sends to the other cores do the same.
void synchronise_cores(Range spare_page) noexcept {
  if (call_kernel({SYS_membarrier, {MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE}}) == 0) return;
  call_kernel({SYS_mprotect, {spare_page.start, spare_page.size(), PROT_READ | PROT_WRITE}});
  *static_cast<volatile uint8_t*>(spare_page.address()) = 1;
  call_kernel({SYS_mprotect, {spare_page.start, spare_page.size(), PROT_NONE}});
}

// Five bytes cannot be written at once, so a thread that arrives meanwhile is parked on a jump to itself.
// Nothing here may call the C library, whose functions are the ones that would park it.
void write_jump(uint8_t* site, const uint8_t* stub, Range spare_page) noexcept {
  const auto offset = static_cast<uint32_t>(displacement(site + site_bytes, stub));
  const auto write_head = [&](uint32_t head) {
    auto bytes = static_cast<uint16_t>(head);
    asm volatile("xchg %0, (%1)" : "+r"(bytes) : "r"(site) : "memory");
    synchronise_cores(spare_page);
  };
  write_head(0xfeeb);
  for (size_t i = 2; i < site_bytes; ++i)
    asm volatile("movb %0, (%1)"
                 :
                 : "q"(static_cast<uint8_t>(offset >> (8 * (i - 1)))), "r"(site + i)
                 : "memory");
  synchronise_cores(spare_page);
  write_head(jump_opcode | offset << 8);
}

void patch(uint8_t* site, const uint8_t* stub, Range spare_page) {
  auto* record = std::ranges::find_if_not(patches, &Patch::in_place);
  if (record == patches.end())
    throw Error(FI_EOPNOTSUPP, "this C library makes memory system calls in too many places");
  protect(Range::of(site, site_bytes), PROT_READ | PROT_WRITE | PROT_EXEC);
  {
    const SignalsBlocked blocked;  // a handler on this thread could be parked for ever
    write_jump(site, stub, spare_page);
  }
  record->site = site;
  std::copy_n(site, site_bytes, record->jump.begin());
  protect(Range::of(site, site_bytes), PROT_READ | PROT_EXEC);
}

void patch_segment(Range code) {
  const std::vector<uint8_t*> sites = find_sites(code, libc_function("syscall"));
  if (sites.empty()) return;
  const size_t bytes = Range{0, sites.size() * stub_bytes}.whole_pages().size();
  uint8_t* stubs = map_near(code, bytes + page_bytes());
  for (size_t i = 0; i < sites.size(); ++i) write_stub(stubs + i * stub_bytes, sites[i]);
  protect(Range::of(stubs, bytes), PROT_READ | PROT_EXEC);
  for (size_t i = 0; i < sites.size(); ++i)
    patch(sites[i], stubs + i * stub_bytes, Range::of(stubs + bytes, page_bytes()));
}

bool holds_patch(Range code) noexcept {
  return std::ranges::any_of(patches, [&](const Patch& patch) {
    return patch.in_place() && code.contains(Range::of(patch.site, 1));
  });
}

// A jump, or the load of an address to jump to, that is not ours.
bool is_taken_over(const uint8_t* entry) noexcept {
  constexpr std::array<uint8_t, 4> branch_target_mark{0xf3, 0x0f, 0x1e, 0xfa};
  if (std::equal(branch_target_mark.begin(), branch_target_mark.end(), entry))
    entry += branch_target_mark.size();
  const bool jumps = entry[0] == jump_opcode || (entry[0] == 0xff && entry[1] == 0x25) ||
                     ((entry[0] & 0xfe) == 0x48 && (entry[1] & 0xf8) == 0xb8);
  return jumps && !holds_patch(Range::of(entry, 1));
}

Range body_of(const uint8_t* function) noexcept {
  Dl_info info{};
  void* symbol = nullptr;
  if (dladdr1(function, &info, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr) return {};
  return Range::of(function, static_cast<const ElfW(Sym)*>(symbol)->st_size);
}

}  // namespace

long call_kernel(const SystemCall& call) noexcept {
  long result = call.number;
  asm volatile("mov 24(%1), %%r10; mov 32(%1), %%r8; mov 40(%1), %%r9; syscall"
               : "+a"(result)
               : "b"(call.arguments.data()), "D"(call.arguments[0]), "S"(call.arguments[1]),
                 "d"(call.arguments[2])
               : "rcx", "r8", "r9", "r10", "r11", "memory");
  return result;
}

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
  throw Error(FI_EOPNOTSUPP, "code is patched only in glibc on x86-64");
}

}  // namespace pinion

#endif
