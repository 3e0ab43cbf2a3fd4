// Each patch replaces an `svc` by a branch. The architecture lets these two be exchanged while other cores
// run them, and the library keeps its own handling of arguments and errno.
#ifdef __aarch64__

#include <linux/membarrier.h>

#include <algorithm>
#include <cstring>

#include "base/os/compat.h"
#include "memory/monitor/machine_code.h"

// Called by a stub, which has saved x16 and x30, with the registers set for a system call. If the call is
// diverted, it returns the hook's result in x0, and 1 in x16. If not, it returns 0 in x16, and the stub makes
// the call on the caller's own stack pointer, as clone and rt_sigreturn need. Like `svc` it changes no other
// register, nor the flags.
static_assert(SYS_shmat == 196 && SYS_brk == 214 && SYS_munmap == 215 && SYS_mremap == 216 &&
              SYS_mmap == 222 && SYS_madvise == 233 && SYS_process_madvise == 440 &&
              pinion::madv_guard_install == 102);
asm(R"(
  .pushsection .text
  .balign 4
  .globl pinion_syscall_entry
  .hidden pinion_syscall_entry
  .type pinion_syscall_entry, %function
pinion_syscall_entry:
  .cfi_startproc
  .cfi_undefined x30
  hint #34  // bti c
  mrs x16, nzcv
  stp x16, x30, [sp, #-16]!
  cmp w8, #196
  b.eq 2f
  mov w30, #102
  cmp w8, #233
  ccmp w2, w30, #0, eq
  b.eq 2f
  cmp w8, #440
  ccmp w3, w30, #0, eq
  b.eq 2f
  adrp x16, pinion_diverts_all
  ldrb w16, [x16, :lo12:pinion_diverts_all]
  cbz w16, 1f
  .irp number, 214, 215, 216, 222, 233, 440
  cmp w8, #\number
  b.eq 2f
  .endr
1:
  ldp x16, x30, [sp], #16
  msr nzcv, x16
  mov x16, #0
  ret

  // The first seven words of the frame are the SystemCall.
2:
  sub sp, sp, #672
  str x8, [sp]
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18
  str x\n, [sp, #8 + 8 * \n]
  .endr
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
  str q\n, [sp, #160 + 16 * \n]
  .endr
  mov x0, sp
  adrp x16, pinion_syscall_hook
  ldr x16, [x16, :lo12:pinion_syscall_hook]
  blr x16
  .irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 17, 18
  ldr x\n, [sp, #8 + 8 * \n]
  .endr
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
  ldr q\n, [sp, #160 + 16 * \n]
  .endr
  add sp, sp, #672
  ldp x16, x30, [sp], #16
  msr nzcv, x16
  mov x16, #1
  ret
  .cfi_endproc
  .size pinion_syscall_entry, . - pinion_syscall_entry
  .popsection
)");

namespace pinion::machine_code {
namespace {

constexpr uint32_t supervisor_call = 0xd400'0001;  // svc #0
// The compiler may put other work between the load of a call's number and its `svc`.
constexpr size_t instructions_before_call = 16;
// Open MPI and UCX load an address in up to four instructions, and branch to it.
constexpr size_t instructions_in_jump = 5;

bool is_branch(uint32_t instruction) noexcept { return (instruction & 0xfc00'0000) == 0x1400'0000; }
bool is_branch_to_register(uint32_t instruction) noexcept { return (instruction & ~0x3e0U) == 0xd61f'0000; }
bool is_return(uint32_t instruction) noexcept { return (instruction & ~0x3e0U) == 0xd65f'0000; }
// nop, bti and paciasp, among others.
bool is_hint(uint32_t instruction) noexcept { return (instruction & ~0xfe0U) == 0xd503'201f; }
// mov x8, #number, or the same for w8.
bool loads_call_number(uint32_t instruction) noexcept { return (instruction & 0x7fe0'001f) == 0x5280'0008; }

// Looks back from an `svc`, along the code that falls through to it.
bool leads_to_one_of(std::span<const uint32_t> calls, std::span<const uint32_t> before) noexcept {
  const auto last = std::find_if(before.rbegin(), before.rend(), [](uint32_t instruction) {
    return loads_call_number(instruction) || instruction == supervisor_call || is_branch(instruction) ||
           is_branch_to_register(instruction) || is_return(instruction);
  });
  return last != before.rend() && loads_call_number(*last) &&
         std::ranges::count(calls, *last >> 5 & 0xffff) != 0;
}

uint32_t branch(const uint8_t* from, const uint8_t* to) noexcept {
  const uintptr_t distance = reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from);
  return 0x1400'0000 | (static_cast<uint32_t>(distance >> 2) & 0x03ff'ffff);
}

void flush_instructions(uint8_t* code, size_t bytes) noexcept {
  __builtin___clear_cache(reinterpret_cast<char*>(code), reinterpret_cast<char*>(code + bytes));
}

}  // namespace

std::vector<uint8_t*> find_sites(Range code, std::span<const uint32_t> calls, Range syscall_function) {
  std::vector<uint8_t*> sites;
  const std::span all(static_cast<uint32_t*>(code.address()), code.size() / site_bytes);
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i] != supervisor_call) continue;
    if (syscall_function.contains(Range::of(&all[i], site_bytes)) ||
        leads_to_one_of(calls, all.first(i).last(std::min(i, instructions_before_call))))
      sites.push_back(reinterpret_cast<uint8_t*>(&all[i]));
  }
  return sites;
}

void write_stub(uint8_t* stub, const uint8_t* site) noexcept {
  constexpr uint32_t restore = 0xa8c1'7bf0;  // ldp x16, x30, [sp], #16
  const auto go_back = [&](size_t index) { return branch(stub + index * site_bytes, site + site_bytes); };
  const struct {
    std::array<uint32_t, 10> instructions;
    void (*entry)();
  } code{{
             0xa9bf'7bf0,  // stp x16, x30, [sp, #-16]!
             0x5800'0130,  // ldr x16, entry
             0xd63f'0200,  // blr x16
             0xb500'0090,  // cbnz x16, the second restore
             restore,
             supervisor_call,
             go_back(6),
             restore,
             go_back(8),
         },
         pinion_syscall_entry};
  static_assert(sizeof code == stub_bytes);
  std::memcpy(stub, &code, sizeof code);
  flush_instructions(stub, sizeof code);
}

// The flush reaches every core's cache. The barrier also discards what a core has already fetched.
void write_jump(uint8_t* site, const uint8_t* stub, Range /*spare_page*/) noexcept {
  std::atomic_ref(*reinterpret_cast<uint32_t*>(site)).store(branch(site, stub));
  flush_instructions(site, site_bytes);
  call_kernel({SYS_membarrier, {MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE}});
}

const uint8_t* leading_jump(const uint8_t* function) noexcept {
  const auto* first = reinterpret_cast<const uint32_t*>(function);
  while (is_hint(*first)) ++first;
  const auto* end = std::find_if(first, first + instructions_in_jump, is_return);
  const bool jumps = is_branch(*first) || std::any_of(first, end, is_branch_to_register);
  return jumps ? reinterpret_cast<const uint8_t*>(first) : nullptr;
}

}  // namespace pinion::machine_code

long pinion::call_kernel(const SystemCall& call) noexcept {
  long result = 0;
  asm volatile(
      "ldp x0, x1, [%2]; ldp x2, x3, [%2, #16]; ldp x4, x5, [%2, #32]; mov x8, %1; svc #0; mov %0, x0"
      : "=r"(result)
      : "r"(call.number), "r"(call.arguments.data())
      : "x0", "x1", "x2", "x3", "x4", "x5", "x8", "memory");
  return result;
}

#endif
