// Each patch replaces the one five-byte instruction before a `syscall` by a jump. No thread can be stopped in
// the middle of a single instruction, nothing needs relocating, and the library keeps its own handling of
// arguments and errno.
#ifdef __x86_64__

#include <linux/membarrier.h>

#include <algorithm>
#include <cstring>

#include "base/os/compat.h"
#include "memory/monitor/machine_code.h"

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

namespace pinion::machine_code {
namespace {

constexpr uint8_t jump_opcode = 0xe9;
constexpr std::array<uint8_t, 2> syscall_opcode{0x0f, 0x05};
// mov 8(%rsp), %r9: the last instruction before the call in syscall(), which allocators and other libraries'
// hooks use.
constexpr std::array<uint8_t, site_bytes> load_sixth_argument{0x4c, 0x8b, 0x4c, 0x24, 0x08};

// mov $number, %eax
bool loads_one_of(std::span<const uint32_t> calls, const uint8_t* site) noexcept {
  uint32_t number = 0;
  std::memcpy(&number, site + 1, sizeof number);
  return site[0] == 0xb8 && std::ranges::count(calls, number) != 0;
}

template <class T>
void append(uint8_t*& at, T value) noexcept {
  std::memcpy(at, &value, sizeof value);
  at += sizeof value;
}

int32_t displacement(const uint8_t* from, const uint8_t* to) noexcept {
  return static_cast<int32_t>(reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from));
}

// Makes every thread fetch its instructions anew. Where membarrier is missing, the interrupts that
// withdrawing a page's rights sends to the other cores do the same.
void synchronise_cores(Range spare_page) noexcept {
  if (call_kernel({SYS_membarrier, {MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE}}) == 0) return;
  call_kernel({SYS_mprotect, {spare_page.start, spare_page.size(), PROT_READ | PROT_WRITE}});
  *static_cast<volatile uint8_t*>(spare_page.address()) = 1;
  call_kernel({SYS_mprotect, {spare_page.start, spare_page.size(), PROT_NONE}});
}

}  // namespace

std::vector<uint8_t*> find_sites(Range code, std::span<const uint32_t> calls, Range syscall_function) {
  std::vector<uint8_t*> sites;
  if (code.size() <= site_bytes) return sites;
  auto* at = static_cast<uint8_t*>(code.address()) + site_bytes;
  const uint8_t* end = at + code.size() - site_bytes;
  while (void* call =
             memmem(at, static_cast<size_t>(end - at), syscall_opcode.data(), syscall_opcode.size())) {
    uint8_t* site = static_cast<uint8_t*>(call) - site_bytes;
    if (loads_one_of(calls, site) || (syscall_function.contains(Range::of(site, site_bytes)) &&
                                      std::ranges::equal(std::span(site, site_bytes), load_sixth_argument)))
      sites.push_back(site);
    at = static_cast<uint8_t*>(call) + syscall_opcode.size();
  }
  return sites;
}

void write_stub(uint8_t* stub, const uint8_t* site) noexcept {
  stub = std::copy_n(site, site_bytes, stub);
  append(stub, std::array<uint8_t, 3>{0x48, 0x8d, 0x0d});  // lea the syscall instruction, %rcx
  append(stub, displacement(stub + sizeof(int32_t), site + site_bytes));
  append(stub, std::array<uint8_t, 6>{0xff, 0x25});  // jmp to the address that follows
  append(stub, &pinion_syscall_entry);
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

// A jump, or the load of an address to jump to.
const uint8_t* leading_jump(const uint8_t* function) noexcept {
  constexpr std::array<uint8_t, 4> branch_target_mark{0xf3, 0x0f, 0x1e, 0xfa};
  const uint8_t* first = function;
  if (std::equal(branch_target_mark.begin(), branch_target_mark.end(), first))
    first += branch_target_mark.size();
  const bool jumps = first[0] == jump_opcode || (first[0] == 0xff && first[1] == 0x25) ||
                     ((first[0] & 0xfe) == 0x48 && (first[1] & 0xf8) == 0xb8);
  return jumps ? first : nullptr;
}

}  // namespace pinion::machine_code

long pinion::call_kernel(const SystemCall& call) noexcept {
  long result = call.number;
  asm volatile("mov 24(%1), %%r10; mov 32(%1), %%r8; mov 40(%1), %%r9; syscall"
               : "+a"(result)
               : "b"(call.arguments.data()), "D"(call.arguments[0]), "S"(call.arguments[1]),
                 "d"(call.arguments[2])
               : "rcx", "r8", "r9", "r10", "r11", "memory");
  return result;
}

#endif
