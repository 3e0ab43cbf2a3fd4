// What syscall_patch.cc must know of the processor. machine_code_x86_64.cc and machine_code_aarch64.cc each
// implement it, and call_kernel too.
#pragma once

#include <atomic>
#include <span>

#include "memory/monitor/syscall_patch.h"
#include "memory/range.h"

#if defined(__x86_64__) || defined(__aarch64__)
#define PINION_PATCHES_CODE

// Stubs lead to this entry, which is written in assembly, reads the two variables and calls the hook.
extern "C" {
void pinion_syscall_entry();
extern std::atomic<long (*)(const pinion::SystemCall&) noexcept> pinion_syscall_hook;
extern std::atomic<bool> pinion_diverts_all;
}

namespace pinion::machine_code {

// A site is the one instruction that is replaced by a jump to its stub.
#ifdef __x86_64__
inline constexpr size_t site_bytes = 5;
inline constexpr size_t stub_bytes = 32;
inline constexpr uintptr_t jump_reach = uintptr_t{1} << 31;
#else
inline constexpr size_t site_bytes = 4;
inline constexpr size_t stub_bytes = 48;
inline constexpr uintptr_t jump_reach = uintptr_t{1} << 27;
#endif

// The unpatched sites in `code` that make one of `calls`, and the one in `syscall_function`.
std::vector<uint8_t*> find_sites(Range code, std::span<const uint32_t> calls, Range syscall_function);

void write_stub(uint8_t* stub, const uint8_t* site) noexcept;

// Safe while other threads run the code; once it returns, all of them take the jump. It calls nothing in the
// C library. It may change the rights of `spare_page`, and write to it.
void write_jump(uint8_t* site, const uint8_t* stub, Range spare_page) noexcept;

// Where a function jumps away before it has done anything, as it does once it is hooked. Otherwise null.
const uint8_t* leading_jump(const uint8_t* function) noexcept;

}  // namespace pinion::machine_code

#endif
